"""The one exception that stands for a user's mistake."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """A mistake in the settings, the data or the user's code. The message gives cause and fix."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """An exception from a library or from the user's code, short enough to quote in a message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
