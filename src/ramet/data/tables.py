"""Rows from a table that is in memory: a `datasets.Dataset`, a DataFrame or a list of dicts."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from ramet.config.limits import BadRow
from ramet.data.readers import BATCH_ROWS, BINARY_BATCH_ROWS, arrow_rows, has_bytes
from ramet.errors import UsageError
from ramet.types import Row


def check_table(table: Any, name: str) -> None:
    if isinstance(table, Mapping) or not (isinstance(table, Iterable) and isinstance(table, Sized)):
        raise UsageError(
            f"{name} is a {type(table).__name__}. Give a Dataset, a DataFrame or a list of dicts. "
            "Of a DatasetDict, give one of its splits. Of a stream, give list(stream.take(n))."
        )


def table_rows(table: Any) -> Iterator[Row]:
    """Copies of the rows, with arrays as lists and a DataFrame's blanks as None."""
    if hasattr(table, "with_format"):
        has_files = has_bytes(table.features.arrow_schema)
        chunks = table.with_format("arrow").iter(BINARY_BATCH_ROWS if has_files else BATCH_ROWS)
        batches = (chunk.combine_chunks().to_batches()[0] for chunk in chunks)
        listed = table if table.format["type"] == "custom" else table.with_format(None)
        if has_files and listed is not table:
            _stop_decoding(listed.info.features)
        return arrow_rows(batches, lambda _, at, new: listed.select([at + i for i in new]))
    if hasattr(table, "notna"):
        table = table.astype(object).where(table.notna(), None).to_dict("records")
    elif hasattr(table, "to_arrow"):
        table = table.to_arrow()
    return map(_row, table.to_pylist() if hasattr(table, "to_pylist") else table)


def _stop_decoding(feature: Any) -> None:
    """Has a `Dataset` give its pictures as their files, which are smaller than their pixels."""
    if type(feature).__name__ == "Image":
        feature.decode = False
    elif isinstance(feature, Mapping):
        for inner in feature.values():
            _stop_decoding(inner)
    elif hasattr(feature, "feature"):
        _stop_decoding(feature.feature)


def _row(row: Any) -> Row:
    if not isinstance(row, Mapping):
        return BadRow(f'it is a {type(row).__name__}, and not a dict such as {{"question": ...}}')
    return {str(name): _plain(cell) for name, cell in row.items()}


def _plain(cell: Any) -> Any:
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, dict):
        return {name: _plain(item) for name, item in cell.items()}
    if isinstance(cell, list | tuple):
        return [_plain(item) for item in cell]
    return None if isinstance(cell, float) and math.isnan(cell) else cell
