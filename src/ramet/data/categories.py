"""A problem's category: from a column that the user names, from verl's classes, or the task's."""

import re
import unicodedata
from collections.abc import Mapping

from ramet.data.columns import plain_name
from ramet.records import Row
from ramet.tasks.cells import cell_at

CLASS_PATHS = ("reward_model.task_id", "extra_info.original_task_id", "extra_info.complexity_class")
_CLASS = re.compile(r"_(C[1-9])_")


def named_category(row: Row, path: str) -> str | None:
    """The same whether a file stored 3, 3.0 or " 3". A blank is no category."""
    if path not in row:
        path = next((key for key in row if plain_name(key) == plain_name(path)), path)
    value = cell_at(row, path)
    if isinstance(value, Mapping):
        inner = f"{path}.{next(iter(value), 'NAME')}"
        raise ValueError(f"`{path}` holds further columns. Name one of them, such as {inner}")
    if isinstance(value, list):
        value = ", ".join(map(str, value))
    text = " ".join(unicodedata.normalize("NFKC", "" if value is None else str(value)).split())
    text = re.sub(r"\A(-?\d+)\.0+\Z", r"\1", text)
    return (_class_in(text, path) if path in CLASS_PATHS else None) or text or None


def complexity_class(row: Row) -> str | None:
    """C1 to C9, where a row in verl's format names one."""
    found = (named_category(row, path) for path in CLASS_PATHS)
    return next((name for name in found if name and re.fullmatch("C[1-9]", name)), None)


def _class_in(text: str, path: str) -> str | None:
    if match := _CLASS.search(text):
        return match[1]
    bare = re.fullmatch("[Cc]?([1-9])", text) if path == CLASS_PATHS[-1] else None
    return f"C{bare[1]}" if bare else None
