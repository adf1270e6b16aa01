"""How a function's result comes home. The host that has written it is not trusted, and a pickle can run any code.

So a result is a pickle that can name only plain types, and the classes that the caller has allowed.
"""

import builtins
import io
import pickle
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

CALL = "intertie-call"
RESULT = "intertie-result"

_PLAIN = {
    "builtins": {
        "bool",
        "bytearray",
        "bytes",
        "complex",
        "dict",
        "float",
        "frozenset",
        "int",
        "list",
        "range",
        "set",
        "slice",
        "str",
        "tuple",
    },
    "collections": {"Counter", "OrderedDict", "defaultdict", "deque"},
    "datetime": {"date", "datetime", "time", "timedelta", "timezone"},
    "decimal": {"Decimal"},
    "fractions": {"Fraction"},
    "pathlib": {"PosixPath", "PurePosixPath"},
    "pathlib._local": {"PosixPath", "PurePosixPath"},
}


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, allowed: Sequence[type]) -> None:
        super().__init__(file, protocol=4)
        self._allowed = {id(one): position for position, one in enumerate(allowed)}

    def persistent_id(self, obj: Any) -> Any:
        numpy = sys.modules.get("numpy")
        if numpy and (type(obj) is numpy.ndarray or isinstance(obj, numpy.generic)) and not obj.dtype.hasobject:
            stored = io.BytesIO()
            numpy.save(stored, obj, allow_pickle=False)
            return isinstance(obj, numpy.generic), stored.getvalue()
        return self._allowed.get(id(obj))


class _Reader(pickle.Unpickler):
    def __init__(self, stored: bytes, allowed: Sequence[type], trusts: bool) -> None:
        super().__init__(io.BytesIO(stored))
        self._allowed = allowed
        self._trusts = trusts

    def persistent_load(self, pid: Any) -> Any:
        if isinstance(pid, int):
            return self._allowed[pid]
        is_scalar, stored = pid
        array = __import__("numpy").load(io.BytesIO(stored), allow_pickle=False)
        return array[()] if is_scalar else array

    def find_class(self, module: str, name: str) -> Any:
        found = getattr(builtins, name, None) if module == "builtins" else None
        if self._trusts or name in _PLAIN.get(module, ()) or isinstance(found, type) and issubclass(found, Exception):
            return super().find_class(module, name)
        advice = "return plain values, name a class that only holds data in `allow`, or set `trust_hosts`"
        raise pickle.UnpicklingError(f"it needs {module}.{name}; {advice}")


def _dumps(value: object, allowed: Sequence[type]) -> bytes:
    stored = io.BytesIO()
    _Writer(stored, allowed).dump(value)
    return stored.getvalue()


def loads(stored: bytes, allowed: Sequence[type] = (), trusts: bool = False) -> Any:
    return _Reader(stored, allowed, trusts).load()


def main() -> None:
    """Runs in the job. It leaves the pickle of the result or the exception, and for an exception its traceback."""
    function, arguments, keywords, allowed = pickle.loads(Path(CALL).read_bytes())
    result = Path(RESULT).absolute()
    try:
        outcome = _dumps(function(*arguments, **keywords), allowed), ""
    except Exception as error:  # noqa: BLE001 (it is raised again at home)
        words = traceback.format_exc()
        try:
            outcome = _dumps(error, allowed), words
        except Exception:  # noqa: BLE001 (the traceback still says what happened)
            outcome = b"", words
    result.write_bytes(_dumps(outcome, ()))
