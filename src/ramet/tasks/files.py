"""Reads rows of problems from a user's file."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path

from ramet.errors import UsageError, suggestion
from ramet.records import Row

FORMAT = 'Problems are read from JSON Lines: one object a line, such as {"question": "..."}.'


def read_rows(path: Path) -> Iterator[tuple[int, Row]]:
    """Each object of a JSON Lines file, with its line number. Blank lines are passed over."""
    # Not `splitlines`, which also splits at characters that JSON allows inside a string.
    lines = _text(path).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "it is too large")
            raise UsageError(f"{path}, line {number} is not JSON ({reason}). {FORMAT}") from None
        if not isinstance(row, dict):
            raise UsageError(f"{path}, line {number} is not an object. {FORMAT}")
        yield number, row


def _text(path: Path) -> str:
    if not path.is_file():
        siblings = map(str, path.parent.iterdir()) if path.parent.is_dir() else []
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise UsageError(f"{path} {problem}.{suggestion(str(path), siblings)} {FORMAT}")
    try:
        data = path.read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line} is not UTF-8. Save it as UTF-8. {FORMAT}") from None
