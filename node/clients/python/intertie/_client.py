"""Submitting jobs, and following them."""

import json
import os
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Unpack

from intertie._connection import Connection, StrPath, Unreachable
from intertie._options import Options, as_flags

#: How long whoever waits for a job bears with a daemon that has gone.
RESTART_WITHIN_S = 300


@dataclass(frozen=True)
class Status:
    """A job as it was at one moment. `raw` has every field that the API gives."""

    id: str
    state: Literal["waiting", "running", "done", "failed", "cancelled", "lost", "partial"]
    exit_code: int | None
    site: str | None
    reason: str | None
    #: A task's index, and for an array the number of its tasks in each state.
    index: int | None
    tasks: Mapping[str, int] | None
    raw: Mapping[str, Any] = field(repr=False)

    @property
    def is_over(self) -> bool:
        return self.state not in ("waiting", "running")


def _status(raw: Mapping[str, Any]) -> Status:
    return Status(
        raw["id"], raw["state"], raw["exit_code"], raw["site"], raw["reason"], raw["index"], raw["tasks"], raw
    )


@dataclass(frozen=True)
class Verdict:
    """What one site says of a job."""

    site: str
    fits: Literal["now", "later", "never"]
    rule: str | None
    reason: str
    earliest_start: str | None


def _verdicts(rows: Sequence[Mapping[str, Any]]) -> list[Verdict]:
    return [Verdict(row["site"], row["fits"], row["rule"], row["reason"], row["earliest_start"]) for row in rows]


@dataclass(frozen=True)
class Logs:
    """What a job has printed. Bytes that are not UTF-8 are replaced."""

    stdout: str
    stderr: str


def _pages(connection: Connection, *path: str) -> Iterator[Status]:
    after = ""
    while after is not None:
        page = connection.call("GET", *path, after=after)
        yield from map(_status, page["items"])
        after = page["next"]


class Job:
    """A job or an array. `Client.submit` and `Client.job` give one."""

    def __init__(self, connection: Connection, id: str, folder: Path) -> None:
        self._connection = connection
        self.id = id
        self._folder = folder

    def __repr__(self) -> str:
        return f"Job({self.id[:12]})"

    def status(self) -> Status:
        return _status(self._connection.call("GET", "jobs", self.id))

    def wait(self, timeout: float | None = None) -> Status:
        """Waits until it is over, whether it succeeds or not. After `timeout` seconds it raises TimeoutError."""
        begun = heard = time.monotonic()
        while True:
            left = 30.0 if timeout is None else timeout - (time.monotonic() - begun)
            try:
                status = _status(self._connection.call("GET", "jobs", self.id, wait_s=int(min(max(left, 0), 30))))
                if status.is_over:
                    return status
                heard = time.monotonic()
            except Unreachable:
                if time.monotonic() - heard > RESTART_WITHIN_S:
                    raise
            if left <= 0:
                raise TimeoutError(f"job {self.id[:12]} is not over")
            time.sleep(0.1)

    def logs(self) -> Logs:
        """What it has printed so far. For an array that is the output of each task in turn."""
        printed = self._connection.command(["job", "logs", self.id])
        return Logs(printed.stdout.decode(errors="replace"), printed.stderr.decode(errors="replace"))

    def fetch(self, to: StrPath | None = None) -> list[Path]:
        """Writes its results into its submit folder, or into `to`, and gives their paths. No changed file is replaced."""
        elsewhere = [] if to is None else [f"--to={Path(to).absolute()}"]
        into = self._folder if to is None else Path(to).absolute()
        printed = self._connection.command(["--json", "job", "fetch", self.id, *elsewhere], None if to else into)
        return [into / name for name in json.loads(printed.stdout)["files"]]

    def cancel(self) -> None:
        """Asks for its end, and does not wait for that."""
        self._connection.call("POST", "jobs", self.id, "cancel")

    def delete(self) -> None:
        """Deletes what the site keeps of its output and results."""
        self._connection.call("POST", "jobs", self.id, "delete")

    def explain(self) -> list[Verdict]:
        """Why it waits, site by site."""
        return _verdicts(self._connection.call("GET", "jobs", self.id, "explain"))

    def tasks(self) -> list["Job"]:
        """The tasks of an array, in their order."""
        tasks = _pages(self._connection, "jobs", self.id, "tasks")
        return [Job(self._connection, task.id, self._folder) for task in tasks]


class Client:
    """A site, by its folder on this machine or by its URL. What is not given is found as the command finds it."""

    def __init__(
        self,
        site: StrPath | None = None,
        *,
        url: str | None = None,
        token: str | None = None,
        ca_file: StrPath | None = None,
        program: StrPath = "intertie",
    ) -> None:
        self._connection = Connection(site, url, token, ca_file, program)

    def _ask(self, verb: str, command: Sequence[StrPath], options: Options) -> Any:
        if isinstance(command, str) or not command and not options.get("image"):
            raise TypeError("a command is a list of words, such as ['sh', '-c', 'date > now']")
        flags, variables = as_flags(options)
        words = ["--json", verb, *flags, "--", *(os.fspath(word) for word in command)]
        undo = None if verb != "submit" else lambda printed: self._submitted(json.loads(printed), Path()).cancel()
        printed = self._connection.command(words, options.get("folder"), variables, undo)
        for line in printed.stderr.decode(errors="replace").splitlines():
            if line.startswith("warning: "):
                warnings.warn(line.removeprefix("warning: "), stacklevel=3)
        return json.loads(printed.stdout)

    def _submitted(self, answer: Mapping[str, Any], folder: Path) -> Job:
        return Job(self._connection, answer["array"] or answer["id"], folder)

    def submit(self, command: Sequence[StrPath], **options: Unpack[Options]) -> Job:
        """Submits a portable command. Its inputs have been read when this returns."""
        return self._submitted(self._ask("submit", command, options), Path(options.get("folder", "")).absolute())

    def explain(self, command: Sequence[StrPath], **options: Unpack[Options]) -> list[Verdict]:
        """Where such a job would fit. Nothing is submitted."""
        return _verdicts(self._ask("explain", command, options))

    def job(self, id: str) -> Job:
        """A job by any unique beginning of its id. Its results are fetched into the current folder."""
        return Job(self._connection, self._connection.call("GET", "jobs", id)["id"], Path.cwd())

    def jobs(self) -> Iterator[Status]:
        """Your jobs, oldest first, with one item for each array."""
        return _pages(self._connection, "jobs")
