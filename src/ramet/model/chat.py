"""Between text and tokens: prompts in, responses out, and where a response ends."""

import re
from collections.abc import Sequence

from ramet.model.files import ModelCard
from ramet.model.frames import Frame
from ramet.records import Example, Message, Prompt, Tokens

THINK = "<think>"
NEXT_TURN = "\nUser:"
"""In a plain conversation no token ends a reply, and a base model goes on to play the user."""
_OPEN_TAG = re.compile(r"<(?:think|reasoning|answer)>\s*\Z")


class Chat:
    def __init__(self, card: ModelCard, frame: Frame) -> None:
        self.card = card
        self.frame = frame
        self.end_tokens = card.end_tokens.union(() if frame.turn_end is None else [frame.turn_end])
        self._tokenizer = card.tokenizer
        probe = frame.render(card.tokenizer, [{"role": "user", "content": "?"}])
        self._opening = probe.rpartition("?")[2]
        self._opened = _open_tag(self._opening)
        self._gap = " " if frame.name == "plain" else ""

    def appended(self, prefix: str, *, forced: bool) -> str:
        """What follows the frame. Unless `forced`, a prefix gives way to a template that thinks."""
        clashes = self._opened or (THINK in self._opening and prefix.startswith(THINK))
        return self._gap + prefix if prefix and (forced or not clashes) else ""

    def prompt(self, messages: list[Message], appended: str) -> Prompt:
        text = self.frame.render(self._tokenizer, messages) + appended
        prefill = self._opened + appended.removeprefix(self._gap)
        return Prompt(text, self._encode(text), prefill, plain=self.frame.name == "plain")

    def rendered(self, text: str) -> Prompt:
        """A prompt that has its frame already. It gets only the BOS token, if it lacks one."""
        bos = self.card.bos
        text = text if text.startswith(bos) else bos + text
        return Prompt(text, self._encode(text), _open_tag(text), plain="Assistant:" in text[-200:])

    def response(self, prompt: Prompt, tokens: Sequence[int]) -> str:
        """The whole reply. Special tokens stay, since a model's tags may be among them."""
        if tokens and tokens[-1] in self.end_tokens:
            tokens = tokens[:-1]
        # Decoded after the prompt's last token, or a SentencePiece model would lose a first space.
        context = prompt.token_ids[-1:]
        text = self.decode([*context, *tokens]).removeprefix(self.decode(context))
        return prompt.prefill + (text.partition(NEXT_TURN)[0] if prompt.plain else text)

    def example(self, prompt: Prompt, reply: str) -> Example:
        """A whole reply as the tokens that would follow the prompt, with an end token."""
        start = prompt.prefill.strip()
        rest = reply.removeprefix(start) if start else " " * prompt.plain + reply
        joined = self._encode(prompt.text + rest)
        size = len(prompt.token_ids)
        tokens = joined[size:] if joined[:size] == prompt.token_ids else self._encode(rest)
        ends = (self.frame.turn_end, self._tokenizer.eos_token_id, *self.card.end_tokens)
        end = [token for token in ends if token is not None][:1]
        return Example(prompt.token_ids, (*tokens, *end))

    def ends_turn(self, prompt: Prompt, tokens: Sequence[int]) -> bool:
        return tokens[-1] in self.end_tokens or (
            prompt.plain and self.just_wrote(tokens, NEXT_TURN)
        )

    def just_wrote(self, tokens: Sequence[int], text: str) -> bool:
        """Whether the text is in the last few tokens, which are cheap to decode at every step."""
        return text in self.decode(tokens[-len(text.encode()) - 1 :])

    def _encode(self, text: str) -> Tokens:
        # The frame has written any BOS token already.
        return tuple(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, tokens: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(
            list(tokens), skip_special_tokens=False, clean_up_tokenization_spaces=False
        )
        return text


def _open_tag(text: str) -> str:
    """The tag that the text ends with, which is then the start of the reply."""
    match = _OPEN_TAG.search(text[-40:])
    return match[0] if match else ""
