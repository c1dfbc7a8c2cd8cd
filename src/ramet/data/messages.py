"""Questions that come as conversations, or as prompts that are already rendered."""

import re
from typing import Any

from ramet.records import Message
from ramet.tasks.cells import as_structure

_TEMPLATE_MARK = re.compile(
    r"<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|<\|assistant\|>|\[/INST\]|<\uff5cAssistant\uff5c>"
)
_PLAIN_TURN = re.compile(r"Assistant:[^\n?]{0,80}\s*(?:<\w+>\s*)?\Z")


def as_messages(value: Any) -> list[Message] | None:
    """The messages of a conversation, which may be stored as text. None if it is not one."""
    if isinstance(value, str) and value.lstrip().startswith("[") and "role" in value:
        value = as_structure(value)
    if not (isinstance(value, list) and value and all(isinstance(m, dict) for m in value)):
        return None
    return [_message(message) for message in value]


def _message(message: dict[str, Any]) -> Message:
    role, content = message.get("role"), message.get("content")
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise ValueError(f"the message {message!r:.80} should have a `role` and text as `content`")
    return {"role": role, "content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def is_rendered(text: str) -> bool:
    """Whether the text has been through a chat template, or ends where an assistant would speak."""
    if _TEMPLATE_MARK.search(text):
        return True
    return "User:" in text and _PLAIN_TURN.search(text[-200:]) is not None
