"""What a response says outside its `<think>` tags. Only that can hold an answer."""

OPEN, CLOSE = "<think>", "</think>"


def after_thinking(response: str) -> str:
    """The text after the last `</think>`, up to any thinking that was begun and not finished."""
    return response.rpartition(CLOSE)[2].partition(OPEN)[0]


def last_tagged(text: str, tag: str) -> str | None:
    """What is inside the last complete `<tag>...</tag>`."""
    before, closed, _ = text.rpartition(f"</{tag}>")
    _, opened, inside = before.rpartition(f"<{tag}>")
    return inside.partition(closed)[0].strip() if opened else None
