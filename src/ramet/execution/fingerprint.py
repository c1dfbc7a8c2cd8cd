"""A hash of what a Python object does, which is the same in another process."""

import hashlib
import inspect
import os
import re
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from dis import get_instructions
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import Path, PurePath
from types import CellType, CodeType, SimpleNamespace
from typing import Any

_PLAIN = (type(None), str, bytes, Number, range, Enum, PurePath)
_EMPTY_CELL = CellType()
_LIBRARY_FOLDERS = ("site-packages", "dist-packages")
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def is_users_module(name: str | None) -> bool:
    """Whether it is a notebook or a file of the user's, and not part of an installed library."""
    if name is None or name == "__main__" or name not in sys.modules:
        return True
    file = Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "")
    installed = any(folder in file.parts for folder in _LIBRARY_FOLDERS) or file.is_relative_to(
        _STANDARD_LIBRARY
    )
    return file.is_absolute() and not installed and name.partition(".")[0] != "ramet"


def fingerprint(value: Any) -> str:
    """Covers the user's own code, without its comments and line numbers, and the values it reads.

    Of a library's objects, such as a model or an HTTP client, it covers little more than the type.
    """
    # Each value is kept beside its hash, so that its id is not used again.
    known: dict[int, tuple[Any, str]] = {}

    def visit(item: Any) -> str:
        if isinstance(item, _PLAIN):
            return repr(item)
        if id(item) not in known:
            known[id(item)] = item, "itself"
            parts = [visit(part) for part in _parts(item)]
            text = repr(sorted(parts) if isinstance(item, set | frozenset) else parts)
            known[id(item)] = item, hashlib.sha256(text.encode()).hexdigest()
        return known[id(item)][1]

    return visit([value])


def _parts(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | set | frozenset):
        return [*value]
    if isinstance(value, dict):
        return [*value.items()]
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    if inspect.isfunction(value):
        return _function_parts(value)
    if inspect.ismodule(value) or inspect.isbuiltin(value):
        return [value.__name__]
    if inspect.isclass(value):
        return _class_parts(value)
    return _instance_parts(value)


def _function_parts(function: Any) -> list[Any]:
    closure = [cell.cell_contents for cell in function.__closure__ or () if cell != _EMPTY_CELL]
    if not is_users_module(function.__globals__.get("__name__")):
        return [function.__qualname__, closure]
    names = dict.fromkeys(_names_read(function.__code__))
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [m for m in used if inspect.ismodule(m) and is_users_module(m.__name__)]
    used += [vars(m).get(name[1:]) for m in modules for name in names if name[0] == "."]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, closure, used]


def _names_read(code: CodeType) -> Iterator[str]:
    """The globals that code reads and, after a dot, the attributes, which a module may have."""
    for instruction in get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield f".{instruction.argval}"
        elif isinstance(instruction.argval, CodeType):
            yield from _names_read(instruction.argval)


def _class_parts(kind: type) -> list[Any]:
    if not is_users_module(kind.__module__):
        return [kind.__qualname__]
    members = [
        (name, member)
        for name, member in sorted(vars(kind).items())
        if not name.startswith(("__", "_abc_")) or inspect.isfunction(member)
    ]
    return [members, kind.__bases__]


def _instance_parts(value: Any) -> list[Any]:
    kind = type(value)
    if hasattr(kind, "__fingerprint__"):  # It says itself what counts.
        return list(value.__fingerprint__())
    attributes: Mapping[str, Any] = getattr(value, "__dict__", {})
    if is_users_module(kind.__module__):
        slots = [getattr(value, name, None) for name in getattr(kind, "__slots__", ())]
        return [kind, attributes, slots]
    if hasattr(kind, "tolist"):  # An array or a tensor.
        return [repr(value.tolist())]
    if isinstance(value, Mapping):
        return [] if value is os.environ else [*value.items()]
    if isinstance(value, SimpleNamespace | Namespace) or is_dataclass(value):
        return [attributes]
    if hasattr(kind, "__get__") or "__wrapped__" in attributes:  # Such as a cached function.
        return [getattr(value, "__wrapped__", None)]
    settings = [pair for pair in attributes.items() if isinstance(pair[1], _PLAIN)]
    return [kind, settings if callable(value) else [], attributes.get("func")]
