"""Stock `generate` for the models that the fast path cannot serve, steered by our own sampler."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ramet.inference.base import Detokenize, Finished, Limits, Sample, SamplingParams, StopTexts
from ramet.inference.sampler import read_choices, sample
from ramet.model.device import free_cache_bytes
from ramet.model.policy import Policy
from ramet.model.stock import generate_stock, ignores_left_padding, stock_copy
from ramet.records import Tokens


class TransformersEngine:
    """A `Generator` for any causal model. A step runs one batch of requests to its end."""

    name = "transformers"

    def __init__(self, policy: Policy, limits: Limits, detokenize: Detokenize) -> None:
        self.policy, self._limits = policy, limits
        self.generated = 0
        self._model = stock_copy(policy)
        self._pads = ignores_left_padding(self._model)
        self._stops = StopTexts(detokenize)
        self._waiting: deque[Sample] = deque()
        self._version = 0

    def add_request(self, id: int, prompt: Tokens, params: SamplingParams) -> None:
        self._waiting.append(Sample(id, prompt, params, self._version))

    @torch.inference_mode()
    def step(self) -> list[Finished]:
        if not self._waiting:
            return []
        batch = self._take_batch()
        generate_stock(
            self._model,
            [own.prompt + tuple(own.tokens) for own in batch],
            batch[0].params.max_tokens - len(batch[0].tokens),
            lambda logits: self._extend(batch, logits),
            lambda: all(own.finished for own in batch),
        )
        return [own.result() for own in batch]

    def update_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        self.policy.update(weights)
        self._version = version

    def sleep(self) -> None:
        """`generate` keeps nothing between calls."""

    def _take_batch(self) -> list[Sample]:
        """The oldest request, and those that can run with it, as far as the cache allows."""
        key, budget = self._batch_key(self._waiting[0]), self._limits.cache_bytes
        budget = free_cache_bytes(self.policy.device) if budget is None else budget
        # As if every layer kept a key and a value of the model's full width.
        config = self._model.config.get_text_config()
        width = self._model.get_input_embeddings().weight.shape[1]
        tokens = budget // (2 * config.num_hidden_layers * width * self.policy.dtype.itemsize)
        batch: list[Sample] = []
        others: deque[Sample] = deque()
        longest = 0
        for own in self._waiting:
            widened = max(longest, len(own.prompt) + own.params.max_tokens)
            fits = len(batch) < self._limits.rows and (len(batch) + 1) * widened <= tokens
            if not batch or (fits and self._batch_key(own) == key):
                batch.append(own)
                longest = widened
            else:
                others.append(own)
        self._waiting = others
        return batch

    def _batch_key(self, own: Sample) -> tuple[Any, ...]:
        length = None if self._pads else len(own.prompt) + len(own.tokens)
        return own.params.distribution, own.params.max_tokens - len(own.tokens), length

    def _extend(self, batch: Sequence[Sample], logits: Tensor) -> list[int]:
        # `generate` may run a step past the one on which it was told to stop.
        if live := [i for i, own in enumerate(batch) if not own.finished]:
            draws = torch.tensor([[batch[i].next_draw()] for i in live], device=logits.device)
            choices = read_choices(sample(logits[live], draws, batch[0].params.distribution))
            for i, [token], [logprob], entropy in zip(live, *choices, strict=True):
                batch[i].append(token, logprob, entropy, self._stops)
            self.generated += len(live)
        return [own.tokens[-1] for own in batch]
