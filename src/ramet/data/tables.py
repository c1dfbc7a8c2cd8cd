"""CSV and TSV files as people save them: any usual separator, and perhaps a title on top."""

import csv
import io
import logging
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from ramet.data.columns import plain_name
from ramet.errors import UsageError
from ramet.types import Row

log = logging.getLogger(__name__)

SEPARATORS = ",;\t|"
HEADER_SEARCH = 30
"""How many rows from the top the header may be."""


def read_table(path: Path, text: str, known: Collection[str]) -> Iterator[tuple[int, Row]]:
    """Each row with its line number. The header is the first row with a `known` column name."""
    csv.field_size_limit(2**31 - 1)
    separator, header_line = _layout(path, text, known)
    header: list[str] = []
    for line, cells in _records(path, text, separator):
        if line < header_line:
            log.info("%s, line %d is above the header, and is no problem.", path, line)
        elif not header:
            header = _header(path, line, cells)
        elif [cell.strip() for cell in cells] == header:
            log.info("%s, line %d repeats the header.", path, line)
        else:
            row = _row(path, line, header, cells)
            for name, cell in row.items():
                if plain_name(name) in known and (doubt := _doubt(cell.strip(), separator)):
                    raise UsageError(f"{path}, line {line}, column {name!r}: {cell!r} {doubt}.")
            yield line, row


def _doubt(cell: str, separator: str) -> str | None:
    # Semicolons are used where the comma is the decimal mark, and the point separates thousands.
    if separator == ";" and re.fullmatch(r"-?[1-9]\d{0,2}(\.\d{3})+", cell):
        return "could be thousands or a decimal. Write it without the point, or with a fourth digit"
    return "looks like a row of totals. Remove it" if cell in ("Total", "TOTAL") else None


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
    for name in (name for name in names if names.count(name) > 1):
        raise UsageError(f"{path}, line {line}: two columns are called {name!r}. Rename one.")
    return header


def _row(path: Path, line: int, header: list[str], cells: list[str]) -> Row:
    # Unnamed columns at the left hold a data frame's index. Text in any other has lost its way.
    first_named = next(i for i, name in enumerate(header) if name)
    for i, cell in enumerate(cells):
        if cell.strip() and i > first_named and (i >= len(header) or not header[i]):
            raise UsageError(
                f"{path}, line {line}, column {i + 1}: {cell[:40]!r} is under no heading. "
                "Name that column, or put quotes around a cell that holds the separator."
            )
    padded = cells + [""] * (len(header) - len(cells))
    return {name: cell for name, cell in zip(header, padded, strict=False) if name}
