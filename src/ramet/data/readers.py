"""Rows from one file: JSON Lines, JSON, parquet, or CSV and TSV as people save them."""

import csv
import hashlib
import io
import json
import logging
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from charset_normalizer import from_bytes

from ramet.config.limits import BadRow
from ramet.data.columns import USUAL_NAMES, plain_name
from ramet.errors import UsageError, first_line
from ramet.tasks.cells import A_DATE, SHORT_DATE
from ramet.types import Row

log = logging.getLogger(__name__)

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".parquet")
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
BATCH_ROWS = 8192
_VISIBLE = re.compile(r"\S")

Rows = Iterator[tuple[str, Row]]
"""Each row with its place in the file, such as `line 3`."""
SEPARATORS = ",;\t|"
QUOTE = "put quotes around a cell that holds the separator"
QUESTION_NAMES = {name for tier in USUAL_NAMES["question"] for name in tier}
HEADER_SEARCH = 30
"""How many rows from the top the header may be."""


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
            batches = file.iter_batches(BATCH_ROWS)
            yield from number_rows(arrow_rows(batches, lambda b, _, new: b.take(new).to_pylist()))
    except pa.ArrowException as error:
        raise UsageError(f"{path} is not a whole parquet file ({first_line(error)}).") from None


def arrow_rows(
    batches: Iterable[Any], convert: Callable[[Any, int, list[int]], Iterable[Row]]
) -> Iterator[Row]:
    """The rows of Arrow batches. A repeated row is converted once, and given as the same object.

    `convert` takes a batch, the number of rows before it, and which of its rows are new.
    """
    rows: dict[Hashable, Row] = {}
    start = 0
    for batch in batches:
        keys = _fingerprints(batch) or range(start, start + len(batch))
        if new := {key: i for i, key in enumerate(keys) if key not in rows}:
            rows.update(zip(new, convert(batch, start, [*new.values()]), strict=True))
        yield from map(rows.__getitem__, keys)
        start += len(batch)


def _fingerprints(batch: Any) -> Sequence[Hashable]:
    """A hash of each row, without making Python's objects. None if a column cannot be text."""
    import pyarrow as pa
    import pyarrow.compute as pc

    def text(array: Any) -> Any:
        if pa.types.is_struct(array.type):
            found = pc.binary_join_element_wise(*map(text, array.flatten()), "")
        elif pa.types.is_list(array.type) or pa.types.is_large_list(array.type):
            offsets = pc.subtract(array.offsets, array.offsets[0])
            found = pc.binary_join(type(array).from_arrays(offsets, text(array.flatten())), "")
        else:
            found = array.cast(pa.string())
        # With its length first, so that different cells never run together into the same text.
        sized = pc.binary_join_element_wise(pc.binary_length(found).cast(pa.string()), found, ":")
        return pc.if_else(array.is_valid(), sized, "-")

    try:
        rows = text(batch.to_struct_array()).cast(pa.binary()).to_pylist()
    except pa.ArrowException:
        return []
    return [hashlib.sha1(row, usedforsecurity=False).digest() for row in rows]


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
        yield place, row if isinstance(row, dict) else BadRow('it is no object, as {"a": 1} is')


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


def read_table(path: Path, text: str, known: Collection[str]) -> Iterator[tuple[int, Row]]:
    """Each row with its line number. The header is the first row with a `known` column name."""
    csv.field_size_limit(2**31 - 1)
    separator, header_line = _layout(path, text, known)
    records, lines = list(_records(path, text, separator)), text.split("\n")
    header = _missing_header(records, known)
    for line, cells in records:
        if not header and line < header_line:
            log.info("%s, line %d is above the header, and is no problem.", path, line)
        elif not header:
            header = _header(path, line, cells)
        elif [cell.strip() for cell in cells] == header:
            log.info("%s, line %d repeats the header.", path, line)
        else:
            padded = cells + [""] * (len(header) - len(cells))
            row = {name: cell for name, cell in zip(header, padded, strict=False) if name}
            fault = _stray_cell(header, cells) or _doubtful_cell(row, known, separator)
            if not fault and separator == "," and ", " not in lines[header_line - 1]:
                fault = _split_cell(header, cells, lines[line - 1])
            yield line, BadRow(fault) if fault else row


