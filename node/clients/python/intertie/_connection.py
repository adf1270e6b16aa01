"""The two ways to a site: its HTTP API, and the `intertie` command for all that involves files."""

import http.client
import json
import os
import socket
import ssl
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

StrPath = str | os.PathLike[str]

#: No call waits at the site for longer than 30 s.
_PATIENCE_S = 90
_PACKAGED = Path("/var/lib/intertie")


class Error(Exception):
    """The site has refused something. `code` and `refusals` are those of the API."""

    def __init__(self, message: str, code: str = "failed", refusals: Sequence[Mapping[str, Any]] = ()) -> None:
        reasons = [f"{one['site']}: {one['reason']}" for one in refusals if one["reason"] != message]
        super().__init__("\n  ".join([message, *reasons]))
        self.code = code
        self.refusals = list(refusals)


class Unreachable(Error):
    """The site's daemon has not answered. Its jobs go on."""


def _error_in(body: bytes, otherwise: str) -> Error:
    try:
        problem = json.loads(body)["error"]
        return Error(problem["message"], problem["code"], problem.get("refusals", ()))
    except (ValueError, KeyError, TypeError):
        return Error(otherwise)


class _OverSocket(http.client.HTTPConnection):
    def __init__(self, folder: Path) -> None:
        super().__init__("localhost")
        self._folder = folder

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(_PATIENCE_S)
        # A socket's address holds only 107 bytes, and the site's path may be longer.
        folder = os.open(self._folder, os.O_PATH)
        try:
            self.sock.connect(f"/proc/self/fd/{folder}/api.sock")
        finally:
            os.close(folder)


class Connection:
    def __init__(
        self, site: StrPath | None, url: str | None, token: str | None, ca_file: StrPath | None, program: StrPath
    ) -> None:
        if site is not None and url is not None:
            raise ValueError("give the site's folder or its URL, and not both")
        variable = os.environ.get
        url = url or (variable("INTERTIE_URL") if site is None else None)
        self._program = os.fspath(program)
        self._open: Callable[[], http.client.HTTPConnection]
        if url:
            address = urlsplit(url if "://" in url else f"https://{url}")
            if address.scheme != "https":
                raise ValueError(f"a site's URL begins with https://, and this is {url!r}")
            token_file, ca_file = variable("INTERTIE_TOKEN_FILE"), ca_file or variable("INTERTIE_CA_FILE")
            token = token or (Path(token_file).read_text("utf-8-sig") if token_file else variable("INTERTIE_TOKEN"))
            if not token:
                raise Error("a site on another machine needs a token; pass `token`, or set INTERTIE_TOKEN", "token")
            trust = ssl.create_default_context(cafile=ca_file)
            # The certificate that a site signs for itself is no authority's, which strict checking would demand.
            trust.verify_flags &= ~ssl.VERIFY_X509_STRICT
            self._open = lambda: http.client.HTTPSConnection(address.netloc, timeout=_PATIENCE_S, context=trust)
            self._name, self._variables = url, {"INTERTIE_TOKEN": token.strip()}
            self._flags = [f"--url={url}", *([f"--ca-file={Path(ca_file).absolute()}"] if ca_file else [])]
        else:
            own = Path.home() / ".intertie"
            usual = _PACKAGED if _PACKAGED.exists() and not own.exists() else own
            folder = Path(site or variable("INTERTIE_DIR") or usual).absolute()
            self._open = lambda: _OverSocket(folder)
            self._name, self._variables = str(folder), {"BEARER_TOKEN": token.strip()} if token else {}
            self._flags = [f"--dir={folder}", *([] if token else ["--no-token"])]
        self._headers = {"authorization": f"Bearer {token.strip()}"} if token else {}

    def call(self, method: str, *path: str, **query: object) -> Any:
        """Calls a route beneath /v1, and gives the JSON of its answer."""
        route = "/".join(quote(part, safe="") for part in path)
        link = self._open()
        try:
            link.request(method, f"/v1/{route}?{urlencode(query)}", headers=self._headers)
            answer = link.getresponse()
            body = answer.read()
        except (OSError, http.client.HTTPException) as error:
            raise Unreachable(f"cannot reach the site at {self._name}: {error}", "unreachable") from error
        finally:
            link.close()
        if answer.status != 200:
            raise _error_in(body, f"the answer is {answer.status}, and is not an Intertie site's")
        return json.loads(body)

    def command(
        self,
        words: Sequence[str],
        folder: StrPath | None = None,
        variables: Mapping[str, str] | None = None,
        undo: Callable[[bytes], object] | None = None,
    ) -> subprocess.CompletedProcess[bytes]:
        """Runs the command. If Ctrl-C comes when it has all but finished, `undo` is given what it has printed."""
        if folder is not None and not Path(folder).is_dir():
            raise Error(f"the submit folder {os.fspath(folder)} does not exist")
        inherited = {name: text for name, text in os.environ.items() if not name.startswith("INTERTIE_")}
        try:
            child = subprocess.Popen(
                [self._program, *self._flags, *words],
                cwd=folder,
                env={**inherited, **(variables or {}), **self._variables},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except FileNotFoundError as error:
            raise Error(f"cannot run the `intertie` command, which moves a job's files: {error}") from error
        try:
            stdout, stderr = child.communicate()
        except KeyboardInterrupt:
            try:
                stdout, _ = child.communicate(timeout=2)
            except subprocess.TimeoutExpired:
                child.terminate()
                stdout, _ = child.communicate()
            if undo and child.returncode == 0:
                undo(stdout)
            raise
        if child.returncode != 0:
            refusal = _error_in(stdout, stderr.decode(errors="replace").strip().removeprefix("error: "))
            if refusal.code == "failed":
                # This raises Unreachable if the cause is a daemon that has gone.
                self.call("GET", "tokens")
            raise refusal
        return subprocess.CompletedProcess(child.args, 0, stdout, stderr)
