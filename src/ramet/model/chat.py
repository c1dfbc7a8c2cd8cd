"""Between text and tokens: prompts in, responses out, and where a response ends."""

from collections.abc import Sequence

from ramet.model.files import ModelCard
from ramet.model.frames import Frame
from ramet.records import Example, Prompt, Tokens

THINK = "<think>"


class Chat:
    def __init__(self, card: ModelCard, frame: Frame, reply_prefix: str, *, forced: bool) -> None:
        """A prefix that is not `forced` gives way to a template that opens or closes thinking."""
        self.card = card
        self.frame = frame
        self.end_tokens = card.end_tokens | (
            {frame.turn_end} if frame.turn_end is not None else set()
        )
        self._tokenizer = card.tokenizer
        opening = self._framed("", "?").rpartition("?")[2]
        opened = opening[opening.rindex(THINK) :] if opening.rstrip().endswith(THINK) else ""
        if not forced and (opened or (THINK in opening and reply_prefix.startswith(THINK))):
            reply_prefix = ""
        self.prefill = opened + reply_prefix
        """The start of every response, which the prompt holds and the model does not write."""
        self._gap = " " if frame.name == "plain" else ""
        self._appended = reply_prefix and self._gap + reply_prefix

    def prompt(self, system: str, question: str) -> Prompt:
        text = self._framed(system, question) + self._appended
        return Prompt(text, self._encode(text))

    def response(self, prompt: Prompt, tokens: Sequence[int]) -> str:
        """The whole reply. Special tokens stay, since a model's tags may be among them."""
        if tokens and tokens[-1] in self.end_tokens:
            tokens = tokens[:-1]
        # Decoded after the prompt's last token, or a SentencePiece model would lose a first space.
        context = prompt.token_ids[-1:]
        text = self._decode([*context, *tokens]).removeprefix(self._decode(context))
        if self.frame.next_turn:
            text = text.partition(self.frame.next_turn)[0]
        return self.prefill + text

    def example(self, prompt: Prompt, reply: str) -> Example:
        """A whole reply as the tokens that would follow the prompt, with an end token."""
        rest = reply.removeprefix(self.prefill.strip()) if self.prefill else self._gap + reply
        joined = self._encode(prompt.text + rest)
        size = len(prompt.token_ids)
        tokens = joined[size:] if joined[:size] == prompt.token_ids else self._encode(rest)
        ends = (self.frame.turn_end, self._tokenizer.eos_token_id, *sorted(self.end_tokens))
        end = [token for token in ends if token is not None][:1]
        return Example(prompt.token_ids, (*tokens, *end))

    def ends_turn(self, tokens: Sequence[int]) -> bool:
        next_turn = self.frame.next_turn
        return tokens[-1] in self.end_tokens or bool(
            next_turn and self.text_so_far(tokens, next_turn)
        )

    def text_so_far(self, tokens: Sequence[int], containing: str) -> str | None:
        """The reply up to here, if its last tokens hold that text. Cheap when they do not."""
        if containing not in self._decode(tokens[-len(containing.encode()) - 1 :]):
            return None
        return self.prefill + self._decode(tokens)

    def standalone_template(self, system: str) -> str:
        return self.frame.standalone(system, self._appended)

    def _framed(self, system: str, question: str) -> str:
        messages = [{"role": "system", "content": system}] if system else []
        return self.frame.render(
            self._tokenizer, [*messages, {"role": "user", "content": question}]
        )

    def _encode(self, text: str) -> Tokens:
        # The frame has written any BOS token already.
        return tuple(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _decode(self, tokens: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(
            list(tokens), skip_special_tokens=False, clean_up_tokenization_spaces=False
        )
        return text
