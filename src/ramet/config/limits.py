"""Limits far above what real use needs, so that a mistake is refused at once and cannot hang."""

from collections.abc import Mapping

ROW_CHARACTERS = 2**26
TEXT_CHARACTERS = 2**22
"""Of a prompt, and of a saved response."""
RESPONSE_TOKENS = 2**20
STEP_ROLLOUTS = 2**20


def check_row(row: Mapping[str, object]) -> None:
    if (size := _size(row)) > ROW_CHARACTERS:
        name = max(row, key=lambda key: _size(row[key]))
        raise ValueError(
            f"the row has {size:,} characters, most of them in `{name}`, and the limit is "
            f"{ROW_CHARACTERS:,}. Keep such contents in a file, and its name in the row"
        )


def check_text(what: str, size: int) -> None:
    if size > TEXT_CHARACTERS:
        raise ValueError(
            f"the {what} has {size:,} characters, and the limit is {TEXT_CHARACTERS:,}. Shorten "
            "it, or remove the row"
        )


def _size(value: object) -> int:
    total, waiting = 0, [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, str | bytes):
            total += len(item)
        elif isinstance(item, dict):
            waiting += item.values()
        elif isinstance(item, list):
            waiting += item
    return total
