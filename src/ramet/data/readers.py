"""Rows from one file: JSON Lines, JSON, CSV, TSV or parquet."""

import json
import logging
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from ramet.data.columns import plain_name
from ramet.data.tables import read_table
from ramet.errors import UsageError, first_line
from ramet.types import Row

log = logging.getLogger(__name__)


JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".parquet")
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_VISIBLE = re.compile(r"\S")

Rows = Iterator[tuple[str, Row]]
"""Each row with its place in the file, such as `line 3`."""


def read_rows(path: Path, known: Collection[str]) -> Rows:
    """`known` is the column names to look for, by which a table's header is recognised."""
    try:
        with path.open("rb") as file:
            start = file.read(4)
        if start == b"PAR1" or path.suffix.lower() == ".parquet":
            yield from _parquet(path)
        elif start.startswith((b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")):
            raise UsageError(
                f"{path} is a workbook or an archive. Save it as one of: {', '.join(SUFFIXES)}."
            )
        else:
            text = read_text(path)
            is_table = path.suffix.lower() in (".csv", ".tsv")
            if path.suffix.lower() in JSON_SUFFIXES or (not is_table and text.lstrip()[:1] in "[{"):
                yield from _json(path, text, known)
            else:
                yield from ((f"line {line}", row) for line, row in read_table(path, text, known))
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror or error}.") from None


def _parquet(path: Path) -> Rows:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches() for row in batch.to_pylist())
            yield from number_rows(rows)
    except pa.ArrowException as error:
        raise UsageError(f"{path} is not a whole parquet file ({first_line(error)}).") from None


def number_rows(rows: Iterator[Row]) -> Rows:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _json(path: Path, text: str, known: Collection[str]) -> Rows:
    """One value after another: the lines of JSON Lines, or the one value of a JSON file."""
    values = _values(path, text)
    if len(values) == 1 and (rows := _rows_within(path, values[0][1], known)) is not None:
        places = [(f"row {number}", row) for number, row in enumerate(rows, 1)]
    else:
        places = [(f"line {line}", value) for line, value in values]
    for place, row in places:
        if not isinstance(row, dict):
            raise UsageError(f'{path}, {place} is not an object such as {{"question": "..."}}.')
        yield place, row


def _values(path: Path, text: str) -> list[tuple[int, Any]]:
    decoder, values = json.JSONDecoder(), []
    at, counted, line = 0, 0, 1
    while start := _VISIBLE.search(text, at):
        at = start.start()
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "it is too large")
            # An object cut off at the end of its line is noticed only on the next.
            spans_lines = text[at:].partition("\n")[0].rstrip().endswith(("[", "{"))
            line = getattr(error, "lineno", line) if spans_lines else line
            raise UsageError(
                f"{path}, line {line} is not JSON ({reason}). The file should hold one object a "
                "line, or one list of objects."
            ) from None
        values.append((line, value))
    return values


def _rows_within(path: Path, value: Any, known: Collection[str]) -> list[Any] | None:
    """The rows of a list, or of an object that wraps one. None for what is itself one row."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    if any(plain_name(key) in known and isinstance(item, str) for key, item in value.items()):
        return None
    lists = {
        key: item
        for key, item in value.items()
        if isinstance(item, list) and item and isinstance(item[0], dict) and "role" not in item[0]
    }
    if len(lists) > 1:
        raise UsageError(f"{path} holds several lists ({', '.join(lists)}). Save each as a file.")
    return next(iter(lists.values()), None)


def read_text(path: Path) -> str:
    """A file's text, in whichever encoding it was saved, with every line ending as a newline."""
    data = path.read_bytes()
    # Formulas look like noise to the detector. So no text is too noisy, and valid UTF-8 wins.
    matches = from_bytes(data, cp_isolation=ENCODINGS, threshold=100, preemptive_behaviour=False)
    utf_8 = (m for m in matches if "utf_8" in m.could_be_from_charset and b"\0" not in data)
    if (match := next(utf_8, matches.best())) is None:
        raise UsageError(f"{path} is not text in a known encoding. Save the file as UTF-8.")
    text = str(match)
    if match.encoding == "cp1252":
        sample = next((word for word in text.split() if not word.isascii()), "")
        log.warning("%s is not UTF-8, and is read as Windows-1252, as in %.40r.", path, sample)
    # A byte-order mark can also start a later line, where files were joined.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")
