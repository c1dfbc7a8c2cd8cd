"""Attention of one new token a row over a paged cache: the operation, and its form in torch.

A row is one sequence of a decode step. Its keys are in two parts: its prompt's, and those of the
suffix that follows. The rows that share a prompt are neighbours, and attend to it together, so its
keys are read once for all of them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ramet.kernels import cpp
from ramet.kernels.attention import Layer, additive_mask, attention_with_logsumexp
from ramet.kernels.compiled import custom_op

BLOCK_SIZE = 16
"""Tokens in a block of the cache. paged_attention.cpp has the same number."""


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
    return cache


def store(cache: Tensor, slots: Tensor, key: Tensor, value: Tensor) -> None:
    """Writes [tokens, heads, head_dim] of each. A slot is `block * BLOCK_SIZE + offset`."""
    cache[slots // BLOCK_SIZE, :, :, slots % BLOCK_SIZE] = torch.stack([key, value], 1)


def paged_attention(
    layer: Layer, query: Tensor, cache: Tensor, tables: BlockTables, kernel: str
) -> Tensor:
    """The query and the result are [rows, heads, head_dim]. `kernel` is torch, cpp or triton."""
    settings = layer.scale, layer.window, layer.softcap, layer.sinks
    return _paged_attention(query, cache, list(tables), *settings, kernel)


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
    if kernel == "cpp":
        return cpp.paged_attention(query, cache, tables, sinks, scale, window or 0, softcap or 0.0)
    layer = Layer(scale, window or None, softcap or None, sinks)
    if kernel == "triton":
        from ramet.kernels import paged_triton

        return paged_triton.paged_attention(layer, query, cache, BlockTables(*tables))
    return _reference(layer, query, cache, BlockTables(*tables))


def _reference(layer: Layer, query: Tensor, cache: Tensor, tables: BlockTables) -> Tensor:
    """Gathers the keys of each part. It reads the lengths on the host, so no graph can hold it."""
    rows = torch.arange(len(query), device=query.device)
    positions = tables.prompt_lengths + tables.suffix_lengths - 1
    [leaders] = tables.num_sharing.nonzero(as_tuple=True)
    members = (leaders[:, None] + rows[: int(tables.num_sharing.max())]).clamp(max=len(rows) - 1)
    prompts = tables.prompt_blocks[leaders], tables.prompt_lengths[leaders]
    prompt, prompt_lse = _attend_to(layer, query[members], positions[members], cache, *prompts)
    group = (tables.num_sharing > 0).cumsum(0) - 1
    index_in_group = rows - leaders[group]
    prompt, prompt_lse = prompt[group, index_in_group], prompt_lse[group, index_in_group]
    blocks, lengths = tables.suffix_blocks, tables.suffix_lengths
    alone = _attend_to(layer, query[:, None], lengths[:, None] - 1, cache, blocks, lengths)
    suffix, suffix_lse = (tensor[:, 0] for tensor in alone)
    result = prompt.float().lerp(suffix.float(), (suffix_lse - prompt_lse).sigmoid()[..., None])
    if layer.sinks is not None:
        result *= (torch.logaddexp(prompt_lse, suffix_lse) - layer.sinks).sigmoid()[..., None]
    return result.to(query.dtype).contiguous()


def _attend_to(
    layer: Layer, query: Tensor, positions: Tensor, cache: Tensor, blocks: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """Attention and its logsumexp, for groups of queries that each have one table of blocks.

    Queries are [groups, queries, heads, head_dim]. Their positions count from that table's start.
    """
    num_kv_heads, head_dim = cache.shape[2], cache.shape[4]
    tokens = torch.arange(max(1, int(lengths.max())), device=query.device)
    written = tokens < lengths[:, None]
    planes = torch.arange(2 * num_kv_heads, device=query.device)[:, None] * BLOCK_SIZE
    starts = blocks[:, tokens // BLOCK_SIZE].long() * (2 * num_kv_heads * BLOCK_SIZE)
    places = ((starts + tokens % BLOCK_SIZE) * written)[:, None] + planes
    gathered = cache.view(-1, head_dim).index_select(0, places.flatten())
    key, value = gathered.view(len(blocks), 2, num_kv_heads, -1, head_dim).unbind(1)
    distance = positions[..., None] - tokens
    mask = additive_mask(
        written[:, None].expand_as(distance), distance, layer.window, torch.float32
    )
    # A window can hide a whole prompt, whose part must then weigh 0 and not be NaN.
    mask = mask.clamp(min=-1e30)[:, None]
    result, lse = attention_with_logsumexp(layer, query.transpose(1, 2), key, value, mask)
    return result.transpose(1, 2), lse.transpose(1, 2)
