"""Loads a user's function or class from `file.py:name`."""

import ast
import importlib.machinery
import importlib.util
import sys
import traceback
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ramet.errors import UsageError, first_line, suggestion


def source_file(spec: str) -> Path:
    return Path(spec.rpartition(":")[0])


def source_files(spec: str) -> list[Path]:
    """The file, and those beside it that it imports, directly or through others."""
    root = source_file(spec).resolve().parent
    found = [source_file(spec).resolve()] if source_file(spec).is_file() else []
    for path in found:
        with suppress(SyntaxError, ValueError):  # That is reported when the file is loaded.
            for module in _imported(path, root):
                files = (module.with_name(f"{module.name}.py"), module / "__init__.py")
                found += [file for file in files if file.is_file() and file not in found]
    return found


def _imported(path: Path, root: Path) -> Iterator[Path]:
    """Where each module that the file names would be, without a suffix, if it is the user's."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
            start = path.joinpath(*[".."] * level).resolve() if level else root
            for alias in node.names:
                parts = [part for part in f"{package}.{alias.name}".split(".") if part]
                yield from (start.joinpath(*parts[:end]) for end in range(1, len(parts) + 1))


def load_object(spec: str, setting: str) -> Any:
    path, name = source_file(spec), spec.rpartition(":")[2]
    if path.suffix != ".py" or not name:
        raise UsageError(f"{setting} is {spec!r}. Write it as a file and a name: my.py:name.")
    if not path.is_file():
        raise UsageError(f"{setting} names the file {path}, which does not exist.")
    names = _run_file(path.resolve())
    if name not in names:
        own = [key for key, value in names.items() if callable(value) and not key.startswith("_")]
        raise UsageError(
            f"{path} defines no {name!r}.{suggestion(name, own)} "
            f"It has: {', '.join(own) or 'nothing'}."
        )
    return names[name]


def load_function(spec: str, setting: str) -> Callable[..., Any]:
    return wrap_user_errors(load_object(spec, setting), spec, setting)


def wrap_user_errors(function: Callable[..., Any], spec: str, setting: str) -> Callable[..., Any]:
    """Whatever the user's function raises is reported as the user's mistake."""

    def call(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            reason = describe_failure(error, source_file(spec))
            raise UsageError(f"{spec}, given as {setting}, raised {reason}.") from error

    return call


def describe_failure(error: BaseException, path: Path) -> str:
    """An exception, with the line of the user's file that it came from."""
    lines = _lines(error, path)
    return first_line(error) + (f" ({path}, line {lines[-1]})" if lines else "")


@contextmanager
def user_errors(spec: str) -> Iterator[None]:
    """Reports an exception that comes through the user's file as the user's mistake."""
    path = source_file(spec)
    try:
        yield
    except Exception as error:
        if isinstance(error, UsageError) or not _lines(error, path):
            raise
        raise UsageError(f"{spec} raised {describe_failure(error, path)}.") from error


def _lines(error: BaseException, path: Path) -> list[int | None]:
    frames = traceback.extract_tb(error.__traceback__)
    return [frame.lineno for frame in frames if Path(frame.filename) == path.resolve()]


def _run_file(path: Path) -> dict[str, Any]:
    # The name is our own, so that a file called json.py does not replace that module.
    name = f"ramet_user_{zlib.crc32(bytes(path)):08x}"
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
    module.__file__ = str(path)
    sys.modules[name] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # The file may import its siblings.
    try:
        # Compiled afresh: cached bytecode can outlive an edit that was made within a second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:
        raise UsageError(
            f"{path} fails when it is imported: {describe_failure(error, path)}"
        ) from error
    return vars(module)
