"""The other machines of outbound.sh, and the job that tries to reach them."""

import socket
import socketserver
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

PORT = 7000
PUBLIC = "203.0.113.2"


class Echo(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        while data := self.request.recv(1 << 16):
            self.request.sendall(data)


class Awkward(socketserver.BaseRequestHandler):
    """Does what the first byte asks for."""

    last = b""

    def handle(self) -> None:
        match self.request.recv(1):
            case b"r":
                self.request.sendall(b"last words")
                reset(self.request)
            case b"k":
                time.sleep(20)
            case b"u":
                Awkward.last = b""
                time.sleep(1)
                try:
                    Awkward.last = b"%d" % len(self.request.makefile("rb").read())
                except ConnectionResetError:
                    Awkward.last = b"reset"
            case _:
                while not Awkward.last:
                    time.sleep(0.1)
                self.request.sendall(Awkward.last)


def reset(own: socket.socket) -> None:
    own.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    own.close()


def ask(what: bytes) -> socket.socket:
    own = socket.create_connection((PUBLIC, PORT + 2), 60)
    own.sendall(what)
    return own


def end_connections() -> None:
    """Its last upload is still on its way when the job ends."""
    for _ in range(300):
        ask(b"k").close()
    with ask(b"r") as own:
        time.sleep(0.5)
        print(own.recv(100).decode())
    own = ask(b"u")
    time.sleep(0.5)
    reset(own)
    print(ask(b"?").recv(100).decode())
    ask(b"u" + bytes(2_000_000)).close()


class Datagram(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        data, own = self.request
        own.sendto(data, self.client_address)


class Resolver(socketserver.BaseRequestHandler):
    """Gives the public address for any name."""

    def handle(self) -> None:
        query, own = self.request
        record = b"\xc0\x0c\0\1\0\1\0\0\0\1\0\4" + socket.inet_aton(PUBLIC)
        own.sendto(query[:2] + b"\x81\x80\0\1\0\1\0\0\0\0" + query[12:] + record, self.client_address)


def serve() -> None:
    socketserver.TCPServer.request_queue_size = 64
    servers = [
        socketserver.ThreadingTCPServer(("", PORT), Echo),
        socketserver.ThreadingTCPServer(("", PORT + 2), Awkward),
        socketserver.UDPServer(("", PORT), Datagram),
        socketserver.UDPServer(("127.0.0.1", 53), Resolver),
    ]
    for server in servers:
        threading.Thread(target=server.serve_forever).start()


def answers(host: str, kind: socket.SocketKind, port: int = PORT) -> bool:
    with suppress(OSError), socket.socket(type=kind) as own:
        own.settimeout(10 if kind == socket.SOCK_STREAM or host == PUBLIC else 1)
        # This would get past a rule that was only a route.
        own.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"out0")
        own.sendto(b"x", (host, port)) if kind == socket.SOCK_DGRAM else own.connect((host, port))
        return kind == socket.SOCK_STREAM or own.recv(1) == b"x"
    return False


def is_echoed(size: int) -> bool:
    data = bytes(range(251)) * (size // 251)
    with socket.create_connection((PUBLIC, PORT), 60) as own:

        def send() -> None:
            own.sendall(data)
            own.shutdown(socket.SHUT_WR)

        threading.Thread(target=send).start()
        return own.makefile("rb").read() == data


def visit(hosts: list[str]) -> None:
    with ThreadPoolExecutor(32) as pool:
        for name, kind in [("tcp", socket.SOCK_STREAM), ("udp", socket.SOCK_DGRAM)]:
            reached = pool.map(answers, hosts, [kind] * len(hosts))
            print(name, *(host for host, is_reached in zip(hosts, reached, strict=True) if is_reached))
        if answers(PUBLIC, socket.SOCK_STREAM):
            print("name", socket.gethostbyname("data.example"))
            print("closed port", answers(PUBLIC, socket.SOCK_STREAM, PORT + 1))
            print("echoed", all(pool.map(is_echoed, [10_000_000] + [1000] * 400)))
            end_connections()


if __name__ == "__main__":
    serve() if sys.argv[1] == "serve" else visit(sys.argv[1:])
