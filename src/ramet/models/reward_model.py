"""A sequence-classification model as a reward function."""

import json
import logging
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from ramet.errors import UsageError
from ramet.models.loading import Architecture, read_pretrained
from ramet.models.quantized import take_quantization
from ramet.types import Message

log = logging.getLogger(__name__)

BATCH_TOKENS = 8192
"""The most tokens in one pass, with their padding, unless a single text has more."""


class RewardModel:
    """A reward function in TRL's form, which gives each response the model's one output.

    A model that is named is checked at once, and its weights are loaded at the first call.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        device: str = "auto",
        trusted: bool = False,
        template_args: dict[str, Any] | None = None,
    ) -> None:
        """`model` is a Hub name, a folder, or a model in memory, which stays on its device."""
        self._model = None if isinstance(model, str) else model
        self.name_or_path = model if isinstance(model, str) else model.name_or_path
        self._device, self._trusted, self._template_args = device, trusted, template_args or {}
        config = self._read(AutoConfig) if self._model is None else model.config
        if config.num_labels != 1:
            raise UsageError(
                f"{self.name_or_path} is no reward model, which is a sequence-classification "
                "model with one output. Name a function as my.py:name."
            )
        if self._model is None:
            quantization = take_quantization(model, config)
            self._architecture = Architecture(
                model, trusted, config, quantization, auto_class=AutoModelForSequenceClassification
            )
        self._tokenizer = self._read(AutoTokenizer) if tokenizer is None else tokenizer

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any]) -> list[float]:
        model = self._loaded()
        inputs = [self._encode(*pair) for pair in zip(prompts, completions, strict=True)]
        longest = max(len(encoded["input_ids"]) for encoded in inputs)
        if longest > (limit := getattr(model.config, "max_position_embeddings", longest)):
            raise ValueError(
                f"a text has {longest} tokens, and {self.name_or_path} reads {limit} at most"
            )
        batch_size = max(1, BATCH_TOKENS // longest)
        scores = []
        for start in range(0, len(inputs), batch_size):
            batch = self._tokenizer.pad(
                inputs[start : start + batch_size], padding_side="right", return_tensors="pt"
            )
            scores += model(**batch.to(model.device)).logits[:, 0].float().tolist()
        return scores

    def _encode(self, prompt: str | list[Message], completion: Any) -> Any:
        """Texts are joined. Messages go through the chat template or, without one, form a pair."""
        tokenizer = self._tokenizer
        if isinstance(prompt, str):
            return tokenizer(prompt + completion, add_special_tokens=False, verbose=False)
        prompt, completion = [*map(_with_text, prompt)], [*map(_with_text, completion)]
        if not tokenizer.chat_template:
            return tokenizer(prompt[-1]["content"], completion[-1]["content"], verbose=False)
        text = tokenizer.apply_chat_template(
            prompt + completion, tokenize=False, **self._template_args
        )
        return tokenizer(text, add_special_tokens=False, verbose=False)

    def _loaded(self) -> Any:
        if self._model is None:
            log.info("Loading the reward model %s.", self.name_or_path)
            cuda = self._device != "cpu" and torch.cuda.is_available()
            dtype = self._architecture.config.dtype if cuda else torch.float32
            self._model = self._architecture.load(dtype).to("cuda" if cuda else "cpu")
        if self._tokenizer.pad_token is None:
            self._tokenizer.pad_token = self._tokenizer.eos_token
        # A decoder scores the last token that is not this one.
        self._model.config.get_text_config().pad_token_id = self._tokenizer.pad_token_id
        return self._model.eval()

    def _read(self, kind: Any) -> Any:
        return read_pretrained(
            kind.from_pretrained, self.name_or_path, trust_remote_code=self._trusted
        )


def _with_text(message: Message) -> Message:
    """A tool's result may be a list, which most templates refuse. Pictures are left out."""
    if isinstance(content := message["content"], str):
        return message
    if any(isinstance(part, dict) and part.get("type") == "image" for part in content):
        return {**message, "content": "".join(part.get("text", "") for part in content)}
    return {**message, "content": json.dumps(message["content"], ensure_ascii=False)}
