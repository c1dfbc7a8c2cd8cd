"""A response's reasoning reduced to a signature: responses with the same one are a cluster."""

import re
import unicodedata
from itertools import groupby, islice

from ramet.tasks.thinking import before_answer

WORDS = 64
NUMBER = "#"
SYMBOLS = frozenset("+-*/=<>^()[]{}\N{MULTIPLICATION SIGN}\N{DIVISION SIGN}\N{MINUS SIGN}")
_TAG = re.compile(r"</?(?:think|reasoning|answer)>")
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")


def text_signature(response: str) -> str | None:
    """The first 64 words before the final answer, in lower case and with every number alike.

    An operator or a bracket is a word, and other punctuation is dropped. None if no word is left.
    """
    text = _NUMBER.sub(" 0 ", _TAG.sub(" ", before_answer(response))).lower()
    words = (word for kind, run in groupby(text, _kind) for word in _words(kind, "".join(run)))
    return " ".join(islice(words, WORDS)) or None


def _kind(character: str) -> str:
    if character in SYMBOLS:
        return "symbol"
    # Marks are parts of letters, in scripts such as Devanagari.
    is_letter = unicodedata.category(character)[0] in "LM"
    return "letter" if is_letter else "number" if character == "0" else "other"


def _words(kind: str, run: str) -> list[str]:
    return {"letter": [run], "symbol": list(run), "number": [NUMBER]}.get(kind, [])
