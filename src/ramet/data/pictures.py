"""Finds a row's pictures, checks each once, and leaves in the row only where it can be read."""

import os
import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from ramet.config.limits import BadRow
from ramet.config.task import TaskConfig
from ramet.data.columns import plain_name
from ramet.data.readers import Rows
from ramet.data.sources import DataFile
from ramet.errors import first_line
from ramet.pictures import IMAGE, MAX_BYTES, MAX_PIXELS, Picture, Spooled, is_pillow
from ramet.tasks.cells import as_structure, showing
from ramet.tasks.parts import has_image_parts, is_image_part, is_shown_result, picture_source
from ramet.types import Message, Problem, Row

Read = Callable[[Any], Any]
"""What becomes of one picture, in any of its forms."""
COLUMNS = ("image", "images")
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
STARTS = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"BM", b"II*\0", b"MM\0*")
HIDING = ". If the model is not to see it, put it in task.hidden"
FETCH_SECONDS = 30
THREADS = min(os.cpu_count() or 1, 16)
IN_METADATA = ("file_name", "file_names")
"""The columns of a file metadata.jsonl or metadata.csv, in an image folder of `datasets`."""
_pillow_lock = threading.Lock()


class PictureReader:
    """For the rows of one file, or by default for rows in memory."""

    def __init__(self, config: TaskConfig, part: DataFile | None = None) -> None:
        self._folder = (part.folder if part else Path()).absolute()
        self._fetches = config.fetch_urls
        is_metadata = bool(part and part.path and part.path.stem == "metadata")
        self._hidden = set(map(plain_name, config.hidden))
        self._in_spool: dict[str, Picture] = {}
        named = [plain_name(config.columns[name]) for name in COLUMNS if name in config.columns]
        usual = COLUMNS + IN_METADATA if is_metadata else COLUMNS
        self._columns = set(named or usual) - self._hidden
        self._is_column = lru_cache(maxsize=None)(lambda name: plain_name(name) in self._columns)
        self._located = lru_cache(maxsize=4096)(self._locate)

    def rows(self, rows: Rows) -> Rows:
        """With a `Picture` for each. A few rows are read at a time, in threads."""
        ahead: deque[tuple[str, Future[Row]]] = deque()
        with ThreadPoolExecutor(THREADS) as pool:
            for place, row in rows:
                if ahead or self.has_pictures(row):
                    ahead.append((place, pool.submit(self._row, row, self._picture)))
                else:
                    yield place, row
                if len(ahead) > 2 * THREADS:
                    yield ahead[0][0], ahead.popleft()[1].result()
            yield from ((place, future.result()) for place, future in ahead)

    def in_columns(self, row: Row) -> list[Picture]:
        """Of a row from `rows`."""
        cells = [row[name] for name in row if self._is_column(name) and has_image_parts(row[name])]
        listed = [cell if isinstance(cell, list) else [cell] for cell in cells]
        if any(other != listed[0] for other in listed):
            raise ValueError("`image` and `images` differ. Put one of them in task.hidden")
        return listed[0] if listed else []

    def unread_column(self, row: Row, prompt: str) -> str | None:
        """One that, whatever its name, holds a picture or names a file of one that is there."""
        for name, cell in row.items():
            first = cell[0] if isinstance(cell, list) and cell else cell
            if isinstance(first, str):
                is_named = first[-5:].lower().endswith(SUFFIXES) and first != row.get("answer")
                is_picture = (
                    is_named and first not in prompt and os.path.isfile(self._folder / first)
                )
            else:
                first = first.get("bytes") if isinstance(first, dict) else first
                is_picture = (
                    first.startswith(STARTS) if isinstance(first, bytes) else is_pillow(first)
                )
            if is_picture and plain_name(name) not in self._hidden:
                return name
        return None

    def for_output(self, row: Row, folder: Path) -> Row:
        """A stored row, such that a file in this other folder can hold it and find its pictures."""

        def moved(value: Any) -> Any:
            source = picture_source(value)
            if is_pillow(source):
                return Picture.of(source).data_url()
            is_path = isinstance(source, str | os.PathLike) and "://" not in str(source)
            if not is_path or os.path.isabs(source) or folder.absolute() == self._folder:
                return value
            return os.path.relpath(self._folder / source, folder)

        written = self._row(row, moved) if self.has_pictures(row) else row
        return row if isinstance(written, BadRow) else written

    def has_pictures(self, row: Row) -> bool:
        return any(
            cell not in (None, "", []) if self._is_column(name) else _conversation(cell)
            for name, cell in row.items()
        )

    def _row(self, row: Row, read: Read) -> Row:
        changed = {}
        for name, cell in row.items():
            try:
                if self._is_column(name):
                    changed[name] = _cell(as_structure(cell), read)
                elif messages := _conversation(cell):
                    dropped = {"images": None} if "images" in self._hidden else {}
                    changed[name] = [_message({**m, **dropped}, read) for m in messages]
            except ValueError as error:
                fix = HIDING if self._is_column(name) else ""
                return BadRow(f"in `{name}`, {error}{fix}")
        return {**row, **changed} if changed else row

    def _picture(self, value: Any) -> Picture | None:
        source = picture_source(value)
        if source is None or isinstance(source, Picture):
            return source
        if isinstance(source, str | os.PathLike):
            return self._located(os.fspath(source))
        if isinstance(source, bytes) or is_pillow(source):
            return self._spooled(source)
        raise ValueError(f"{source!r:.60} is no picture. Give a path, bytes or Pillow's image")

    def _spooled(self, source: Any) -> Picture:
        if is_pillow(source):
            # Rows may share an image, which two threads must not decode at once.
            with _pillow_lock:
                source = _unread_file(source) or _loaded(source)
        picture = Picture.of(source)
        if picture.digest not in self._in_spool:
            self._in_spool[picture.digest] = replace(
                picture, source=Spooled.of(picture.file_bytes())
            )
        return self._in_spool[picture.digest]

    def _locate(self, location: str) -> Picture:
        if location.lower().startswith(("http://", "https://")):
            return self._spooled(self._fetch(location))
        path = self._folder / os.path.expanduser(location.removeprefix("file://"))
        return Picture.of(path if os.path.exists(path) else Path(str(path).replace("\\", "/")))

    def _fetch(self, url: str) -> bytes:
        shown = url.partition("?")[0][:200]  # A signed URL has its secret after the mark.
        if not self._fetches:
            raise ValueError(f"{shown} is a URL. To download it, set task.fetch_urls to true")
        try:
            with urlopen(url, timeout=FETCH_SECONDS) as response:
                return bytes(response.read(MAX_BYTES + 1))
        except Exception as error:  # Sockets, TLS and HTTP have no common base of errors.
            raise ValueError(f"{shown} cannot be downloaded ({first_line(error)})") from None


