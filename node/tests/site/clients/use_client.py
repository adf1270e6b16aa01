"""Uses the Python client against a real site. The arguments are the site's URL and a token."""

import concurrent.futures
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import intertie
import numpy


def raises(kind: type[BaseException], words: str, call: Callable[[], object]) -> BaseException:
    try:
        call()
    except kind as error:
        assert words in str(error), error
        return error
    raise AssertionError(f"no {kind.__name__} with {words!r}")


def use_jobs(client: intertie.Client, folder: Path) -> None:
    folder.mkdir()
    (folder / "-in put").write_text("pear")
    line = 'cp ./-in* copy; echo "$WORD $INTERTIE_SITE"; printf "\\377" >&2; exit 3'
    job = client.submit(
        ["sh", "-c", line], folder=folder, inputs=["-in put"], env={"WORD": "a=b"}, cpus=2, time=timedelta(seconds=90)
    )
    status = job.wait()
    assert (status.state, status.exit_code, status.site, status.raw["time_s"]) == ("failed", 3, "south", 90), status
    assert job.logs() == intertie.Logs("a=b south\n", "\ufffd")
    assert [path.read_text() for path in job.fetch() + client.job(job.id[:12]).fetch(folder / "b")] == ["pear"] * 2
    held = client.submit(["true"], hold=True)
    raises(TimeoutError, "not over", lambda: held.wait(0.2))
    assert held.explain()
    held.cancel()
    assert held.wait().state == "cancelled" and held.id in [one.id for one in client.jobs()]
    refusal = raises(intertie.Error, "south: ", lambda: client.submit(["true"], cpus=99))
    assert isinstance(refusal, intertie.Error) and refusal.code == "refused" and refusal.refusals
    raises(intertie.Error, "cannot read the input", lambda: client.submit(["true"], inputs=["absent"]))
    raises(intertie.Error, "you have no job", lambda: client.job("ffff/../x"))
    raises(TypeError, "list of words", lambda: client.submit("echo hello"))


@dataclass
class Fit:
    values: object


class Hostile:
    def __reduce__(self) -> tuple[object, tuple[str]]:
        return os.mkdir, (str(HOME / "broken-in"),)


HOME = Path.cwd()
url, token = sys.argv[1:]
use_jobs(intertie.Client(), Path("near"))
use_jobs(intertie.Client(url=url, token=token, ca_file="../site/api.pem"), Path("far"))
raises(intertie.Unreachable, "cannot reach", lambda: intertie.Client("/nowhere").submit(["true"]))

with intertie.Executor(allow=[Fit], at="south", inputs=["near/copy"]) as pool:
    assert pool.submit(Path("near/copy").read_text).result() == "pear"
    fit, failing = pool.submit(lambda: Fit(numpy.arange(3) / 2)), pool.submit(int, "pear")
    hostile, slow = pool.submit(Hostile), pool.submit(time.sleep, 600)
    result = fit.result()
    assert isinstance(result, Fit) and str(result.values) == "[0.  0.5 1. ]"
    assert "Traceback" in str(raises(ValueError, "pear", failing.result).__cause__)
    raises(intertie.JobError, "posix.mkdir", hostile.result)
    assert slow.cancel() and not concurrent.futures.wait([slow], timeout=60).not_done
assert not (HOME / "broken-in").exists()
assert intertie.Client().job(list(intertie.Client().jobs())[-1].id).wait().state == "cancelled"
print("passed")
