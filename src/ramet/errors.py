"""The exceptions that end in a message, and not in a traceback."""

import difflib
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec

_task = ContextVar("task", default="")


class UsageError(ValueError):
    """A mistake in the settings, the data or the user's code. The message gives cause and fix.

    Examples:
        >>> ramet.load_config("no such recipe")
        Traceback (most recent call last):
        ramet.errors.UsageError: 'no such recipe' is neither a TOML file nor a recipe...
    """


class GradingError(UsageError):
    """Grading failed on one response. Others may still be graded."""

    trace = ""


class EngineError(UsageError):
    """An external engine cannot serve the model. Its arguments are the cause and the fix."""

    def __str__(self) -> str:
        return ". ".join(self.args)


class DivergedError(UsageError):
    """The weights are beyond use, and not worth saving."""


class ClusterError(RuntimeError):
    """Another process of the run has failed, or cannot be reached."""


class StorageError(OSError):
    """A file of the run could not be written."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Says which file, arm or problem a mistake is in."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None


@contextmanager
def naming_task(name: str) -> Iterator[None]:
    """In a mix, the errors and the log say which task they are about."""
    token = _task.set(name)
    try:
        yield
    except UsageError as error:
        if name:
            error.args = (about_task(str(error)),)
        raise
    finally:
        _task.reset(token)


def about_task(message: str) -> str:
    """Within `naming_task`, the message with that task's name, and the names of its settings."""
    if not (name := _task.get()):
        return message
    message = re.sub(r"(?<![\w/.])task\.(?!py\b)(?=[a-z])", f"tasks.{name}.", message)
    return f"In tasks.{name}: {message}"


def grading_error(message: str, cause: BaseException) -> GradingError:
    """With the traceback as text, since it may have to come back from another process."""
    error = GradingError(message)
    error.trace = "".join(traceback.format_exception(cause)).rstrip()
    return error


def first_line(error: BaseException) -> str:
    """An exception from a library or from the user's code, short enough to quote in a message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def require(extra: str, feature: str, package: str = "") -> None:
    """Refuses a feature whose optional package is missing. Most are named as their extra is."""
    if find_spec(package := package or extra) is None:
        raise UsageError(
            f'{feature} needs the {package} package. In a clone of ramet: pip install ".[{extra}]"'
        )


def lost_backslash(text: object) -> str | None:
    r"""What is wrong, if JSON or TOML has read the start of `\frac` or `\boxed` as an escape."""
    pattern = (
        r"[\a\b\v][a-z]{2}|\f(?:rac|orall|box)|\t(?:imes|heta|riangle|(?:ext\w*|frac|ilde)\{)"
        r"|\r(?:ight|ho\b|angle|floor|ceil)|\n(?:abla|eq\b(?! *[=.:]))"
    )
    if not isinstance(text, str):
        return None
    # These are too short to tell from a new line or a tab, except between dollar signs.
    short = r"\t(?:an|au|op?)\b|\n(?:[eu](?=$|[_^]| +[\w\\])|ot(?:in)?\b)"
    formulas = (re.search(short, formula) for formula in text.split("$")[1:-1:2])
    if (match := re.search(pattern, text) or next(filter(None, formulas), None)) is None:
        return None
    return (
        f"a control character at {match[0]!r}, probably from a LaTeX command with one backslash. "
        "In JSON, and in TOML's double quotes, write two."
    )
