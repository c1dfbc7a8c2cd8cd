"""What surrounds a question: the model's chat template, a plain conversation, or nothing.

Every frame is a Jinja chat template, so that a saved model can carry the one it was trained in.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ramet.errors import UsageError, first_line, suggestion
from ramet.model.files import ModelCard

_PLAIN = (
    "{% for m in messages %}{% if m['role'] == 'system' %}{{ m['content'] + '\\n\\n' }}"
    "{% else %}{{ m['role'] | capitalize + ': ' + m['content'] + '\\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_RAW = (
    "{% for m in messages %}{{ m['content'] }}"
    "{% if m['role'] == 'system' %}{{ '\\n\\n' }}{% endif %}{% endfor %}"
)
_BEGIN, _END = "{# ramet: begin #}", "{# ramet: end #}"
_ADDED = re.compile(f"{re.escape(_BEGIN)}.*?{re.escape(_END)}", re.DOTALL)
_TUNED_NAME = re.compile(r"instruct|chat|[-_]it\b", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Frame:
    name: str
    template: str
    arguments: Mapping[str, Any]
    turn_end: int | None = None
    """The token with which the template closes a reply."""

    def render(self, tokenizer: Any, messages: list[dict[str, str]], *, ask: bool = True) -> str:
        try:
            text: str = tokenizer.apply_chat_template(
                messages,
                chat_template=self.template,
                tokenize=False,
                add_generation_prompt=ask,
                **self.arguments,
            )
        except Exception as error:  # A template can raise whatever its author wrote.
            raise UsageError(
                f"The chat template refuses the prompt ({first_line(error)}). "
                "Check task.system and task.template_args, or set task.frame to plain."
            ) from error
        return text

    def standalone(self, system: str, prefix: str) -> str:
        """The template with the arguments, system prompt and reply prefix built in.

        What is added is marked, so that a run which starts from the saved model can take it out.
        """
        before = "".join(
            f"{{% set {name} = {value!r} %}}" for name, value in self.arguments.items()
        )
        if system:
            first = {"role": "system", "content": system}
            before += (
                "{% if messages[0]['role'] != 'system' %}"
                f"{{% set messages = [{first!r}] + messages %}}{{% endif %}}"
            )
        after = f"{{% if add_generation_prompt %}}{{{{ {prefix!r} }}}}{{% endif %}}"
        if self.name != "chat":
            return _BEGIN + before + self.template + after + _END
        # Jinja drops a template's last newline, and the first one after a comment.
        own = self.template.removesuffix("\n")
        return f"{_BEGIN}{before}{_END}\n{own}{_BEGIN}{after}{_END}"


def choose_frame(card: ModelCard, wanted: str, arguments: Mapping[str, Any]) -> Frame:
    tokenizer = card.tokenizer
    own = tokenizer.get_chat_template() if tokenizer.chat_template else ""
    if own.startswith(_BEGIN):
        wanted = "raw" if wanted == "auto" and _RAW in own else wanted
        own = _ADDED.sub("", own).removeprefix("\n")
    if wanted == "chat" and not own:
        raise UsageError(f"{card.name} has no chat template. Set task.frame to plain or auto.")
    if own and wanted in ("auto", "chat"):
        frame = Frame("chat", own, arguments, _turn_end(tokenizer, Frame("chat", own, arguments)))
        if wanted == "chat" or _is_tuned(card, frame):
            _check_arguments(frame)
            return frame
    if arguments:
        raise UsageError(
            "task.template_args is for the model's chat template, which is not in use. "
            "Remove it, or set task.frame to chat."
        )
    start = "{{ bos_token }}" if card.bos else ""
    return Frame("raw", start + _RAW, {}) if wanted == "raw" else Frame("plain", start + _PLAIN, {})


def _turn_end(tokenizer: Any, frame: Frame) -> int | None:
    reply = "Quite so"
    messages = [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": reply}]
    rest = frame.render(tokenizer, messages, ask=False).rpartition(reply)[2].strip()
    tokens: list[int] = tokenizer.encode(rest, add_special_tokens=False)
    return tokens[0] if tokens and tokens[0] in tokenizer.added_tokens_decoder else None


def _is_tuned(card: ModelCard, frame: Frame) -> bool:
    """A base model may ship a template too, but its closing token is not an end token there."""
    named = _TUNED_NAME.search(Path(card.name).name) is not None
    return named or frame.turn_end is None or frame.turn_end in card.end_tokens


def _check_arguments(frame: Frame) -> None:
    words = set(re.findall(r"[A-Za-z_]\w*", frame.template))
    for name in frame.arguments.keys() - words:
        raise UsageError(
            f"task.template_args has {name!r}, which the model's chat template never reads."
            f"{suggestion(name, words)} Correct it or remove it."
        )
