"""Converts between messages and tokens, in the model's chat template, a plain frame or none.

Every frame is a Jinja chat template, so that a saved model can carry the one it was trained in.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from ramet.errors import UsageError, first_line, suggestion
from ramet.models.loading import ModelInfo
from ramet.pictures import IMAGE, Picture, pictures_of
from ramet.tasks.cells import content_text
from ramet.tasks.parsing import FINAL_CHANNEL, THINKING, after_thinking
from ramet.tasks.parts import as_parts
from ramet.types import BREAK, Example, Message, Prompt, Tokens

_PLAIN = (
    "{% for m in messages %}{% if m['role'] == 'system' %}{{ m['content'] + '\\n\\n' }}"
    "{% else %}{{ m['role'] | capitalize + ': ' + m['content'] + '\\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_RAW = (
    "{% for m in messages %}{{ m['content'] }}"
    "{% if m['role'] == 'system' %}{{ '\\n\\n' }}{% endif %}{% endfor %}"
)
_PARTS_AS_TEXT = (
    "{% set all = namespace(joined=[]) %}{% for m in messages %}{% set text %}"
    "{% if m['content'] is string %}{{ m['content'] }}{% else %}{% for part in m['content'] %}"
    "{{ part['text'] if part['type'] == 'text' else PICTURE }}{% endfor %}{% endif %}{% endset %}"
    "{% set all.joined = all.joined + [dict(m, content=text)] %}{% endfor %}"
    "{% set messages = all.joined %}"
)
_BEGIN, _END = "{# ramet: begin #}", "{# ramet: end #}"
_ADDED = re.compile(f"{re.escape(_BEGIN)}.*?{re.escape(_END)}", re.DOTALL)
TEMPLATE_DATE = datetime(2025, 1, 1)
"""What a template that prints the date is told, so that prompts are the same on every day."""
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_TUNED_NAME = re.compile(r"instruct|chat|[-_]it\b", re.IGNORECASE)
THINK = "<think>"
_ESCAPED_BREAK = re.compile(r"(?<=[<\[])\\ufdd0")
"""As a template writes it where it prints a list as Python does."""
NO_PICTURES = (
    "A message has a picture, and the model is given only text. Choose a model that reads "
    "pictures, and set vision.tower to frozen."
)
NEXT_TURN = "\nUser:"
"""In a plain conversation no token ends a reply, and a base model goes on to play the user."""
_OPEN_TAG = re.compile(rf"(?:<reasoning>|<answer>|{'|'.join(map(re.escape, THINKING))})\s*\Z")


@dataclass(frozen=True, slots=True)
class Frame:
    """What surrounds a question, as a chat template with its arguments."""

    name: str
    template: str
    arguments: Mapping[str, Any]
    turn_end: int | None = None
    """The token with which the template closes a reply."""
    image_token: str = ""
    """What it writes for a picture, if the model is given pictures."""
    needs_parts: bool = False
    """Whether it shows a content only as a list of parts, even one that is all text."""

    def render(self, tokenizer: Any, messages: list[Message], *, ask: bool = True) -> str:
        if not self.image_token and pictures_of(messages):
            raise UsageError(NO_PICTURES)
        if self.image_token or self.needs_parts:
            messages = [*map(self._with_pictures, messages)]
        dated = _TODAY.sub(lambda call: repr(TEMPLATE_DATE.strftime(call[2])), self.template)
        try:
            text: str = tokenizer.apply_chat_template(
                messages,
                chat_template=dated,
                tokenize=False,
                add_generation_prompt=ask,
                **self.arguments,
            )
        except Exception as error:  # A template can raise whatever its author wrote.
            raise UsageError(
                f"The chat template refuses the prompt ({first_line(error)}). "
                "Check task.system and task.template_args, or set task.frame to plain."
            ) from error
        return _ESCAPED_BREAK.sub(BREAK, text)

    def _with_pictures(self, message: Message) -> Message:
        """Only a picture may come out as `image_token`, so a text that spells it is broken."""
        broken = self.image_token and self.image_token[0] + BREAK + self.image_token[1:]
        content = as_parts(message)["content"]
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        parts = [
            {**part, "text": part["text"].replace(self.image_token, broken)}
            if "text" in part
            else {"type": "image"}
            for part in parts
        ]
        others = {key: value for key, value in message.items() if key != "images"}
        if self.name == "chat" and (self.needs_parts or message.get("images")):
            return others | {"content": parts}
        return others | {"content": "".join(part.get("text", self.image_token) for part in parts)}

    def standalone(self, system: str, prefix: str) -> str:
        """The template with the arguments, system prompt and reply prefix built in.

        What is added is marked, so that a run which starts from the saved model can take it out.
        """
        before = "".join(
            f"{{% set {name} = {value!r} %}}" for name, value in self.arguments.items()
        )
        if system:
            content = [{"type": "text", "text": system}] if self.needs_parts else system
            first = {"role": "system", "content": content}
            before += (
                "{% if messages[0]['role'] != 'system' %}"
                f"{{% set messages = [{first!r}] + messages %}}{{% endif %}}"
            )
        after = f"{{% if add_generation_prompt %}}{{{{ {prefix!r} }}}}{{% endif %}}"
        if self.name != "chat":
            if self.image_token:
                before += _PARTS_AS_TEXT.replace("PICTURE", repr(self.image_token))
            return _BEGIN + before + self.template + after + _END
        # Jinja drops a template's last newline, and the first one after a comment.
        template = self.template.removesuffix("\n")
        return f"{_BEGIN}{before}{_END}\n{template}{_BEGIN}{after}{_END}"


def choose_frame(info: ModelInfo, wanted: str, arguments: Mapping[str, Any]) -> Frame:
    tokenizer, image_token = info.tokenizer, info.processor.image_token if info.processor else ""
    template = tokenizer.get_chat_template() if tokenizer.chat_template else ""
    if template.startswith(_BEGIN):
        wanted = "raw" if wanted == "auto" and _RAW in template else wanted
        template = _ADDED.sub("", template).removeprefix("\n")
    if wanted == "chat" and not template:
        raise UsageError(f"{info.name} has no chat template. Set task.frame to plain or auto.")
    if template and wanted in ("auto", "chat"):
        frame = Frame("chat", template, arguments, image_token=image_token)
        in_parts = replace(frame, needs_parts=True)
        if not _shows_text(tokenizer, frame) and _shows_text(tokenizer, in_parts):
            frame = in_parts
        frame = replace(frame, turn_end=_turn_end(tokenizer, frame))
        if wanted == "chat" or _is_tuned(info, frame):
            _check_arguments(frame)
            return frame
    if arguments:
        raise UsageError(
            "task.template_args is for the model's chat template, which is not in use. "
            "Remove it, or set task.frame to chat."
        )
    start = "{{ bos_token }}" if info.bos else ""
    name, template = ("raw", _RAW) if wanted == "raw" else ("plain", _PLAIN)
    return Frame(name, start + template, {}, image_token=image_token)


def _shows_text(tokenizer: Any, frame: Frame) -> bool:
    with suppress(UsageError):
        text = frame.render(tokenizer, [{"role": "user", "content": "Well?"}])
        return "Well?" in text
    return False


def _turn_end(tokenizer: Any, frame: Frame) -> int | None:
    """The first token after a reply that does not end thinking too, as Inkling's first does."""
    reply = {"role": "assistant", "reasoning_content": "Hmm", "content": "Quite so"}
    text = frame.render(tokenizer, [{"role": "user", "content": "Well?"}, reply], ask=False)
    before, _, after = text.rpartition(reply["content"])
    inside, tokens = (
        tokenizer.encode(part, add_special_tokens=False)
        for part in (before.partition("Hmm")[2], after.strip())
    )
    tokens = [token for token in tokens if token not in inside[:1]]
    return int(tokens[0]) if tokens and tokens[0] in tokenizer.added_tokens_decoder else None


