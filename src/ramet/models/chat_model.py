"""A frozen chat model that writes greedily, through `generate` of transformers."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ramet.errors import UsageError
from ramet.models.loading import read_pretrained
from ramet.types import Message

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Reply:
    text: str = ""
    truncated: bool = True
    prompt_tokens: int = 0
    completion_tokens: int = 0


class ChatModel:
    """Its tokenizer is checked at once, and its weights are loaded at the first call."""

    def __init__(self, name: str, device: str, *, trusted: bool) -> None:
        self._name, self._device, self._trusted = name, device, trusted
        self._model: Any = None
        self._tokenizer = tokenizer = self._read(AutoTokenizer)
        if not tokenizer.chat_template:
            raise UsageError(f"{name} has no chat template. Choose an instruction-tuned model.")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def prompt(self, messages: Sequence[Message]) -> str:
        """As one turn of the user's, which every template takes. Special tokens become text."""
        text = "\n\n".join(message["content"] for message in messages)
        for token in self._tokenizer.added_tokens_decoder.values():
            if token.special:
                text = text.replace(token.content, f"{token.content[0]} {token.content[1:]}")
        turn = [{"role": "user", "content": text}]
        options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
        return str(self._tokenizer.apply_chat_template(turn, **options))

    def complete(self, prompts: Sequence[str], max_tokens: int) -> list[Reply]:
        """A prompt that leaves the model no room for `max_tokens` gets an empty reply."""
        model, tokenizer = self._loaded(), self._tokenizer
        context = getattr(model.config.get_text_config(), "max_position_embeddings", float("inf"))
        encoded = [tokenizer.encode(p, add_special_tokens=False, verbose=False) for p in prompts]
        fitting = [i for i, tokens in enumerate(encoded) if len(tokens) + max_tokens <= context]
        replies = [Reply()] * len(prompts)
        if not fitting:
            return replies
        batch = tokenizer.pad(
            {"input_ids": [encoded[i] for i in fitting]}, padding_side="left", return_tensors="pt"
        ).to(model.device)
        listed = model.generation_config.eos_token_id
        ends = {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])} - {
            None
        }
        written = model.generate(
            **batch,
            max_new_tokens=max_tokens,
            do_sample=False,
            eos_token_id=[*ends],
            pad_token_id=tokenizer.pad_token_id,
        )[:, batch["input_ids"].shape[1] :].tolist()
        for index, tokens in zip(fitting, written, strict=True):
            length = next((i for i, token in enumerate(tokens) if token in ends), len(tokens))
            text, truncated = tokenizer.decode(tokens[:length]), length == len(tokens)
            replies[index] = Reply(text, truncated, len(encoded[index]), length + (not truncated))
        return replies

    def _loaded(self) -> Any:
        if self._model is None:
            log.info("Loading the judge %s.", self._name)
            cuda = self._device != "cpu" and torch.cuda.is_available()
            model = self._read(AutoModelForCausalLM, dtype="auto" if cuda else torch.float32)
            self._model = model.to("cuda" if cuda else "cpu").eval()
        return self._model

    def _read(self, kind: Any, **options: Any) -> Any:
        return read_pretrained(
            kind.from_pretrained, self._name, trust_remote_code=self._trusted, **options
        )
