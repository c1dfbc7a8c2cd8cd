"""Values as files store them: a number as text or as 18.0, a list as text."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from ramet.errors import suggestion
from ramet.pictures import IMAGE, Picture
from ramet.tasks.parts import given_picture, has_image_parts, is_shown_result, join_parts
from ramet.types import Message, Row

MAX_STRUCTURE = 1_000_000
_NUMPY_TEXTS = re.compile(r"\[(?:'[^']*'\s+)+'[^']*'\]")
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]?|NaN|nan")
_ACCOUNTANTS_MINUS = re.compile(r"\(\d+(\.\d+)?\)|[\d.,]+-")
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|Mrz|Mai|Okt|Dez)"
SHORT_DATE = re.compile(rf"\d\d?(?:-|\. ){_MONTH}(?:-\d\d)?|{_MONTH}-\d\d")
A_DATE = "which looks like a date that a spreadsheet made of a fraction. Store the column as text"
_SCIENTIFIC = re.compile(r"-?\d(\.\d+)?[eE][-+]\d\d")
_OTHER_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function": "tool"}
_THINKING_KEYS = ("reasoning_content", "thinking", "reasoning")
_MEDIA_PARTS = ("video", "video_url", "audio", "input_audio")


def as_structure(value: Any) -> Any:
    """The list or dict that text spells in JSON or as Python prints it; else the value itself."""
    if not isinstance(value, str) or len(value) > MAX_STRUCTURE or value.lstrip()[:1] not in "[{":
        return value
    if _NUMPY_TEXTS.fullmatch(value.strip()):  # Python would join these into one text.
        return re.findall(r"'([^']*)'", value)
    return as_literal(value)


def as_literal(text: str) -> Any:
    """The value that text spells in JSON or in Python; else the text itself."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    return text


def as_messages(value: Any) -> list[Message] | None:
    """The messages of a conversation, which may be stored as text. None if it is not one."""
    if isinstance(value, str) and re.match(r"""\s*\[(?s:.*)['"](?:role|from)['"]""", value):
        value = as_structure(value)
    if not (isinstance(value, list) and value and all(isinstance(m, dict) for m in value)):
        return None
    # Arrow gives each message the keys of all the others, and each call the arguments of all.
    is_padded = all("tool_calls" in message for message in value)
    return [_as_message(_without_nulls(m) if is_padded else m) for m in value]


def as_prompt(value: Any) -> list[Message] | None:
    """The messages of a conversation in which the model is to speak next."""
    if (messages := as_messages(value)) is None:
        return None
    if messages[-1]["role"] not in ("user", "tool"):
        raise ValueError(f"the conversation ends with a {messages[-1]['role']!r} message")
    if all(message["role"] != "user" for message in messages):
        raise ValueError("the conversation has no message from the user")
    return messages


def _as_message(message: dict[str, Any]) -> Message:
    """As chat templates take it, from transformers' form, OpenAI's or ShareGPT's."""
    role = message.get("role", message.get("from"))
    role = _OTHER_ROLES.get(role, role) if isinstance(role, str) else None
    content = message.get("content", message.get("value"))
    calls = as_structure(message.get("tool_calls") or message.get("function_call"))
    if role == "function_call":
        role, content, calls = "assistant", "", as_structure(content)
    keys = ("name", "tool_call_id") if role == "tool" else _THINKING_KEYS
    kept = {key: message[key] for key in keys if message.get(key) and isinstance(message[key], str)}
    if calls:
        kept["tool_calls"] = [*map(as_call, calls if isinstance(calls, list) else [calls])]
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        if kind := next((p["type"] for p in content if p.get("type") in _MEDIA_PARTS), None):
            raise ValueError(
                f"a message has a part of type {kind}, but a prompt holds only text and pictures"
            )
        is_text = all(isinstance(p.get("text"), str) or thinking_of(p) for p in content)
        if role != "tool" and is_text and not has_image_parts(content):
            kept |= {"thinking": thought} if (thought := "".join(map(thinking_of, content))) else {}
            content = "".join(part.get("text") or "" for part in content)
    if is_shown_result(content) if role == "tool" else has_image_parts(content):
        kept |= join_parts(content)
        content = kept.pop("content")
    if role == "tool" or (kept and content is None):
        content = content_text(content)
    if role is None or not isinstance(content, str):
        raise ValueError(f"the message {message!r:.80} should have a `role` and text as `content`")
    beside = [] if "images" in kept else message.get("images") or []  # As Ollama has them.
    pictures = map(given_picture, beside if isinstance(beside, list) else [beside])
    return showing({"role": role, "content": content, **kept}, [*pictures])


def showing(message: Message, pictures: Sequence[Picture | None]) -> Message:
    """The message with these pictures. If its text has no marks for them, they go before it."""
    if not pictures:
        return message
    if (num_marks := message["content"].count(IMAGE)) not in (0, len(pictures)):
        raise ValueError(f"the text has {IMAGE} {num_marks} times, for {len(pictures)} pictures")
    text = IMAGE * (len(pictures) - num_marks) + message["content"]
    return {**message, "content": text, "images": [*pictures]}