def _is_tuned(info: ModelInfo, frame: Frame) -> bool:
    """A base model may ship a template too, but its closing token is not an end token there."""
    named = _TUNED_NAME.search(Path(info.name).name) is not None
    return named or frame.turn_end is None or frame.turn_end in info.end_tokens


def _check_arguments(frame: Frame) -> None:
    words = set(re.findall(r"[A-Za-z_]\w*", frame.template))
    if name := min(frame.arguments.keys() - words, default=None):
        raise UsageError(
            f"task.template_args has {name!r}, which the model's chat template never reads."
            f"{suggestion(name, words)} Correct it or remove it."
        )


class ChatFormat:
    """Encodes prompts and decodes responses, for one tokenizer and frame."""

    def __init__(self, info: ModelInfo, frame: Frame) -> None:
        self.info = info
        self.frame = frame
        self.end_tokens = info.end_tokens.union(() if frame.turn_end is None else [frame.turn_end])
        self._tokenizer = info.tokenizer
        probe = frame.render(info.tokenizer, [{"role": "user", "content": "?"}])
        self._opening = probe.rpartition("?")[2]
        self._opened = _open_tag(self._opening)
        self.think = next((mark for mark in THINKING if mark in frame.template), THINK)
        """The mark with which this model opens its thinking."""
        self._gap = " " if frame.name == "plain" else ""

    def appended(self, prefix: str, *, forced: bool) -> str:
        """What follows the frame. Unless `forced`, a prefix gives way to a template that thinks."""
        clashes = self._opened or (self.think in self._opening and prefix.startswith(THINK))
        if not prefix or (clashes and not forced):
            return ""
        return self._gap + (prefix if forced else self._in_own_marks(prefix))

    def _in_own_marks(self, reply: str) -> str:
        """A reply that has `<think>` tags, with this model's marks for thinking in their place."""
        if FINAL_CHANNEL in THINKING[self.think] and not reply.startswith(THINK):
            return FINAL_CHANNEL + reply
        return reply.replace(THINK, self.think).replace(THINKING[THINK], THINKING[self.think])

    def prompt(self, messages: list[Message], appended: str) -> Prompt:
        text = self.frame.render(self._tokenizer, messages) + appended
        return self.prompt_of(text, self.encode(text, pictures_of(messages)), appended)

    def prompt_of(self, text: str, tokens: Tokens, appended: str) -> Prompt:
        """A template may open thinking after a tool's result and not after a question, or so."""
        opened = _open_tag(text.removesuffix(appended)) if self.frame.name == "chat" else ""
        prefill = opened + appended.removeprefix(self._gap)
        return Prompt(text.replace(BREAK, ""), tokens, prefill, plain=self.frame.name == "plain")

    def rendered(self, text: str, pictures: Sequence[Picture] = ()) -> Prompt:
        """A prompt that has its frame already. It gets only the BOS token, if it lacks one."""
        bos = self.info.bos
        text = text if text.startswith(bos) else bos + text
        if pictures and self.frame.image_token not in text:
            text = text.replace(IMAGE, self.frame.image_token)
        return Prompt(
            text, self.encode(text, pictures), _open_tag(text), plain="Assistant:" in text[-200:]
        )

    def response(self, prompt: Prompt, tokens: Tokens) -> str:
        """The whole reply. Special tokens stay, since a model's tags may be among them."""
        text = self.decode_after(prompt, self.without_end(tokens))
        return prompt.prefill + (text.partition(NEXT_TURN)[0] if prompt.plain else text)

    def without_end(self, tokens: Tokens) -> Tokens:
        return tokens[:-1] if tokens and tokens[-1] in self.end_tokens else tokens

    def decode_after(self, prompt: Prompt, tokens: Tokens) -> str:
        """After the prompt's last token, or a SentencePiece model would lose a first space."""
        context = prompt.token_ids[-1:]
        return self.decode([*context, *tokens]).removeprefix(self.decode(context))

    def has_marks(self, reply: str) -> bool:
        """Whether the text is a reply as the model writes one, with its marks for thinking."""
        return any(mark in reply for mark in (THINKING[self.think], "<|channel|>"))

    def in_history(self, reply: str) -> str:
        """A reply as the content of a message. GPT-OSS's template refuses one with its channels."""
        is_refused = FINAL_CHANNEL in THINKING[self.think] and self.has_marks(reply)
        return self.without_turn_ends(after_thinking(reply) if is_refused else reply)

    def written(self, message: Message) -> str:
        """An assistant's message as the chat template writes it, from the start of the reply."""
        messages = [{"role": "user", "content": "Well?"}, message]
        text = self.frame.render(self._tokenizer, messages, ask=False).partition("Well?")[2]
        if text.startswith(self._opening):
            text = self._opened + text.removeprefix(self._opening)
        else:  # The prompt opens or closes thinking, and the message does not do the same.
            header = self._opening.partition(self.think)[0].partition(THINKING[self.think])[0]
            text = text.removeprefix(header)
        end = self.find_turn_end(text)
        return text.rstrip() if end is None else text[:end]

    def example(self, prompt: Prompt, reply: str) -> Example:
        """A whole reply, which may have `<think>` tags, as the tokens that follow the prompt."""
        is_usual = prompt.prefill.strip().startswith(THINK)
        return self.example_as_written(prompt, reply if is_usual else self._in_own_marks(reply))

    def example_as_written(self, prompt: Prompt, reply: str, end: int | None = None) -> Example:
        """The tokens end with `end`, or else as the template ends a reply."""
        start = prompt.prefill if reply.startswith(prompt.prefill) else prompt.prefill.strip()
        space = " " if prompt.plain and not start else ""
        rest = space + reply.removeprefix(start or space)
        joined, before = self.encode(prompt.text + rest), self.encode(prompt.text)
        tokens = joined[len(before) :] if joined[: len(before)] == before else self.encode(rest)
        ends = (end, self.frame.turn_end, self._tokenizer.eos_token_id, *self.info.end_tokens)
        last = [token for token in ends if token is not None][:1]
        return Example(prompt.token_ids, (*tokens, *last))

    def just_wrote(self, tokens: Sequence[int], text: str) -> bool:
        """Whether the text is in the last few tokens, which are cheap to decode at every step."""
        return text in self.decode(tokens[-len(text.encode()) - 1 :])

    def encode(self, text: str, pictures: Sequence[Picture] = ()) -> Tokens:
        """The frame has written any BOS token already. No token spans a `BREAK`."""
        if pictures and (processor := self.info.processor):
            return processor.with_pictures(
                self.encode(processor.expanded(text, pictures)), pictures
            )
        first, *rest = text.split(BREAK)
        return self._encode(first) + tuple(
            token for part in rest for token in self._continued(part)
        )

    def _encode(self, text: str) -> Tokens:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _continued(self, text: str) -> Tokens:
        """SentencePiece puts a space before a text, so the text is encoded after a `BREAK`."""
        if not self._adds_space:
            return self._encode(text)
        return self._encode(BREAK + text)[len(self._encode(BREAK)) :]

    @cached_property
    def _adds_space(self) -> bool:
        return self.decode(self._encode("a") + self._encode("b")) != "ab"

    def as_text(self, text: str) -> str:
        """Outside text, with each special token's spelling broken so that it is encoded as text."""
        text = text.replace(BREAK, "").encode(errors="replace").decode()
        return self._marks.sub(lambda mark: mark[0][0] + BREAK + mark[0][1:], text)

    def content_as_text(self, message: Message) -> str:
        """`as_text`, but for the marks of the message's pictures."""
        text = content_text(message["content"])
        return IMAGE.join(map(self.as_text, text.split(IMAGE, len(message.get("images", ())))))

    def without_turn_ends(self, reply: str) -> str:
        """A reply that has spelled an end token out of other tokens, with that kept as text."""
        for end in self._end_texts:
            reply = reply.replace(end, self.as_text(end))
        return reply

    def find_turn_end(self, text: str) -> int | None:
        """Where the first end token is."""
        return min((text.find(end) for end in self._end_texts if end in text), default=None)

    @cached_property
    def _end_texts(self) -> list[str]:
        return [self.decode([token]) for token in self.end_tokens]

    @cached_property
    def _marks(self) -> re.Pattern[str]:
        """Tags such as Qwen's <tool_call> are added tokens too, without being called special."""
        added = self._tokenizer.added_tokens_decoder.values()
        texts = [token.content for token in added if token.special or token.content[0] in "<["]
        texts += [IMAGE] if self.info.processor else []
        return re.compile("|".join(re.escape(text) for text in texts if len(text) > 1) or "(?!)")

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        text: str = self._tokenizer.decode(
            list(tokens),
            skip_special_tokens=skip_special_tokens,
            clean_up_tokenization_spaces=False,
        )
        return text


def _open_tag(text: str) -> str:
    """The tag that the text ends with, which is then the start of the reply."""
    match = _OPEN_TAG.search(text[-40:])
    return match[0] if match else ""
