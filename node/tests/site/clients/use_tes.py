"""Runs tasks with py-tes against a real site, whose partner is south. It is started in a folder that has the image."""

import os
import time
from pathlib import Path
from typing import Any

import tes

HERE = Path.cwd()
client: Any = tes.HTTPClient(os.environ["INTERTIE_URL"], token=os.environ["INTERTIE_TOKEN"])


def shell(line: str, **more: Any) -> Any:
    return tes.Executor(image=os.environ["IMAGE"], command=["sh", "-ec", line], **more)


def create(*executors: Any, cpus: int = 2, **more: Any) -> str:
    return str(client.create_task(tes.Task(executors=list(executors), resources=tes.Resources(cpu_cores=cpus), **more)))


def ended(id: str, state: str, words: str = "") -> Any:
    client.wait(id, timeout=90)
    task = client.get_task(id, "FULL")
    assert task.state == state and words in " ".join(task.logs[0].system_logs or ()), task
    return task.logs[0]


def output(name: str, path: str, **more: Any) -> Any:
    return tes.Output(url=str(HERE / name), path=path, **more)


def files(folder: str) -> dict[str, str]:
    return {str(path.relative_to(folder)): path.read_text() for path in Path(folder).rglob("*") if path.is_file()}


Path("set/deep").mkdir(parents=True)
Path("set/deep/a b").write_text("pear\napple\n")
Path("set/linked").symlink_to("deep/a b")
Path("kept/.git").mkdir(parents=True)
whole = create(
    shell("sort; rm /data/set/linked; pwd > /vol/where", stdin="/data/set/linked", stdout="/tmp/sorted", workdir="/w"),
    shell("echo $COLOUR $SIZE; echo oh >&2; exit 4", env={"SIZE": "small"}, ignore_error=True),
    shell(
        "cat /vol/where /etc/inline /top /app/note /app/added > /result; cp /tmp/sorted /out/a.txt; mkdir /out/sub;"
        "touch /out/.h.txt /out/b.csv /out/sub/c.txt; ln -s /out/a.txt /out/d.txt; ln -s /app/note /out/e.txt"
    ),
    name="whole",
    tags={"kind": "long", "lab": "a"},
    volumes=["/vol"],
    inputs=[
        tes.Input(url=(HERE / "set").as_uri(), path="/data/set"),
        *(tes.Input(content=f"{path}\n", path=path) for path in ["/etc/inline", "/top", "/app/added"]),
    ],
    outputs=[
        output("result", "/result"),
        output("wild", "/out/*.txt", path_prefix="/out/"),
        output("again", "/data/set", type="DIRECTORY"),
    ],
)
failing = create(
    shell("echo why; echo not >&2; exit 3", stdout="/log", stderr="/log"),
    shell("true"),
    name="failing",
    tags={"kind": "short"},
    outputs=[output("log", "/log")],
)
lazy, huge = create(shell("true"), outputs=[output("never", "/out/x")]), create(shell("true"), cpus=99)
slow = create(shell("sleep 600"))

log = ended(whole, "COMPLETE")
assert [(one.exit_code, one.stdout or "", one.stderr or "") for one in log.logs][1] == (4, "green small\n", "oh\n")
assert Path("result").read_text() == "/w\n/etc/inline\n/top\nfrom the image\n/app/added\n"
assert files("wild") == {"a.txt": "apple\npear\n", "d.txt": "apple\npear\n", "e.txt": "from the image\n"}, files("wild")
assert (files("again"), files("kept"), log.metadata["site.2"]) == ({"deep/a b": "pear\napple\n"}, {}, "south")
assert (f"{HERE}/wild/a.txt", "/out/a.txt", 11) in [(one.url, one.path, one.size_bytes) for one in log.outputs]
assert [one.exit_code for one in ended(failing, "EXECUTOR_ERROR").logs] == [3] and Path(
    "log"
).read_text() == "why\nnot\n"
ended(lazy, "SYSTEM_ERROR", "has not made its output /out/x")
ended(huge, "SYSTEM_ERROR", "99 CPUs")
while client.get_task(slow, "MINIMAL").state == "QUEUED":
    time.sleep(0.1)
assert client.get_task(slow, "MINIMAL").state == "RUNNING"
client.cancel_task(slow)
while client.get_task(slow, "MINIMAL").state == "CANCELING":
    time.sleep(0.1)
ended(slow, "CANCELED")

minimal, basic = client.get_task(whole, "MINIMAL"), client.get_task(whole, "BASIC")
assert minimal.name is None and basic.inputs[0].type == "DIRECTORY" and basic.inputs[1].content is None
assert basic.logs[0].system_logs is None and basic.logs[0].logs[1].stdout is None
first = client.list_tasks(page_size=3)
second = client.list_tasks(page_size=3, page_token=first.next_page_token)
assert [one.id for one in first.tasks + second.tasks][:5] == [slow, huge, lazy, failing, whole]
assert second.next_page_token is None and client.get_service_info().type["artifact"] == "tes"
hostile = create(shell("mkdir /kept/.git; touch /kept/.git/hook"), outputs=[output("kept", "/kept", type="DIRECTORY")])
losing = create(shell("touch /vol/a; chmod 0 /vol/a"), shell("true"), volumes=["/vol"])
twice = create(shell("echo a > /out/a; echo b > /out/b"), outputs=[output("one", "/out/a"), output("one", "/out/b")])
ended(twice, "SYSTEM_ERROR", "/out/b is not written")
assert Path("one").read_text() == "a\n"
ended(hostile, "SYSTEM_ERROR", "a hidden entry that exists")
assert len(ended(losing, "SYSTEM_ERROR", "unreadable").logs) == 1 and files("kept") == {}
print("passed")
