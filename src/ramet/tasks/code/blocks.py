"""Finds the code in a response."""

import re
import textwrap
from collections.abc import Sequence

from ramet.tasks.parsing import after_thinking

_FENCE = re.compile(r"( *)(?:```+ *([\w+#-]*)[^`]*|[^`]*```([\w+#-]+) *)")
"""A line that opens a block. After other words, it does so only with a language."""
_PYTHON = ("python", "python3", "py")
_READS_INPUT = r"input\(|stdin|open\(0"


def extract_code(response: str, names: Sequence[str]) -> list[str]:
    """The blocks of Python, with the answer first. That is the last one that defines one of the
    names or, without names, that reads its input. If none does, it is the last of all."""
    codes = [code for code in _python_blocks(response) if code.strip()]
    listed = "|".join(map(re.escape, names))
    definition = rf"(?m)^(?:(?:def|class) +(?:{listed})\b|(?:{listed}) *=[^=])"
    for place in reversed(range(len(codes))):
        if re.search(definition if names else _READS_INPUT, textwrap.dedent(codes[place])):
            return [*map(textwrap.dedent, [codes.pop(place), *codes])]
    return codes[-1:]  # It keeps its indentation, as it may be the body of a given function.


def _python_blocks(response: str) -> list[str]:
    """One that names no language counts only if none names Python, since it may be sample output.

    A response without any block is taken as code.
    """
    text = after_thinking(response).replace("\r\n", "\n")
    blocks: list[tuple[str, list[str]]] = []
    indent = None
    for line in text.split("\n"):
        if indent is None:
            if fence := _FENCE.fullmatch(line):
                indent = fence[1]
                blocks.append(((fence[2] or fence[3] or "").lower(), []))
        elif line.lstrip().startswith("```"):
            indent = None
        else:
            blocks[-1][1].append(line.removeprefix(indent).removesuffix("```"))
            indent = None if line.endswith("```") else indent
    if not blocks:
        return [text]
    labelled = ["\n".join(lines) for language, lines in blocks if language in _PYTHON]
    return labelled or ["\n".join(lines) for language, lines in blocks if not language]
