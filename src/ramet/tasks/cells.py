"""Values as files store them: a number as text or as 18.0, a list as text."""

import ast
import json
import math
import re
from decimal import Decimal
from typing import Any

from ramet.records import Row

MAX_STRUCTURE = 1_000_000


def as_structure(value: Any) -> Any:
    """The list or dict that text spells in JSON or as Python prints it; else the value itself."""
    if not isinstance(value, str) or len(value) > MAX_STRUCTURE or value.lstrip()[:1] not in "[{":
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return value


def answer_text(row: Row) -> str:
    """The row's `answer`, the same whether a number was stored as 18, 18.0 or "18.0"."""
    value = row["answer"]
    if isinstance(value, float) and math.isfinite(value):
        value = format(Decimal(repr(value)), "f")
    if (
        isinstance(value, bool)
        or not isinstance(value, str | int | Decimal)
        or not str(value).strip()
    ):
        raise ValueError(f"`answer` is {value!r:.60}, and should be a number or text")
    return re.sub(r"\A(-?\d+)\.0+\Z", r"\1", str(value).strip())


def question_text(row: Row) -> str:
    value = row["question"]
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"`question` is {value!r:.60}, and should be text")
    return value


def whole_number(column: str, value: object) -> int:
    if type(value) is int:
        return value
    match = re.fullmatch(r"\s*'?([-+]?[0-9]{1,18})([.,]0{1,2}|\.0{4,})?\s*", str(value))
    if match is None:
        raise ValueError(f"`{column}` has {value!r:.60}, where a whole number should be")
    return int(match[1])
