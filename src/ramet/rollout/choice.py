"""Choosing the next token, with randomness that does not depend on the batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ramet.errors import DivergedError
from ramet.model.head import tempered_logprobs
from ramet.records import Sampling


@dataclass(frozen=True, slots=True)
class Choice:
    token: int
    logprob: float
    entropy: float


def choose(logits: Tensor, draws: Sequence[list[float]], sampling: Sampling) -> list[list[Choice]]:
    """For each row of logits [rows, vocabulary], one token for each of its uniform draws in [0, 1).

    A draw u picks the first token at which the cumulative probability exceeds u. Greedy decoding
    reports log-probabilities at temperature 1.
    """
    width = max(map(len, draws))
    logprobs = tempered_logprobs(logits, sampling.temperature or 1.0)
    probs = logprobs.exp()
    entropy = -(probs * logprobs).nansum(-1)  # 0 * -inf counts as 0
    if sampling.temperature == 0:
        tokens = logprobs.argmax(-1, keepdim=True).expand(-1, width)
    else:
        cumulative = truncate(probs, sampling.top_k, sampling.top_p).cumsum(-1)
        padded = [row + [0.0] * (width - len(row)) for row in draws]
        thresholds = torch.tensor(padded, device=logits.device) * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, thresholds, right=True)
        tokens = tokens.clamp(max=logits.shape[1] - 1)
    chosen = logprobs.gather(1, tokens)
    if chosen.isnan().any():
        raise DivergedError(
            "The model's logits are not finite. If training made them so, start again with a "
            "lower optim.lr or warmstart.lr."
        )
    table = zip(draws, tokens.tolist(), chosen.tolist(), entropy.tolist(), strict=True)
    return [
        [Choice(row_tokens[i], row_logprobs[i], row_entropy) for i in range(len(row))]
        for row, row_tokens, row_logprobs, row_entropy in table
    ]


def truncate(probs: Tensor, top_k: int, top_p: float) -> Tensor:
    """Zeroes all but the top k tokens, then all but the fewest that hold top_p of what is left."""
    if not top_k and top_p >= 1:
        return probs
    top, tokens = probs.topk(min(top_k or probs.shape[1], probs.shape[1]))
    if top_p < 1:
        cumulative = top.cumsum(-1)
        top = top.masked_fill(cumulative - top >= top_p * cumulative[:, -1:], 0.0)
    return torch.zeros_like(probs).scatter_(1, tokens, top)
