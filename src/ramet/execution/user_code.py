"""Loads a user's function or class: `file.py:name`, an installed `module:name` or an object."""

import ast
import importlib.util
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, SupportsFloat

from ramet.errors import UsageError, first_line, suggestion
from ramet.execution.neighbours import run_file, top_folder
from ramet.execution.objects import get_object, is_object


def is_code(spec: str) -> bool:
    return ":" in spec and not spec.startswith(("gym:", "textarena:", "openenv:", "command:"))


def is_model(spec: str) -> bool:
    """Whether a reward is a model's Hub name or folder."""
    return ":" not in spec and not spec.endswith(".py") and ("/" in spec or Path(spec).is_dir())


def short_name(spec: str) -> str:
    return Path(spec).name if is_model(spec) else spec.rpartition(":")[2]


def source_file(spec: str) -> Path:
    place = spec.rpartition(":")[0]
    if is_code(spec) and not place.endswith(".py"):
        with suppress(Exception):  # That is reported when the module is loaded.
            return Path(getattr(importlib.util.find_spec(place), "origin", None) or place)
    return Path(place)


def source_files(spec: str) -> list[Path]:
    """The file, and those beside it or in its package that it imports, directly or not."""
    file = source_file(spec).resolve()
    sources = [file] if file.is_file() else []
    roots = [file.parent]
    if (file.parent / "__init__.py").is_file() and ".py:" in spec:
        roots.append(top_folder(file).parent)
    for path in sources:
        with suppress(SyntaxError, ValueError):  # That is reported when the file is loaded.
            for module in (module for root in roots for module in _imported(path, root)):
                files = (module.with_name(f"{module.name}.py"), module / "__init__.py")
                sources += [file for file in files if file.is_file() and file not in sources]
    return sources


def package_files(spec: str) -> list[Path]:
    """The `__init__.py` files that make the file's folder a package."""
    file = source_file(spec).resolve()
    folders = (folder for folder in file.parents if folder.is_relative_to(top_folder(file)))
    return [path for folder in folders if (path := folder / "__init__.py").is_file()]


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
    if is_object(spec):
        return get_object(spec, setting)
    path, _, name = spec.rpartition(":")
    if not name or not (path.endswith(".py") or all(map(str.isidentifier, path.split(".")))):
        raise UsageError(f"{setting} is {spec!r}. Write it as my.py:name or my.module:name.")
    if path.endswith(".py") and not Path(path).is_file():
        raise UsageError(f"{setting} names the file {path}, which does not exist.")
    try:
        module = run_file(Path(path).resolve()) if path.endswith(".py") else import_module(path)
        if hasattr(module, name):
            return getattr(module, name)
    except Exception as error:
        reason = describe_failure(error, spec)
        raise UsageError(f"{path} fails when it is imported: {reason}") from error
    defined = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
    raise UsageError(
        f"{path} defines no {name!r}.{suggestion(name, defined)} "
        f"It has: {', '.join(defined) or 'nothing'}."
    )


def instantiated(code: Any, spec: str, setting: str) -> Any:
    """A class that is given in place of a function is made with no arguments."""
    return wrap_user_errors(code, spec, setting)() if isinstance(code, type) else code


def wrap_user_errors(function: Callable[..., Any], spec: str, setting: str) -> Callable[..., Any]:
    """Whatever the user's function raises is reported as the user's mistake."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            reason = describe_failure(error, spec)
            raise UsageError(f"{spec}, given as {setting}, raised {reason}.") from error

    return call


def as_float(value: object) -> float | None:
    """None if what the user's code has returned is no number."""
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):  # As an array of two raises.
        return float(value) if isinstance(value, SupportsFloat) else None
    return None


def describe_failure(error: BaseException, spec: str) -> str:
    """An exception, with the line of the user's file that it came from."""
    lines = _lines(error, spec)
    return first_line(error) + (f" ({source_file(spec)}, line {lines[-1]})" if lines else "")


@contextmanager
def user_errors(spec: str) -> Iterator[None]:
    """Reports an exception that comes through the user's file as the user's mistake."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UsageError) or not _lines(error, spec):
            raise
        raise UsageError(f"{spec} raised {describe_failure(error, spec)}.") from error


def _lines(error: BaseException, spec: str) -> list[int | None]:
    frames, path = traceback.extract_tb(error.__traceback__), source_file(spec).resolve()
    return [frame.lineno for frame in frames if Path(frame.filename) == path]
