"""Types at `intertie run --pty` through a real terminal. The arguments are further flags of `run`."""

import os
import pty
import select
import signal
import sys
import termios


class Terminal:
    def __init__(self, *command: str) -> None:
        self.child, self.end = pty.fork()
        if self.child == 0:
            termios.tcsetwinsize(0, (31, 97))
            os.execvpe(
                "intertie", ["intertie", "run", "--pty", *sys.argv[1:], *command], {**os.environ, "TERM": "vt100"}
            )
        self.shown = b""

    def expect(self, keys: bytes, wanted: bytes) -> None:
        os.write(self.end, keys)
        while wanted not in self.shown:
            assert select.select([self.end], [], [], 90)[0], self.shown
            self.shown += os.read(self.end, 4096)
        self.shown = self.shown.partition(wanted)[2]

    def status(self) -> int:
        return os.waitstatus_to_exitcode(os.waitpid(self.child, 0)[1])


shell = Terminal()
shell.expect(b"", b"$ ")
shell.expect(b"stty size; echo $TERM $INTERTIE_SITE\r", b"31 97\r\nvt100 south")
termios.tcsetwinsize(shell.end, (40, 120))
shell.expect(b"stty size\r", b"40 120")
shell.expect(b"sh -c 'echo as''leep; exec sleep 600'\r", b"asleep")
shell.expect(b"\x03", b"$ ")
shell.expect(b"echo $? > made; seq 20000; exit 7\r", b"\n20000")
assert shell.status() == 7 and termios.tcgetattr(shell.end)[3] & termios.ICANON

for way in ["keys", "hang-up"]:
    stuck = Terminal("--", "sh", "-c", "echo begun; sleep 600")
    stuck.expect(b"", b"begun")
    if way == "keys":
        stuck.expect(b"\x1d" * 3, b"cancelling")
    else:
        os.kill(stuck.child, signal.SIGHUP)
    assert stuck.status() != 0
