"""Serves the folder `web` over TLS on loopback, with the site's own certificate. The argument is the port."""

import functools
import http.server
import ssl
import sys


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self) -> None:
        if self.path != "/open/away":
            return super().do_GET()
        self.send_response(302)
        self.send_header("location", "/b")
        self.end_headers()


server = http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), functools.partial(Handler, directory="web"))
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("site/api.pem", "site/keys/api.key")
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
