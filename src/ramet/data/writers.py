"""Rows into one file, JSON Lines or parquet, a few at a time."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ramet.errors import UsageError, first_line
from ramet.types import Row

SUFFIXES = (".jsonl", ".parquet")
BATCH_ROWS = 1024


def check_storable(path: Path, rows: Iterable[Row]) -> None:
    """Refuses rows that a file of this kind could not hold as they are."""
    if path.suffix == ".parquet":
        _schema(rows)
        return
    for row in rows:
        for name, cell in row.items():
            try:
                json.dumps(cell)
            except TypeError as error:
                raise UsageError(
                    f"JSON cannot hold the column {name!r} as it is ({error}). Give --out a name "
                    "that ends in .parquet."
                ) from None


def write_rows(path: Path, rows: Callable[[], Iterable[Row]]) -> None:
    """Parquet needs the columns' types first, so it calls `rows` twice."""
    if path.suffix == ".jsonl":
        with path.open("w", encoding="utf-8") as file:
            # ASCII, so that no reader takes a model's U+2028 for the end of a line.
            file.writelines(json.dumps(row) + "\n" for row in rows())
        return
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = _schema(rows())
    with pq.ParquetWriter(path, schema) as writer:
        for batch in _batches(rows()):
            writer.write_table(pa.Table.from_pylist(batch, schema))


def _schema(rows: Iterable[Row]) -> Any:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        schemas = [pa.schema(pa.array(batch).type) for batch in _batches(rows)]
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        pq.write_table(schema.empty_table(), pa.BufferOutputStream())  # Not all types will do.
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise UsageError(
            f"Parquet cannot hold these rows as they are ({first_line(error)}). Give --out a name "
            "that ends in .jsonl."
        ) from None
    return schema


def _batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    remaining = iter(rows)
    while batch := list(islice(remaining, BATCH_ROWS)):
        yield batch
