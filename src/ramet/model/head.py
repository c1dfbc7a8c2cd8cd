"""From hidden states to log-probabilities, without ever holding the logits of a whole pack."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CPU_CHUNK = 160
ACCELERATOR_CHUNK = 1024


@dataclass(frozen=True, slots=True)
class LogitTransform:
    """What Granite, Cohere and Gemma do after `lm_head`: `cap * tanh(scale * logits / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "LogitTransform":
        multiplier = getattr(config, "logit_scale", None) or 1.0
        divisor = getattr(config, "logits_scaling", None) or 1.0
        return cls(multiplier / divisor, getattr(config, "final_logit_softcapping", None))

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1.0:
            logits = logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


def tempered_logprobs(logits: Tensor, temperature: float) -> Tensor:
    """log softmax(logits / temperature): the one distribution that sampler and learner share."""
    return (logits if temperature == 1.0 else logits / temperature).log_softmax(-1)


def target_logprobs(
    head: Callable[[Tensor], Tensor],
    hidden: Tensor,
    sources: Tensor,
    targets: Tensor,
    temperature: float,
) -> Tensor:
    """log p(targets[i] | hidden[sources[i]]), for hidden [tokens, size] and the others [targets].

    Each distinct source goes through the head once, in chunks. A chunk's logits are dropped at once
    and made again in the backward pass, so memory does not grow with tokens x vocabulary.
    """

    def score(states: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        logprobs = tempered_logprobs(head(states), temperature)
        return logprobs.flatten().index_select(0, rows * logprobs.shape[1] + tokens)

    size = CPU_CHUNK if hidden.is_cpu else ACCELERATOR_CHUNK
    distinct, rows = torch.unique(sources, return_inverse=True)
    chunk_of_target = rows // size
    order = chunk_of_target.argsort(stable=True)
    parts = [
        checkpoint(score, states, rows[chosen] % size, targets[chosen], use_reentrant=False)
        for states, chosen in zip(
            torch.split(hidden.index_select(0, distinct), size),
            order.tensor_split(chunk_of_target.bincount().cumsum(0)[:-1].tolist()),
            strict=True,
        )
    ]
    return torch.cat(parts).index_select(0, order.argsort())
