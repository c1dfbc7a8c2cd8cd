"""Choosing the next token, with randomness that does not depend on the batch."""

import torch
from torch import Tensor
from torch.nn import functional

from ramet.errors import DivergedError
from ramet.inference.base import Distribution

CHUNK = 256
"""A draw picks a chunk of the vocabulary and then a token, which spares a running sum over all."""
BELOW_ONE = 1 - 2**-24

SampledTokens = tuple[list[list[int]], list[list[float]], list[float]]
"""For each row: a token for each of its draws, their log-probabilities, and the entropy."""
FIRST_CANDIDATES = 64
NOT_FINITE = (
    "The model's logits are not finite. If training made them so, start again with a lower "
    "optim.lr or warmstart.lr. If precision is fp16, choose bf16 or fp32."
)


def sample(logits: Tensor, draws: Tensor, distribution: Distribution) -> Tensor:
    """From logits [rows, vocabulary] and uniform draws [rows, n] to what `read_sampled` reads.

    A draw u picks the first token at which the cumulative probability exceeds u. Log-probabilities
    are those of the tempered softmax before top-p and top-k, at temperature 1 if it is greedy.
    """
    if distribution.temperature not in (0, 1):
        logits = logits / distribution.temperature
    logprobs = logits.log_softmax(-1)
    probs = logprobs.exp()
    entropy = -(probs * logprobs.clamp(min=-1e4)).sum(-1, keepdim=True)
    if distribution.temperature == 0:
        tokens = logprobs.argmax(-1, keepdim=True).expand_as(draws)
    else:
        if distribution.top_k or distribution.top_p < 1:
            probs = truncate(probs, distribution.top_k, distribution.top_p)
        tokens = _draw_tokens(probs, draws)
    return torch.cat([tokens.float(), logprobs.gather(1, tokens), entropy], 1)


def read_sampled(sampled: Tensor) -> SampledTokens:
    """The one transfer of a decode step, and the only time that the host waits for the device."""
    sampled, draws = sampled.cpu(), sampled.shape[1] // 2
    if sampled.isnan().any():
        raise DivergedError(NOT_FINITE)
    return (
        sampled[:, :draws].long().tolist(),
        sampled[:, draws:-1].tolist(),
        sampled[:, -1].tolist(),
    )


def _draw_tokens(probs: Tensor, draws: Tensor) -> Tensor:
    rows, vocabulary = probs.shape
    if vocabulary % CHUNK:
        probs = functional.pad(probs, (0, -vocabulary % CHUNK))
    chunks = probs.view(rows, -1, CHUNK)
    chunk, remainders = _pick(chunks.sum(-1)[:, None], draws)
    inside = chunks[torch.arange(rows, device=probs.device)[:, None], chunk]
    token, _ = _pick(inside, remainders)
    return chunk * CHUNK + token


def _pick(weights: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """The entry that each draw falls in, and how far into it, as a share of its weight.

    Weights are [rows, n or 1, entries]. One of 0 is never picked, however the sums are rounded.
    """
    ends = torch.where(weights > 0, weights.cumsum(-1), 0.0)
    points = draws[..., None] * ends.amax(-1, keepdim=True)
    picked = (ends > points).byte().argmax(-1, keepdim=True)
    weight, end = (x.expand(*draws.shape, -1).gather(-1, picked) for x in (weights, ends))
    share = (points - (end - weight)) / weight
    return picked[..., 0], share[..., 0].clamp(0, BELOW_ONE)


@torch.library.custom_op("ramet::truncate", mutates_args=())
def truncate(probs: Tensor, top_k: int, top_p: float) -> Tensor:
    """Zeroes all but the top k tokens, then all but the fewest that hold top_p of what is left."""
    vocabulary = probs.shape[1]
    count = min(top_k or (FIRST_CANDIDATES if probs.is_cpu else vocabulary), vocabulary)
    top, tokens = probs.topk(count)
    # Few tokens hold most of the probability, so on a CPU the first candidates are often enough.
    while not top_k and top.shape[1] < vocabulary and not top.sum(-1).min() > top_p:
        top, tokens = probs.topk(min(16 * top.shape[1], vocabulary))
    if top_p < 1:
        cumulative = top.cumsum(-1)
        whole = cumulative[:, -1:] if top_k else 1.0
        top = top.masked_fill(cumulative - top >= top_p * whole, 0.0)
    return torch.zeros_like(probs).scatter_(1, tokens, top)


truncate.register_fake(lambda probs, top_k, top_p: torch.empty_like(probs))
