"""A content of several parts, as a text with a mark for each picture, and the pictures."""

import base64
import binascii
import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from ramet.pictures import IMAGE, Picture, is_pillow
from ramet.types import BREAK, Message

IMAGE_PARTS = ("image", "image_url", "input_image")
"""The `type` of a part that is a picture."""
_SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path", "base64", "source", "data")
_PLACE_KEYS = ("type", "text", "detail", "index")
"""All that a part may have if it is only a picture's place."""
_IN_BASE64 = ("iVBORw0KGgo", "/9j/4", "/9j/2", "R0lGOD", "UklGR")
"""How files in PNG, JPEG, GIF and WebP begin."""
_NO_MARK = f"<{BREAK}{IMAGE[1:]}"
_from_bytes = lru_cache(maxsize=32)(Picture.of)
"""An agent sends each picture again with every later call."""


def is_image_part(part: Any) -> bool:
    if isinstance(part, Mapping):
        return part.get("type") in IMAGE_PARTS
    return isinstance(part, Picture) or is_pillow(part)


def has_image_parts(content: Any) -> bool:
    return any(map(is_image_part, content if isinstance(content, list | tuple) else [content]))


def picture_source(value: Any) -> Any:
    """What is inside the forms of transformers, `datasets`, OpenAI and verl. None if nothing is.

    That is a picture, bytes or, as text, a path or a URL.
    """
    while isinstance(value, Mapping):
        source = next((value[key] for key in _SOURCE_KEYS if value.get(key)), None)
        if source is None and any(item for key, item in value.items() if key not in _PLACE_KEYS):
            raise ValueError(f"{value!r:.60} has no `path`, `bytes` or `url` of a picture")
        value = source
    if not isinstance(value, str):
        return value
    text = value.strip()
    if not text.startswith(("data:", *_IN_BASE64)):
        return text or None
    try:
        return base64.b64decode(text.rpartition(",")[2])
    except (binascii.Error, ValueError):
        raise ValueError("the picture's base64 is damaged") from None


def holds_picture(value: Any) -> bool:
    """Whether it is a whole picture. A tool's JSON may have the `type` image, and name one."""
    try:
        source = picture_source(value) if is_image_part(value) else None
    except ValueError:
        return False
    return isinstance(source, Picture | bytes) or is_pillow(source)


def is_shown_result(content: Any) -> bool:
    """Whether a tool's result is a picture, or parts among which is a picture or its bare place."""
    parts = content if isinstance(content, list | tuple) else [content]
    are_parts = all(
        isinstance(p, str) or is_image_part(p) or (isinstance(p, Mapping) and "text" in p)
        for p in parts
    )
    return are_parts and any(holds_picture(part) or part == {"type": "image"} for part in parts)


def json_with_pictures(value: Any) -> Message:
    """The `content` and `images` of a tool's JSON, in which each of Pillow's images is a mark."""
    pictures = []

    def written(other: Any) -> str:
        if not is_pillow(other):
            return str(other)
        pictures.append(Picture.of(other))
        return BREAK

    text = json.dumps(value, ensure_ascii=False, default=written)
    if pictures:
        text = IMAGE.join(
            part.replace(IMAGE, _NO_MARK) for part in text.split(f'"{BREAK}"', len(pictures))
        )
    return {"content": text, "images": pictures}


def given_picture(value: Any) -> Picture | None:
    """One that is given whole. A tool or a caller cannot have a file read, or a URL fetched."""
    source = picture_source(value)
    if source is None or isinstance(source, Picture):
        return source
    if isinstance(source, bytes):
        return _from_bytes(source)
    if is_pillow(source):
        return Picture.of(source)
    raise ValueError(
        f"the picture is {source!r:.60}, and should be Pillow's, bytes or a data: URL. Only a data "
        "set can name a file or a URL"
    )


def join_parts(content: Any) -> Message:
    """The `content` and `images` of a message. An image part that is only a place gives None."""
    texts, pictures = [], []
    for part in content if isinstance(content, list | tuple) else [content]:
        text = part.get("text") if isinstance(part, Mapping) else part
        if is_image_part(part):
            texts.append(IMAGE)
            pictures.append(given_picture(part))
        elif isinstance(text, str):
            texts.append(text.replace(IMAGE, _NO_MARK))
        else:
            raise ValueError(f"the part {part!r:.60} is neither text nor a picture")
    return {"content": "".join(texts), "images": pictures}


def whole_parts(content: Any) -> Message:
    """The same for an observation, in which each picture must be there."""
    joined = join_parts(content)
    if None in joined["images"]:
        raise ValueError("a part of type image has no picture")
    return joined


def as_parts(message: Message) -> Message:
    """As transformers and TRL have a message with pictures."""
    if not (pictures := message.get("images")):
        return message
    first, *rest = message["content"].split(IMAGE, len(pictures))
    parts: list[Message] = [{"type": "text", "text": first}]
    for picture, text in zip(pictures, rest, strict=False):
        parts += [{"type": "image", "image": picture}, {"type": "text", "text": text}]
    others = {key: value for key, value in message.items() if key != "images"}
    return others | {"content": [part for part in parts if part.get("text") != ""]}
