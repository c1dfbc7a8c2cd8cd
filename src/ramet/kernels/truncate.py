"""Top-k and top-p, as an operation that reads no value on a GPU and seldom sorts on a CPU."""

import torch
from torch import Tensor

FIRST_CANDIDATES = 64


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