def _cell(cell: Any, read: Read) -> Any:
    return [*filter(None, map(read, cell))] if isinstance(cell, list | tuple) else read(cell)


def _message(message: Message, read: Read) -> Message:
    def with_read(part: Any) -> Any:
        picture = read(part) if is_image_part(part) else None
        return part if picture is None or picture is part else {"type": "image", "image": picture}

    if message.get("images"):
        message = {**message, "images": _cell(message["images"], read)}
    if not (parts := _parts(message)):
        return message
    return {**message, "content" if "content" in message else "value": [*map(with_read, parts)]}


def _parts(message: Message) -> list[Any]:
    """Its content, if that is parts with a picture among them."""
    content = message.get("content", message.get("value"))
    shows = is_shown_result if message.get("role") == "tool" else has_image_parts
    return content if isinstance(content, list) and shows(content) else []


def _unread_file(source: Any) -> bytes | None:
    """The file of an image that Pillow has only opened. It would keep its pixels once read."""
    is_unread = getattr(source, "tile", None) and getattr(source, "n_frames", 1) == 1
    is_on_disk = is_unread and os.path.isfile(source.filename)
    return Path(source.filename).read_bytes() if is_on_disk else None


def _loaded(image: Any) -> Any:
    """One that is too large or damaged is left as it is, for `Picture.of` to refuse."""
    with suppress(Exception):
        if image.width * image.height <= MAX_PIXELS:
            image.load()
    return image


def _conversation(cell: Any) -> list[Message] | None:
    """The messages of a cell, if it is a conversation with pictures."""
    if isinstance(cell, str):
        cell = as_structure(cell) if cell[:1] == "[" and "image" in cell else None
    if not (isinstance(cell, list) and cell and all(isinstance(m, Mapping) for m in cell)):
        return None
    shows = any(m.get("images") or _parts(m) for m in cell)
    return cell if shows and {"role", "from"} & cell[0].keys() else None


def with_pictures(problem: Problem, pictures: list[Picture]) -> Problem:
    """Gives a row's pictures to its messages' marks, in order, or else to the user's first."""
    if not (pictures or any("images" in message for message in problem.messages)):
        return problem
    if not problem.messages or problem.form == "rendered":
        return replace(problem, pictures=tuple(pictures))
    places = [
        message.get("images") or [None] * message["content"].count(IMAGE)
        for message in problem.messages
    ]
    num_open = sum(each.count(None) for each in places)
    if not any(places):
        first = [message["role"] for message in problem.messages].index("user")
        places[first], num_open = [None] * len(pictures), len(pictures)
    if num_open != len(pictures) and pictures != [p for each in places for p in each]:
        raise ValueError(
            f"the messages have places for {num_open} pictures, and the row gives {len(pictures)} "
            "in a column `image` or `images`"
        )
    waiting = iter(pictures)
    messages = (
        showing(message, [picture or next(waiting) for picture in each])
        for message, each in zip(problem.messages, places, strict=True)
    )
    return replace(problem, messages=tuple(messages))