def _missing_header(records: Sequence[tuple[int, list[str]]], known: Collection[str]) -> list[str]:
    """MMLU's files have none: each row is a question, its options and the right one's letter."""
    width = len(records[0][1]) if records else 0
    letters = list(ascii_uppercase[: max(0, width - 2)])
    named = any(plain_name(cell) in known for _, cells in records[:1] for cell in cells)
    fits = all(len(cells) == width and cells[-1].strip() in letters for _, cells in records)
    return ["question", *letters, "answer"] if len(letters) > 1 and fits and not named else []


def _stray_cell(header: list[str], cells: list[str]) -> str | None:
    # Unnamed columns at the left hold a data frame's index. Text in any other has lost its way.
    first_named = next(i for i, name in enumerate(header) if name)
    for i, cell in enumerate(cells):
        if cell.strip() and i > first_named and (i >= len(header) or not header[i]):
            return (
                f"column {i + 1}, {cell[:40]!r}, is under no heading. Name that column, or {QUOTE}"
            )
    return None


def _split_cell(header: list[str], cells: list[str], line: str) -> str | None:
    """In a row that lacks a cell, an unquoted comma shifts the columns and keeps their count."""
    for name, (left, right) in zip(header, pairwise(cells), strict=False):
        opened = left.count("(") + left.count("[") > left.count(")") + left.count("]")
        asks = plain_name(name) in QUESTION_NAMES and not left.rstrip().endswith(("?", "."))
        if f"{left}, {right}" in line:
            split = (opened and right.endswith((")", "]"))) or (asks and " " in right.strip())
        else:
            split = f"{left},{right}" in line and bool(
                re.search(r"\d$", left) and re.match(r"\d{3}\b.*[?.]$", right)
            )
        if split or (asks and f", {right}" in line and right.endswith("?")):
            return f"column {name!r} seems to continue in the next, {right[:40]!r}: {QUOTE}"
    return None


def _doubtful_cell(row: Row, known: Collection[str], separator: str) -> str | None:
    for name, cell in row.items():
        if (plain := plain_name(name)) not in known:
            continue
        # Semicolons are used where the comma is the decimal mark, and the point marks thousands.
        grouped = r"-?[1-9]\d{0,2}(\.\d{3})+" + ("" if "num" in plain else r"|-?[1-9]\d{0,2},\d{3}")
        if separator == ";" and re.fullmatch(grouped, cell.strip()):
            doubt = "which could be thousands or a decimal. Write it without the mark, or add a 0"
        elif SHORT_DATE.fullmatch(cell.strip()):
            doubt = A_DATE
        elif plain in QUESTION_NAMES and cell.strip() in ("Total", "TOTAL"):
            doubt = "which looks like a row of totals. Remove it"
        else:
            continue
        return f"column {name!r} is {cell!r}, {doubt}"
    return None


def _records(path: Path, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank."""
    # Many tab-separated files are written without quoting, so a quote there may be just text.
    unquoted = separator == "\t" and not _is_quoted(text)
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=True,
    )
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {line}: a quoted cell is not closed properly ({error}). "
            'Inside quotes, write a quote as "".'
        ) from None


def _is_quoted(text: str) -> bool:
    """Whether each cell that starts with a quote is well formed, and swallows no other cell."""
    try:
        rows = csv.reader(io.StringIO(text), delimiter="\t", strict=True)
        return not any("\t" in cell and "\n" in cell for row in rows for cell in row)
    except csv.Error:
        return False


def _layout(path: Path, text: str, known: Collection[str]) -> tuple[str, int]:
    """The separator and the header's line: where most names are known, or else the widest row."""
    best, found = (0, 0, 0), ("\t" if path.suffix.lower() == ".tsv" else ",", 1)
    for separator in dict.fromkeys(found[0] + SEPARATORS):
        reader = csv.reader(io.StringIO(text[:100_000]), delimiter=separator, skipinitialspace=True)
        line = 1
        for cells in islice(reader, HEADER_SEARCH):
            names = {plain_name(cell) for cell in cells if re.fullmatch(r"[^\n]{1,60}", cell)} - {
                ""
            }
            matches = len(names.intersection(known))
            if (
                names
                and (score := (matches, len(names) > 1, -line if len(names) > 1 else 0)) > best
            ):
                best, found = score, (separator, line)
            line = reader.line_num + 1
    return found


def _header(path: Path, line: int, cells: list[str]) -> list[str]:
    header = [cell.strip() for cell in cells]
    names = [plain_name(name) for name in header if name]
    if name := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"{path}, line {line}: two columns are called {name!r}. Rename one.")
    return header
