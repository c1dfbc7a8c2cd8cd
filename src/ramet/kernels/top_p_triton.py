"""Top-p on a GPU, without sorting the vocabulary.

A program searches one row for the least probability that is kept. Each pass over the row halves
the range in which it lies, and then narrows that to the probabilities which the row has.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 4096


def top_p(probs: Tensor, share: float) -> Tensor:
    """Zeroes all but the fewest tokens that hold this share. It reads no value on the host.

    Probabilities are [rows, vocabulary] in fp32. Of equal ones, the first are kept.
    """
    probs = probs.contiguous()
    result = torch.empty_like(probs)
    keep_top_p[(len(probs),)](probs, result, share, probs.shape[1], TILE, num_warps=8)
    return result


@triton.jit  # type: ignore[untyped-decorator]
def keep_top_p(
    probs: tl.tensor,
    result: tl.tensor,
    share: tl.tensor,
    vocab_size: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """It compares floats by their bits, which for positive ones are in the same order."""
    start = tl.program_id(0).to(tl.int64) * vocab_size
    # The least that is kept is from `low` to `high`, and `mass_above` is that of all above `high`.
    low, high = tl.full([], 0, tl.int32), tl.full([], 0x3F800000, tl.int32)  # 0.0 and 1.0
    mass_above = tl.full([], 0.0, tl.float32)
    while low < high:
        pivot = low + (high - low) // 2
        masses = tl.zeros([tile], tl.float32)
        above, below = tl.zeros([tile], tl.int32) + high, tl.zeros([tile], tl.int32) + low
        for at in range(0, vocab_size, tile):
            tokens = at + tl.arange(0, tile)
            values = tl.load(probs + start + tokens, mask=tokens < vocab_size, other=0.0)
            bits = values.to(tl.int32, bitcast=True)
            masses += tl.where(bits > pivot, values, 0.0)
            above = tl.where(bits > pivot, tl.minimum(above, bits), above)
            below = tl.where(bits > pivot, below, tl.maximum(below, bits))
        mass = tl.sum(masses)
        is_enough = mass >= share
        low = tl.where(is_enough, tl.min(above), low)
        high = tl.where(is_enough, high, tl.max(below))
        mass_above = tl.where(is_enough, mass_above, mass)

    least = high.to(tl.float32, bitcast=True)
    num_equal = tl.full([], 0, tl.int32)
    for at in range(0, vocab_size, tile):
        tokens = at + tl.arange(0, tile)
        values = tl.load(probs + start + tokens, mask=tokens < vocab_size, other=0.0)
        is_equal = (values == least).to(tl.int32)
        mass_before = mass_above + (num_equal + tl.cumsum(is_equal, 0) - is_equal) * least
        is_dropped = (values < least) | ((values == least) & (mass_before >= share))
        tl.store(result + start + tokens, tl.where(is_dropped, 0.0, values), tokens < vocab_size)
        num_equal += tl.sum(is_equal)
