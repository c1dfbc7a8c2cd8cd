"""Attention of one new token a row over a paged cache: the operation, and its form in torch.

A row is one sequence of a decode step. Its keys are in two parts: its prompt's, and those of the
suffix that follows. The rows that share a prompt are neighbours, and attend to it together, so its
keys are read once for all of them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ramet.kernels.attention import Layer, attention_logits, attention_weights
from ramet.kernels.compiled import custom_op, fixed_sizes

BLOCK_SIZE = 16
"""Tokens in a block of the cache."""
FP8 = torch.float8_e4m3fn
"""The type of a cache in 8 bits. Keys and values are not scaled, as by default in vLLM."""


class BlockTables(NamedTuple):
    """Where each row's keys are. All are contiguous and int32."""

    prompt_blocks: Tensor
    """[rows, blocks]. They are read only where `num_sharing` is above 0."""
    prompt_lengths: Tensor
    num_sharing: Tensor
    """How many rows, from this one on, read its prompt together. It is 0 for all but the first."""
    suffix_blocks: Tensor
    """[rows, blocks]."""
    suffix_lengths: Tensor
    """The suffix includes the new token, whose key is in the cache already."""


def new_cache(
    num_blocks: int, num_kv_heads: int, head_dim: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """One layer's cache: [blocks, keys or values, heads, tokens, head_dim].

    A slot is not read before it is written, except in block 0, which stands for no block.
    """
    cache = torch.empty(
        num_blocks, 2, num_kv_heads, BLOCK_SIZE, head_dim, dtype=dtype, device=device
    )
    cache[0] = 0
    return fixed_sizes(cache, 1)


def store(cache: Tensor, slots: Tensor, key: Tensor, value: Tensor) -> None:
    """Writes [tokens, heads, head_dim] of each. A slot is `block * BLOCK_SIZE + offset`."""
    both = torch.stack([key, value], 1)
    if cache.dtype == FP8:  # It has no infinity, so what is too large would become NaN.
        both = both.clamp(torch.finfo(FP8).min, torch.finfo(FP8).max)
    cache[slots // BLOCK_SIZE, :, :, slots % BLOCK_SIZE] = both.to(cache.dtype)


def paged_attention(
    layer: Layer, query: Tensor, cache: Tensor, tables: BlockTables, kernel: str
) -> Tensor:
    """The query and the result are [rows, heads, head_dim]. `kernel` is torch, sparse or triton."""
    settings = layer.scale, layer.window, layer.softcap, layer.sinks
    widened = query.float() if kernel == "sparse" else query
    return _paged_attention(widened, cache, list(tables), *settings, kernel).to(query.dtype)


@custom_op(lambda query, *_: query.new_empty(query.shape))
def _paged_attention(
    query: Tensor,
    cache: Tensor,
    tables: list[Tensor],
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    kernel: str,
) -> Tensor:
    layer = Layer(scale, window or None, softcap or None, sinks)
    if kernel == "sparse":
        from ramet.kernels import paged_cpu

        return paged_cpu.paged_attention(layer, query, cache, BlockTables(*tables))
    if kernel == "triton":
        from ramet.kernels import paged_triton

        return paged_triton.paged_attention(layer, query, cache, BlockTables(*tables))
    return _reference(layer, query, cache, BlockTables(*tables))


def visible_slots(tables: BlockTables, window: int | None) -> tuple[Tensor, Tensor]:
    """[rows, width]: the slots of the keys that each row sees, then padding, and which is which.

    It reads the lengths on the host, so no graph can hold it.
    """
    rows = torch.arange(len(tables.num_sharing), device=tables.num_sharing.device)
    leaders = rows[tables.num_sharing > 0][(tables.num_sharing > 0).cumsum(0) - 1]
    blocks = torch.cat([tables.prompt_blocks[leaders], tables.suffix_blocks], 1).long()
    prompt_lengths = tables.prompt_lengths[:, None]
    lengths = prompt_lengths + tables.suffix_lengths[:, None]
    counts = lengths.clamp(max=window) if window else lengths
    positions = lengths - counts + torch.arange(int(counts.max()), device=rows.device)
    seen = positions < lengths
    suffix_start = tables.prompt_blocks.shape[1] * BLOCK_SIZE
    places = (positions + (positions >= prompt_lengths) * (suffix_start - prompt_lengths)) * seen
    slots = blocks.gather(1, places // BLOCK_SIZE) * BLOCK_SIZE + places % BLOCK_SIZE
    return slots * seen, seen


def _reference(layer: Layer, query: Tensor, cache: Tensor, tables: BlockTables) -> Tensor:
    """Gathers each row's keys."""
    slots, seen = visible_slots(tables, layer.window)
    gathered = cache[slots // BLOCK_SIZE, :, :, slots % BLOCK_SIZE].to(query.dtype)
    key, value = gathered.permute(2, 0, 3, 1, 4)
    queries = query.reshape(*key.shape[:2], -1, query.shape[2]).float() * layer.scale
    logits = attention_logits(queries, key, layer.softcap)
    sinks = None if layer.sinks is None else layer.sinks.view(key.shape[1], -1)
    weights = attention_weights(logits.masked_fill(~seen[:, None, None], -torch.inf), sinks)
    result: Tensor = weights.to(value.dtype) @ value
    return result.flatten(1, 2)
