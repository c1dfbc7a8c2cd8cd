"""Rows from one file: JSON Lines, JSON, parquet, a workbook, or CSV as people save it."""

import csv
import hashlib
import io
import json
import logging
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from itertools import islice, pairwise, zip_longest
from pathlib import Path
from string import ascii_uppercase
from typing import Any
from zipfile import ZipFile

from ramet.config.limits import BadRow
from ramet.data.columns import QUESTION_NAMES, plain_name
from ramet.errors import UsageError, first_line
from ramet.tasks.cells import A_DATE, SHORT_DATE
from ramet.types import Row

log = logging.getLogger(__name__)

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".xlsx", ".parquet")
COMPRESSED = (".gz", ".bz2", ".zst", ".lz4")
BATCH_ROWS, BINARY_BATCH_ROWS = 8192, 32
_VISIBLE = re.compile(r"\S")

Rows = Iterator[tuple[str, Row]]
"""Each row with its place in the file, such as `line 3`."""
Records = Sequence[tuple[int, list[str]]]
"""The cells of each row of a table that is not blank, with its line number."""
SEPARATORS = ",;\t|"
QUOTE = "put quotes around a cell that holds the separator"
INSIDE_WORKBOOK = "a picture inside a workbook is not read. Save it as a file, and give its path"
HEADER_SEARCH = 30
"""How many rows from the top the header may be."""


def uncompressed(path: Path) -> Path:
    """The file's name without the suffix of its compression."""
    return path.with_suffix("") if path.suffix in COMPRESSED else path


def is_data_file(path: Path) -> bool:
    return uncompressed(path).suffix.lower() in SUFFIXES


def read_rows(path: Path, encoding: str, known: Collection[str]) -> Rows:
    """`known` is the column names to look for, by which a table's header is recognised."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    suffix = uncompressed(path).suffix.lower()
    try:
        with pa.input_stream(path) as stream:
            data = stream.read(4)
            is_parquet = data == b"PAR1" or suffix == ".parquet"
            stays_on_disk = is_parquet and path == uncompressed(path)
            data += b"" if stays_on_disk else stream.read()
        if is_parquet:
            source = path if stays_on_disk else pa.BufferReader(data)
            file = pq.ParquetFile(source, buffer_size=2**20, pre_buffer=False)
            batches = file.iter_batches(
                BINARY_BATCH_ROWS if has_bytes(file.schema_arrow) else BATCH_ROWS
            )
            yield from number_rows(arrow_rows(batches, _parquet_rows))
        elif suffix == ".xlsx":
            yield from _workbook(path, data, known)
        elif data.startswith((b"PK\x03\x04", b"\x1f\x8b", b"\xfd7zXZ", b"\xd0\xcf\x11\xe0")):
            raise UsageError(
                f"{path} is a workbook or an archive of another kind. Save it as one of "
                f"{', '.join(SUFFIXES)}, which may be followed by {', '.join(COMPRESSED)}."
            )
        else:
            text = _decoded(path, data, encoding)
            is_json = suffix not in (".csv", ".tsv") and text.lstrip()[:1] in "[{"
            yield from (_json if is_json or suffix in JSON_SUFFIXES else _csv)(path, text, known)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror or error}.") from None
    except pa.ArrowException as error:
        raise UsageError(f"{path} is not a whole parquet file ({first_line(error)}).") from None


def _parquet_rows(batch: Any, _: int, wanted: list[int]) -> list[Row]:
    """`datasets` stores as JSON a value whose type varies, such as the content of messages."""
    import pyarrow as pa

    def parsed(value: Any, kind: Any) -> Any:
        if value is None or "arrow.json" not in str(kind):
            return value
        if pa.types.is_struct(kind):
            return {field.name: parsed(value[field.name], field.type) for field in kind}
        is_list = isinstance(value, list)
        return [parsed(item, kind.value_type) for item in value] if is_list else json.loads(value)

    rows: list[Row] = batch.take(wanted).to_pylist()
    kind = pa.struct(batch.schema)
    return [parsed(row, kind) for row in rows] if "arrow.json" in str(kind) else rows


def has_bytes(schema: Any) -> bool:
    """Whether Arrow's rows hold files, such as pictures, and so must not all be in memory."""
    return any(re.search(r"(?:^|: )(?:large_)?binary\b", str(field.type)) for field in schema)


