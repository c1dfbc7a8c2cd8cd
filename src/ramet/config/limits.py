"""Limits far above what real use needs, so that a mistake is refused at once and cannot hang."""

from collections.abc import Mapping

ROW_CHARACTERS = 2**26
TEXT_CHARACTERS = 2**22
"""Of a prompt, and of a saved response."""
NESTING = 100
RESPONSE_TOKENS = 2**20
STEP_ROLLOUTS = 2**20


class BadRow(dict[str, object]):
    """Stands for a row that could not be read, to be refused or left out in its turn."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


def check_row(row: Mapping[str, object]) -> None:
    if isinstance(row, BadRow):
        raise ValueError(row.reason)
    if (size := _size(row)) > ROW_CHARACTERS:
        name = max(row, key=lambda key: len(key) + _size(row[key]))
        raise ValueError(
            f"the row has {size:,} characters, most of them in `{name:.60}`, and the limit is "
            f"{ROW_CHARACTERS:,}. Keep such contents in a file, and its name in the row"
        )


def check_text(what: str, size: int) -> None:
    if size > TEXT_CHARACTERS:
        raise ValueError(
            f"the {what} has {size:,} characters, and the limit is {TEXT_CHARACTERS:,}. Shorten "
            "it, or remove the row"
        )


def _size(value: object) -> int:
    total, level = 0, [value]
    for _ in range(NESTING):
        inner: list[object] = []
        for item in level:
            if isinstance(item, str | bytes):
                total += len(item)
            elif isinstance(item, dict):
                inner += [*item, *item.values()]
            elif isinstance(item, list):
                inner += item
        if not (level := inner):
            return total
    raise ValueError(f"a column is nested more than {NESTING} deep. Store it as text")
