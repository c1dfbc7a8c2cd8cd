"""Choosing the next token, with randomness that does not depend on the batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ramet.errors import DivergedError
from ramet.model.head import tempered_logprobs
from ramet.records import Sampling

FIRST_CANDIDATES = 64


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
    # One transfer, which is the only time in a decode step that the host waits for the device.
    table = torch.cat([tokens.float(), logprobs.gather(1, tokens), entropy[:, None]], 1).cpu()
    if table.isnan().any():
        raise DivergedError(
            "The model's logits are not finite. If training made them so, start again with a "
            "lower optim.lr or warmstart.lr."
        )
    return [
        [Choice(int(found[i]), found[width + i], found[-1]) for i in range(len(row))]
        for row, found in zip(draws, table.tolist(), strict=True)
    ]


def truncate(probs: Tensor, top_k: int, top_p: float) -> Tensor:
    """Zeroes all but the top k tokens, then all but the fewest that hold top_p of what is left."""
    if not top_k and top_p >= 1:
        return probs
    vocabulary = probs.shape[1]
    top, tokens = probs.topk(min(top_k or FIRST_CANDIDATES, vocabulary))
    # Few tokens hold most of the probability, so the vocabulary is seldom sorted. Asking a GPU
    # whether these are enough would cost more than the sort.
    while (
        not top_k and top.shape[1] < vocabulary and not (top.is_cpu and top.sum(-1).min() > top_p)
    ):
        top, tokens = probs.topk(min(16 * top.shape[1], vocabulary) if top.is_cpu else vocabulary)
    if top_p < 1:
        cumulative = top.cumsum(-1)
        whole = cumulative[:, -1:] if top_k else 1.0
        top = top.masked_fill(cumulative - top >= top_p * whole, 0.0)
    return torch.zeros_like(probs).scatter_(1, tokens, top)