def arrow_rows(
    batches: Iterable[Any], convert: Callable[[Any, int, list[int]], Iterable[Row]]
) -> Iterator[Row]:
    """The rows of Arrow batches. A repeated row is converted once, and given as the same object.

    `convert` takes a batch, the number of rows before it, and which of its rows are new.
    """
    rows: dict[Hashable, Row] = {}
    start = 0
    for batch in batches:
        if has_bytes(batch.schema):
            rows.clear()
        keys = _fingerprints(batch) or range(start, start + len(batch))
        if new := {key: i for i, key in enumerate(keys) if key not in rows}:
            rows.update(zip(new, convert(batch, start, [*new.values()]), strict=True))
        yield from map(rows.__getitem__, keys)
        start += len(batch)


def _fingerprints(batch: Any) -> Sequence[Hashable]:
    """A hash of each row, without making Python's objects. Empty if a column cannot be text."""
    import pyarrow as pa
    import pyarrow.compute as pc

    def text(array: Any) -> Any:
        if pa.types.is_struct(array.type):
            joined = pc.binary_join_element_wise(*map(text, array.flatten()), "")
        elif pa.types.is_list(array.type) or pa.types.is_large_list(array.type):
            offsets = pc.subtract(array.offsets, array.offsets[0])
            joined = pc.binary_join(type(array).from_arrays(offsets, text(array.flatten())), "")
        else:
            joined = array.cast(pa.string())
        # With its length first, so that different cells never run together into the same text.
        sized = pc.binary_join_element_wise(pc.binary_length(joined).cast(pa.string()), joined, ":")
        return pc.if_else(array.is_valid(), sized, "-")

    try:
        rows = text(batch.to_struct_array()).cast(pa.binary()).to_pylist()
    except pa.ArrowException:
        return []
    return [hashlib.sha1(row, usedforsecurity=False).digest() for row in rows]


def number_rows(rows: Iterable[Row]) -> Rows:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _json(path: Path, text: str, known: Collection[str]) -> Rows:
    """One value after another: the lines of JSON Lines, or the one value of a JSON file."""
    values = _values(path, text)
    rows = _rows_within(path, values[0][1], known) if len(values) == 1 else None
    for place, row in values if rows is None else number_rows(rows):
        yield place, row if isinstance(row, dict) else BadRow('it is no object, as {"a": 1} is')


def _values(path: Path, text: str) -> list[tuple[str, Any]]:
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
        values.append((f"line {line}", value))
    return values


def _rows_within(path: Path, value: Any, known: Collection[str]) -> list[Any] | None:
    """The rows of a list, or of an object that wraps one. None for what is itself one row."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    listed = {key: item for key, item in value.items() if isinstance(item, list) and item}
    lists = {key: item for key, item in listed.items() if isinstance(item[0], dict)}
    has_chat = any({"role", "from"} & item[0].keys() for item in lists.values())
    if has_chat or any(plain_name(key) in known and isinstance(value[key], str) for key in value):
        return None
    if len(lists) > 1:
        raise UsageError(f"{path} holds several lists ({', '.join(lists)}). Save each as a file.")
    return next(iter(lists.values()), None)


def _decoded(path: Path, data: bytes, encoding: str) -> str:
    """A file's text, with every line ending as a newline."""
    try:
        text = data.decode(json.detect_encoding(data) if encoding == "auto" else encoding)
    except (UnicodeError, LookupError) as error:
        raise UsageError(
            f"{path} cannot be read as text ({error}). Save the file as UTF-8, or name its "
            "encoding, as in --task.encoding cp1252."
        ) from None
    # A byte-order mark can also start a later line, where files were joined.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")


