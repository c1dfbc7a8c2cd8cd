"""Finding the answer in a response. Only what is outside thinking can hold one."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![A-Za-z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_JOINER = re.compile(r"[\s$}]|\\[()\[\],; ]|\\q?quad|\\text\{|(?<![A-Za-z])[A-Za-z]\s*=")
_JOINS = (",", "or", "and", ",or", ",and")
MAX_BOXES = 20
_REQUEST = r"(?i:\b(?:end|finish|conclude|respond|reply|line|form|format|json|e\.g)\b)(?s:.{0,80}?)"
_PLACEHOLDER = r"[(\[<{$]*(?:[XN]\b|(?i:letter|answer|insert|your|the_)|\.\.\.|__)"
_ASKED_TAG = re.compile(r"(?i)\banswer (?:\w+ )?(?:in|inside|within|between) (?:the )?<(\w+)>")
_ASKED_MARKER = re.compile(rf"""{_REQUEST}\B["'`\u201c](\w[\w ,]+(?::| is)) *{_PLACEHOLDER}""")
_JSON_ANSWER = r'"answer" *: *("[^"\n]*"|[^\s,}]+)'


THINKING = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel|>analysis<|message|>": "<|end|><|start|>assistant<|channel|>final<|message|>",
    "<|channel>thought": "<channel|>",
    "<seed:think>": "</seed:think>",
    "<|START_THINKING|>": "<|END_THINKING|>",
}
"""How models open and close their thinking: most, Mistral, GPT-OSS, Gemma, Seed and Command."""
FINAL_CHANNEL = "<|channel|>final<|message|>"


@dataclass(frozen=True, slots=True)
class AnswerForm:
    """A way to mark the final answer, which a prompt may ask for."""

    asked_by: str
    """A pattern that finds such a request."""
    template: str
    read: Callable[[str], str | None]

    def write(self, answer: object) -> str:
        return self.template.replace("ANSWER", str(answer))


def after_thinking(response: str, tags: Sequence[str] = ()) -> str:
    """The text after the last thinking, up to any that was begun and not finished.

    `tags` are further ones that hold thinking, such as `reasoning`.
    """
    response = response.rpartition(FINAL_CHANNEL)[2].partition("<|channel|>")[0]
    for opening, closing in [*THINKING.items(), *((f"<{tag}>", f"</{tag}>") for tag in tags)]:
        response = response.rpartition(closing)[2].partition(opening)[0]
    return response


def before_answer(response: str) -> str:
    """All up to where the final answer starts, in whichever of the usual ways it is marked."""
    start = max(response.rfind("<answer>"), response.rfind("####"))
    boxes = [box.start() for box in _BOX.finditer(response, start + 1)]
    if boxes and not response.startswith("<answer>", max(start, 0)):
        start = boxes[-1]
    return response if start < 0 else response[:start]


def last_tagged(text: str, tag: str) -> str | None:
    """What is inside the last complete `<tag>...</tag>`."""
    before, closed, _ = text.rpartition(f"</{tag}>")
    _, opened, inside = before.rpartition(f"<{tag}>")
    return inside.partition(closed)[0].strip() if opened else None


def last_boxed(text: str) -> str | None:
    r"""What is in the last `\boxed{}`; None if that is never closed.

    Boxes that are joined by nothing but a comma, `or` or `and` are one answer of several values.
    """
    values: list[str] = []
    limit = len(text)
    for box in reversed(list(_BOX.finditer(text))[-MAX_BOXES:]):
        inside, end = _argument(text, box.end(), limit)
        if inside == "" and not values:  # The instruction's own empty box, repeated.
            limit = box.start()
            continue
        if inside is None or (values and _JOINER.sub("", text[end:limit][:80]) not in _JOINS):
            break
        if inside not in values:
            values.insert(0, inside)
        limit = box.start()
    return ", ".join(values) or None


def _argument(text: str, start: int, limit: int) -> tuple[str | None, int]:
    if not text.startswith("{", start):  # \boxed 5
        bare = re.compile(r"-?[\w.]*\w").match(text, start, limit)
        return (bare[0], bare.end()) if bare else (None, start)
    depth = 0
    for mark in _BRACE.finditer(text, start, limit):
        depth += {"{": 1, "}": -1}.get(mark[0], 0)
        if depth == 0:
            return text[start + 1 : mark.start()].strip(), mark.end()
    return None, start


def last_line_after(marker: str, text: str) -> str | None:
    """The rest of the line after the last match of a pattern, or else the line that follows."""
    *before, rest = re.split(marker, text)
    line = rest.lstrip("*: \t\n").partition("\n")[0].partition(" I hope it is correct")[0]
    line = line.strip("* \t\r").removesuffix(".").strip("* ")
    return line if before and line else None


def _last_match(pattern: str, text: str) -> str | None:
    matches: list[str] = re.findall(pattern, text)
    return matches[-1].strip('" ') if matches else None


ANSWER_FORMS = (
    AnswerForm("<answer>", "<answer>ANSWER</answer>", partial(last_tagged, tag="answer")),
    AnswerForm(
        r"(?i)\b(?:line|form|format|after|with)\b[^\n]{0,80}?\banswer:",
        "Answer: ANSWER",
        partial(last_line_after, r"(?i)\banswer\**:"),
    ),
    AnswerForm("####", "#### ANSWER", partial(last_line_after, "####")),
    AnswerForm(r"boxed\b", r"\boxed{ANSWER}", last_boxed),
    AnswerForm(
        rf"{_REQUEST}(?i:\banswer is):? *{_PLACEHOLDER}",
        "The answer is ANSWER",
        partial(last_line_after, r"(?i)(?<!this )\banswer\** is\b"),
    ),
    AnswerForm(
        f'{_REQUEST}"answer" *:', '{"answer": "ANSWER"}', partial(_last_match, _JSON_ANSWER)
    ),
    AnswerForm(
        rf"{_REQUEST}\B\[\[[A-Z]\]\]", "[[ANSWER]]", partial(_last_match, r"\[\[(.{1,200}?)\]\]")
    ),
)


def asked_forms(prompt: str) -> list[AnswerForm]:
    """The usual forms that the prompt asks for, or else a tag or a quoted marker of its own."""
    if usual := [form for form in ANSWER_FORMS if re.search(form.asked_by, prompt)]:
        return usual
    if tag := _ASKED_TAG.search(prompt):
        return [AnswerForm("", f"<{tag[1]}>ANSWER</{tag[1]}>", partial(last_tagged, tag=tag[1]))]
    if marker := _ASKED_MARKER.search(prompt):
        return [AnswerForm("", f"{marker[1]} ANSWER", partial(last_line_after, f"(?i){marker[1]}"))]
    return []