def as_call(call: Any) -> Message:
    """A call of a tool as chat templates take it. OpenAI's has its arguments as JSON text."""
    function = call
    while isinstance(function, dict) and isinstance(function.get("function"), dict):
        function = function["function"]
    if isinstance(function, dict) and isinstance(name := function.get("name"), str):
        arguments = as_structure(function.get("arguments") or function.get("parameters") or {})
        if isinstance(arguments, dict):
            known = {"id": call["id"]} if call.get("id") else {}
            return {**known, "type": "function", "function": {"name": name, "arguments": arguments}}
    raise ValueError(f"the call {call!r:.80} should have a `name`, and an object as `arguments`")


def thinking_of(message: Message) -> str:
    texts = (message.get(key) for key in _THINKING_KEYS)
    return next((text for text in texts if text and isinstance(text, str)), "")


def content_text(content: Any) -> str:
    """A message's content as the model reads it. A tool's may be any value, which is then JSON."""
    if isinstance(content, str | None):
        return content or ""
    if isinstance(content, list) and content and all(map(_is_text_part, content)):
        return "".join(part["text"] for part in content)
    return json.dumps(content, ensure_ascii=False, default=str)


def _is_text_part(part: Any) -> bool:
    is_text = isinstance(part, dict) and isinstance(part.get("text"), str)
    return is_text and part.keys() <= {"type", "text"} and part.get("type", "text") == "text"


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def cell_text(value: Any) -> str:
    """A cell as a reply: a conversation's last message, or the first of a list of texts."""
    with suppress(ValueError):  # It is a list of other things than messages.
        if messages := as_messages(value):
            return str(messages[-1]["content"]).strip()
    if isinstance(value, list) and value and isinstance(value[0], str):
        return value[0].strip()
    return "" if isinstance(value, list | Mapping | None) else str(value).strip()


def cell_at(row: Row, path: str) -> Any:
    """A column's value, or with a dotted path one inside it. None if the row has none."""
    value: Any = row
    for key in [path] if path in row else path.split("."):
        value = as_structure(value)
        value = value.get(key) if isinstance(value, Mapping) else None
    return None if isinstance(value, float) and math.isnan(value) else value


def no_such_column(setting: str, path: str, row: Row) -> str:
    paths = list(_paths(row))
    return (
        f"{setting} is {path!r}, but no problem has a value in such a column."
        f"{suggestion(path, set(paths) - {path})} The columns are: {', '.join(paths)}."
    )


def _paths(row: Row, prefix: str = "") -> Iterator[str]:
    for key, value in row.items():
        if isinstance(value, Mapping) and value and prefix.count(".") < 3:
            yield from _paths(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}"


def answer_text(row: Row) -> str:
    """The row's `answer`, the same whether a number was stored as 18, 18.0 or "18.0"."""
    value = row["answer"]
    listed = as_structure(value)
    if isinstance(listed, list) and (len(listed) == 1 or {*map(type, listed)} == {str}):
        if len(listed) > 1:
            raise ValueError(
                f"`answer` is {value!r:.60}. Give one answer, with commas between its values"
            )
        value = cell_text(listed) if isinstance(listed[0], dict) else listed[0]
    if isinstance(value, float) and math.isfinite(value):
        value = format(Decimal(repr(value)), "f")
    text = str(value).strip()
    if not text or isinstance(value, bool) or not isinstance(value, str | int | Decimal):
        raise ValueError(f"`answer` is {value!r:.60}, and should be a number or text")
    if _SPREADSHEET_ERROR.fullmatch(text):
        raise ValueError(f"`answer` is {text!r}, which stands for a missing value")
    if SHORT_DATE.fullmatch(text):
        raise ValueError(f"`answer` is {text!r}, {A_DATE}")
    if _ACCOUNTANTS_MINUS.fullmatch(text):
        raise ValueError(f"`answer` is {text!r}. Write it plainly, with a minus first if negative")
    if text.removeprefix("-").isdecimal():
        text = unicodedata.normalize("NFKC", text)
    if _SCIENTIFIC.fullmatch(text):
        text = format(Decimal(text), "f")
    return re.sub(r"\A(-?\d+)\.0+\Z", r"\1", text)


def question_text(row: Row) -> str:
    value = row["question"]
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"`question` is {value!r:.60}, and should be text")
    return value


def whole_number(column: str, value: object) -> int:
    if type(value) is int:
        return value
    match = re.fullmatch(r"\s*'?([-+]?[0-9]{1,18})([.,]0{0,2}|\.0{4,})?\s*", str(value))
    if match is None:
        raise ValueError(f"`{column}` has {value!r:.60}, where a whole number should be")
    return int(match[1])
