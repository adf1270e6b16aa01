"""What a job asks for, and the flags of `intertie submit` that say so."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, TypedDict

from intertie._connection import Error, StrPath


class Options(TypedDict, total=False):
    """Each is the flag of the same name. A size is text such as "4G", and a time is text such as "1h30m"."""

    cpus: int
    memory: str
    gpus: int
    disk: str
    time: str | timedelta
    name: str
    vo: str
    at: str
    key: str
    image: str
    array: str
    at_once: int
    rerun: bool
    internet: bool
    hold: bool
    #: Paths are relative to `folder`, the submit folder, which is by default the current one.
    folder: StrPath
    inputs: Sequence[StrPath]
    outputs: Sequence[StrPath]
    #: The folders of `--with`.
    bring: Sequence[StrPath]
    after: Sequence[str]
    input_from: Sequence[str]
    env: Mapping[str, str]
    #: Any further flags, as they are typed.
    flags: Sequence[str]


_FLAGS = {"inputs": "input", "outputs": "output", "bring": "with", "after": "after", "input_from": "input-from"}
# The command would itself act on these variables.
_READ_BY_COMMAND = re.compile(
    r"PATH|HOME|TMPDIR|(LD|XDG|SSL|INTERTIE|BEARER|DOCKER|REGISTRY)_.*|.*_PROXY", re.IGNORECASE
)


def as_flags(options: Options) -> tuple[list[str], dict[str, str]]:
    """Gives the flags, and the variables that they pass on. Other users can read a command line, so no value is there."""
    flags: list[str] = []
    variables: dict[str, str] = {}
    given: Mapping[str, Any] = options
    for name, value in given.items():
        if name not in Options.__annotations__:
            raise TypeError(f"there is no option {name!r}; the options are {', '.join(Options.__annotations__)}")
        if value is None or value is False or name == "folder":
            continue
        if (name in _FLAGS or name == "flags") and isinstance(value, str | os.PathLike):
            raise TypeError(f"{name} is a list; write {name}=[{value!r}]")
        if name in ("memory", "disk", "time") and isinstance(value, int | float):
            raise TypeError(f"{name} needs a unit, as in {'90s' if name == 'time' else '4G'!r}")
        if name in _FLAGS:
            flags += [f"--{_FLAGS[name]}={os.fspath(one)}" for one in value]
        elif name == "flags":
            flags += value
        elif name == "env":
            variables = {key: text for key, text in value.items() if not _READ_BY_COMMAND.fullmatch(key)}
            flags += [f"--env={key}" if key in variables else f"--env={key}={text}" for key, text in value.items()]
        elif isinstance(value, timedelta):
            flags.append(f"--{name}={-(-value // timedelta(seconds=1))}s")
        else:
            flags.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    return flags, variables


def own_environment() -> Path:
    """The folder that a job must bring in order to run this very Python with its packages."""
    if Path(sys.prefix) in (Path("/usr"), Path("/usr/local")):
        raise Error("this is the system's Python, which cannot travel; use a virtual or a conda environment")
    return Path(sys.prefix)
