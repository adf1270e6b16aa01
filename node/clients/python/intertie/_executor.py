"""An executor of `concurrent.futures`, which runs each call as a job."""

import concurrent.futures
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, Unpack

import cloudpickle

from intertie import _results
from intertie._client import RESTART_WITHIN_S, Client, Job, Status
from intertie._connection import Error, Unreachable
from intertie._options import Options, own_environment

P = ParamSpec("P")
T = TypeVar("T")

_LOOK_EVERY_S = 0.2


class JobError(Error):
    """A call has no result, or has raised an exception that cannot be raised here."""


class Executor(concurrent.futures.Executor):
    """Each call runs in this Python's own environment, which travels once.

    A result may hold plain values, numpy's arrays, and the classes in `allow`. With `trust_hosts` it may hold anything,
    and any site that runs a call can then run code here.
    """

    def __init__(
        self,
        client: Client | None = None,
        *,
        allow: Sequence[type] = (),
        trust_hosts: bool = False,
        **options: Unpack[Options],
    ) -> None:
        for name in options.keys() & {"array", "key", "outputs"}:
            raise TypeError(f"an executor takes no {name}, since each call is one job that returns its result")
        self._client = client or Client()
        self._allowed = list(allow)
        self._trusts = trust_hosts
        # Each call is submitted from a folder of its own.
        folder = Path(options.get("folder", "")).absolute()
        self._folder = folder
        named = [Path(os.path.normpath(folder / path)) for path in options.get("inputs", ())]
        if folder in named:
            raise ValueError("name the files or folders that the calls need, and not the whole submit folder")
        self._inputs = {path for path in named if set(named).isdisjoint(path.parents)}
        options["bring"] = [own_environment(), *(folder / path for path in options.get("bring", ()))]
        self._options = options
        self._lock = threading.Lock()
        self._open: dict[Future[Any], Job] = {}
        self._follower: threading.Thread | None = None
        self._is_shut = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Returns once the job is submitted. Cancelling the future cancels the job, even one that runs."""
        if self._is_shut:
            raise RuntimeError("cannot schedule new futures after shutdown")
        with tempfile.TemporaryDirectory(prefix="intertie-") as folder:
            Path(folder, _results.CALL).write_bytes(cloudpickle.dumps((fn, args, kwargs, self._allowed)))
            options: Options = {"name": getattr(fn, "__name__", "call"), **self._options}
            inputs = [self._link(path, Path(folder)) for path in self._inputs]
            options |= {"folder": folder, "inputs": [_results.CALL, *inputs], "outputs": [_results.RESULT]}
            job = self._client.submit([sys.executable, "-c", "import intertie._results as r; r.main()"], **options)
        future: Future[T] = Future()
        future.add_done_callback(lambda done: job.cancel() if done.cancelled() else None)
        with self._lock:
            self._open[future] = job
            if self._follower is None:
                self._follower = threading.Thread(target=self._follow, name="intertie-executor")
                self._follower.start()
        return future

    def _link(self, path: Path, folder: Path) -> Path:
        """Gives an input the place in a call's folder that it has in the submit folder."""
        if not path.is_relative_to(self._folder):
            return path
        link = folder / path.relative_to(self._folder)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)
        return link.relative_to(folder)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._is_shut = True
            futures, follower = list(self._open), self._follower
        if cancel_futures:
            for future in futures:
                future.cancel()
        try:
            if wait and follower:
                follower.join()
        except KeyboardInterrupt:
            self.shutdown(wait=False, cancel_futures=True)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.shutdown(cancel_futures=isinstance(error, KeyboardInterrupt))

    def _follow(self) -> None:
        heard = time.monotonic()
        while True:
            with self._lock:
                calls = list(self._open.items())
                if not calls:
                    self._follower = None
                    return
            for future, job in calls:
                result, failure = None, None
                try:
                    status = None if future.cancelled() else job.status()
                    heard = time.monotonic()
                    if status and not status.is_over:
                        continue
                    result = status and self._result(job, status)
                except Exception as error:  # noqa: BLE001 (it becomes the future's exception)
                    if isinstance(error, Unreachable) and time.monotonic() - heard < RESTART_WITHIN_S:
                        break
                    failure = error
                with self._lock:
                    del self._open[future]
                if future.set_running_or_notify_cancel():
                    future.set_result(result) if failure is None else future.set_exception(failure)
            time.sleep(_LOOK_EVERY_S)

    def _result(self, job: Job, status: Status) -> Any:
        named = f"job {job.id[:12]} at {status.site}"
        if status.state != "done":
            raise JobError(f"job {job.id[:12]} is {status.state}: {status.reason}")
        with tempfile.TemporaryDirectory(prefix="intertie-") as folder:
            job.fetch(folder)
            if not Path(folder, _results.RESULT).is_file():
                raise JobError(f"{named} has ended without a result")
            stored, traceback = _results.loads(Path(folder, _results.RESULT).read_bytes())
        # A terminal would act on control characters.
        traceback = "".join(one if one.isprintable() or one == "\n" else "?" for one in str(traceback))
        try:
            value = _results.loads(stored, self._allowed, self._trusts)
        except Exception as error:  # noqa: BLE001 (a hostile pickle can raise anything)
            words = f"has raised an exception:\n{traceback}" if traceback else f"has a result that is refused: {error}"
            raise JobError(f"{named} {words}") from None
        job.delete()
        if traceback:
            cause = JobError(f"{named} has raised an exception:\n{traceback}")
            if isinstance(value, Exception):
                raise value from cause
            raise cause
        return value
