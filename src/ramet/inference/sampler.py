"""Choosing the next token, with randomness that does not depend on the batch."""

import logging
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ramet.errors import DivergedError, first_line
from ramet.inference.base import Distribution
from ramet.kernels.compiled import custom_op

log = logging.getLogger(__name__)

CHUNK = 256
"""A chunk of the vocabulary is picked and then a token, which spares a running sum over all."""
BELOW_ONE = 1 - 2**-24

SampledTokens = tuple[list[list[int]], list[list[float]], list[float]]
"""For each row: a token for each of its uniforms, their log-probabilities, and the entropy."""
FIRST_CANDIDATES = 64
NOT_FINITE = (
    "The model's logits are not finite. If training made them so, start again with a lower "
    "optim.lr or warmstart.lr. If precision is fp16, choose bf16 or fp32."
)


def sample(logits: Tensor, uniforms: Tensor, distribution: Distribution) -> Tensor:
    """Picks a token from logits [rows, vocabulary] for each of the uniforms [rows, n].

    A uniform u picks the first token whose cumulative probability exceeds u. Log-probabilities are
    those of the tempered softmax before top-k, top-p and min-p, at temperature 1 if it is greedy.
    """
    if distribution.temperature not in (0, 1):
        logits = logits / distribution.temperature
    logprobs, probs = logits.log_softmax(-1), logits.softmax(-1)
    entropy = -logprobs.clamp(min=-1e4).mul_(probs).sum(-1, keepdim=True)
    if distribution.temperature == 0:
        tokens = logprobs.argmax(-1, keepdim=True).expand_as(uniforms)
    else:
        if distribution.top_k or distribution.top_p < 1:
            probs = truncate(probs, distribution.top_k, distribution.top_p)
        if distribution.min_p:
            least = distribution.min_p * probs.amax(-1, keepdim=True)
            probs = probs.masked_fill(probs < least, 0.0)
        tokens = _pick_tokens(probs, uniforms)
    return torch.cat([tokens.float(), logprobs.gather(1, tokens), entropy], 1)


def split_sampled(sampled: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The result of `sample` on the host: the tokens, their log-probabilities and the entropies."""
    array = sampled.cpu().numpy()
    if np.isnan(array).any():
        raise DivergedError(NOT_FINITE)
    width = array.shape[1] // 2
    return array[:, :width].astype(np.int64), array[:, width:-1], array[:, -1]


def read_sampled(sampled: Tensor) -> SampledTokens:
    tokens, logprobs, entropies = split_sampled(sampled)
    return tokens.tolist(), logprobs.tolist(), entropies.tolist()


def _pick_tokens(probs: Tensor, uniforms: Tensor) -> Tensor:
    rows, vocab_size = probs.shape
    if vocab_size % CHUNK:
        probs = functional.pad(probs, (0, -vocab_size % CHUNK))
    chunks = probs.view(rows, -1, CHUNK)
    chunk, remainders = _pick(chunks.sum(-1)[:, None], uniforms)
    inside = chunks[torch.arange(rows, device=probs.device)[:, None], chunk]
    token, _ = _pick(inside, remainders)
    return chunk * CHUNK + token


def _pick(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The entry that each uniform falls in, and how far into it, as a share of its weight.

    Weights are [rows, n or 1, entries]. One of 0 is never picked, however the sums are rounded.
    """
    ends = torch.where(weights > 0, weights.cumsum(-1), 0.0)
    points = uniforms[..., None] * ends.amax(-1, keepdim=True)
    picked = (ends > points).byte().argmax(-1, keepdim=True)
    weight, end = (x.expand(*uniforms.shape, -1).gather(-1, picked) for x in (weights, ends))
    share = (points - (end - weight)) / weight
    return picked[..., 0], share[..., 0].clamp(0, BELOW_ONE)


@custom_op(lambda probs, *_: torch.empty_like(probs))
def truncate(probs: Tensor, top_k: int, top_p: float) -> Tensor:
    """Zeroes all but the top k tokens, then all but the fewest that hold top_p of what is left."""
    if probs.is_cuda and not top_k and (kernel := top_p_kernel(probs.device)):
        return kernel(probs, top_p)
    return _truncate_by_sorting(probs, top_k, top_p)


@cache
def top_p_kernel(device: torch.device) -> Callable[[Tensor, float], Tensor] | None:
    """Triton's top-p, if it keeps what a sort does here."""
    try:
        from ramet.kernels.top_p_triton import top_p

        probs = torch.arange(5000, device=device).sin().mul(9).softmax(0)[None]
        if (top_p(probs, 0.9) - _truncate_by_sorting(probs, 0, 0.9)).abs().sum() < 0.01:
            return top_p
        reason = "its results are wrong"
    except Exception as error:  # Triton may be missing, or fail in any way.
        reason = first_line(error)
    log.warning("Triton's top-p cannot be used here (%s). Falling back to a sort.", reason)
    return None


def _truncate_by_sorting(probs: Tensor, top_k: int, top_p: float) -> Tensor:
    vocab_size = probs.shape[1]
    count = min(top_k or (FIRST_CANDIDATES if probs.is_cpu else vocab_size), vocab_size)
    top, tokens = probs.topk(count)
    # Few tokens hold most of the probability, so on a CPU the first candidates are often enough.
    while not top_k and top.shape[1] < vocab_size and not top.sum(-1).min() > top_p:
        top, tokens = probs.topk(min(16 * top.shape[1], vocab_size))
    if top_p < 1:
        cumulative = top.cumsum(-1)
        whole = cumulative[:, -1:] if top_k else 1.0
        top = top.masked_fill(cumulative - top >= top_p * whole, 0.0)
    return torch.zeros_like(probs).scatter_(1, tokens, top)