def _workbook(path: Path, data: bytes, known: Collection[str]) -> Rows:
    """The one sheet that holds problems. A formula gives the value that was saved with it."""
    import openpyxl

    try:
        workbook = openpyxl.load_workbook(io.BytesIO(data), data_only=True)
    except Exception as error:  # Those of zip files, of XML and of the library have no common base.
        raise UsageError(f"{path} is not a whole workbook ({first_line(error)}).") from None
    sheets = {}
    for sheet in workbook.worksheets:
        # A spreadsheet shows 15 digits, so 0.1 + 0.2 is 0.3.
        rows = (
            [f"{v:.15g}" if isinstance(v, float) else "" if v is None else str(v) for v in row]
            for row in sheet.values
        )
        if records := [(line, row) for line, row in enumerate(rows, 1) if "".join(row).strip()]:
            sheets[sheet.title] = records
    headed = [title for title in sheets if _best_header(sheets[title], known)[0]] or [*sheets]
    if len(headed) > 1:
        raise UsageError(f"{path} has several sheets ({', '.join(headed)}). Save each as a file.")
    has_pictures = any(
        name.startswith("xl/media/") for name in ZipFile(io.BytesIO(data)).namelist()
    )
    for title in headed:
        for place, row in _table(path, sheets[title], known):
            cells = (cell for name, cell in row.items() if plain_name(name) in ("image", "images"))
            is_lost = has_pictures and any(cell in ("", "#VALUE!") for cell in cells)
            yield place, BadRow(INSIDE_WORKBOOK) if is_lost else row


def _csv(path: Path, text: str, known: Collection[str]) -> Rows:
    """The separator is the one that makes the best header."""

    def score(separator: str) -> tuple[int, bool, int]:
        reader = csv.reader(io.StringIO(text[:100_000]), delimiter=separator, skipinitialspace=True)
        return _best_header(list(enumerate(islice(reader, HEADER_SEARCH), 1)), known)

    csv.field_size_limit(2**31 - 1)
    separator = max("\t" * (uncompressed(path).suffix.lower() == ".tsv") + SEPARATORS, key=score)
    return _table(path, list(_records(path, text, separator)), known, separator, text.split("\n"))


def _best_header(records: Records, known: Collection[str]) -> tuple[int, bool, int]:
    """Scores the first row with the most known names: their count, whether it is wide, -line."""
    scores = []
    for line, cells in records[:HEADER_SEARCH]:
        names = {plain_name(cell) for cell in cells if re.fullmatch(r"[^\n]{1,60}", cell)} - {""}
        scores.append((len(names.intersection(known)), len(names) > 1, -line))
    return max(scores, default=(0, False, 0))


def _table(
    path: Path,
    records: Records,
    known: Collection[str],
    separator: str = "",
    lines: Sequence[str] = (),
) -> Rows:
    """The rows below the header. `separator` and `lines` are those of a table that is text."""
    header = _missing_header(records, known)
    header_line = -_best_header(records, known)[2]
    for line, cells in records:
        if not header and line < header_line:
            log.info("%s, line %d is above the header, and is no problem.", path, line)
        elif not header:
            header = _header(path, line, cells)
        elif [cell.strip() for cell in cells] != header:  # Files that were joined repeat it.
            row = {name: cell for name, cell in zip_longest(header, cells, fillvalue="") if name}
            fault = _stray_cell(header, cells) or _doubtful_cell(row, known, separator)
            if not fault and separator == "," and ", " not in lines[header_line - 1]:
                fault = _split_cell(header, cells, lines[line - 1])
            yield f"line {line}", BadRow(fault) if fault else row


def _missing_header(records: Records, known: Collection[str]) -> list[str]:
    """MMLU's files have none: each row is a question, its options and the right one's letter."""
    width = len(records[0][1]) if records else 0
    letters = list(ascii_uppercase[: max(0, width - 2)])
    named = any(plain_name(cell) in known for _, cells in records[:1] for cell in cells)
    fits = all(len(cells) == width and cells[-1].strip() in letters for _, cells in records)
    return ["question", *letters, "answer"] if len(letters) > 1 and fits and not named else []


def _stray_cell(header: list[str], cells: list[str]) -> str | None:
    # Unnamed columns at the left hold a data frame's index. Text in any other has lost its way.
    first_named = next(i for i, name in enumerate(header, 1) if name)
    for i, (name, cell) in enumerate(zip_longest(header, cells, fillvalue=""), 1):
        if cell.strip() and i > first_named and not name:
            return f"column {i}, {cell[:40]!r}, is under no heading. Name that column, or {QUOTE}"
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


def _header(path: Path, line: int, cells: list[str]) -> list[str]:
    header = [cell.strip() for cell in cells]
    names = [plain_name(name) for name in header if name]
    if name := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"{path}, line {line}: two columns are called {name!r}. Rename one.")
    return header
