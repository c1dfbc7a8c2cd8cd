"""The text of a file, in whichever encoding a spreadsheet or an editor saved it."""

import codecs
import logging
import re
from pathlib import Path

from ramet.errors import UsageError

log = logging.getLogger(__name__)

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def read_text(path: Path) -> str:
    """With every line ending as a newline."""
    data = path.read_bytes()
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        text = _as_windows(data) if encoding == "utf-8" else ""
        if not text:
            raise UsageError(
                f"{path}, line {line} is not {encoding.upper().removesuffix('-SIG')} as the rest "
                "is. Save the file as UTF-8."
            ) from None
        log.warning("%s is not UTF-8 (see line %d), and is read as Windows-1252.", path, line)
    # A byte-order mark can also start a later line, where files were joined.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    start = data[:200]
    for offset, encoding in enumerate(("utf-16-be", "utf-16-le")):
        if start[offset::2].count(0) > len(start) / 4:
            return encoding
    return "utf-8"


def _as_windows(data: bytes) -> str:
    """Nothing if the bytes are partly UTF-8, or look like a script that Windows-1252 lacks."""
    if not data.decode("utf-8", "ignore").isascii() or re.search(rb"[\xc0-\xff]{4}", data):
        return ""
    try:
        return data.decode("cp1252")
    except UnicodeDecodeError:
        return ""
