"""Attention of one new token a row over a paged cache: the operation, and its form in torch.

A row's keys are in two parts: its prompt's, and its own. The rows that share a prompt are
neighbours, and attend to it together, so its keys are read once for all of them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ramet.kernels import cpp
from ramet.kernels.attention import Layer, additive_mask, attention_part

BLOCK_SIZE = 16
"""Tokens in a block of the cache. paged_attention.cpp has the same number."""


class BlockTables(NamedTuple):
    """Where each row's keys are. All are contiguous and int32."""

    prompt_blocks: Tensor
    """[rows, blocks]. Only those of a span's first row are read."""
    prompt_lengths: Tensor
    spans: Tensor
    """In the first of some rows with the same prompt, how many they are. In the others, 0."""
    own_blocks: Tensor
    """[rows, blocks]."""
    own_lengths: Tensor
    """With the new token, whose key is in the cache already."""


def new_cache(
    blocks: int, heads: int, size: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """One layer's cache: [blocks, keys or values, heads, tokens, size].

    A slot is not read before it is written, except in block 0, which stands for no block.
    """
    cache = torch.empty(blocks, 2, heads, BLOCK_SIZE, size, dtype=dtype, device=device)
    cache[0] = 0
    return cache


def store(cache: Tensor, slots: Tensor, key: Tensor, value: Tensor) -> None:
    """Writes keys and values, [tokens, heads, size]. A slot is `block * BLOCK_SIZE + offset`."""
    cache[slots // BLOCK_SIZE, :, :, slots % BLOCK_SIZE] = torch.stack([key, value], 1)


def paged_attention(
    layer: Layer, query: Tensor, cache: Tensor, tables: BlockTables, kernel: str
) -> Tensor:
    """The query and the result are [rows, heads, size]. `kernel` is torch, cpp or triton."""
    window, softcap = layer.window or 0, layer.softcap or 0.0
    result: Tensor = torch.ops.ramet.paged_attention.default(
        query, cache, list(tables), layer.sinks, layer.scale, window, softcap, kernel
    )
    return result


def _paged_attention(
    query: Tensor,
    cache: Tensor,
    tables: list[Tensor],
    sinks: Tensor | None,
    scale: float,
    window: int,
    softcap: float,
    kernel: str,
) -> Tensor:
    if kernel == "cpp":
        return cpp.paged_attention(query, cache, tables, sinks, scale, window, softcap)
    layer = Layer(scale, window or None, softcap or None, sinks)
    if kernel == "triton":
        from ramet.kernels import paged_triton

        return paged_triton.paged_attention(layer, query, cache, BlockTables(*tables))
    return _reference(layer, query, cache, BlockTables(*tables))


torch.library.define(
    "ramet::paged_attention",
    "(Tensor query, Tensor cache, Tensor[] tables, Tensor? sinks, float scale, int window, "
    "float softcap, str kernel) -> Tensor",
)
torch.library.impl("ramet::paged_attention", "default", _paged_attention)
torch.library.register_fake(
    "ramet::paged_attention", lambda query, *_: query.new_empty(query.shape)
)


def _reference(layer: Layer, query: Tensor, cache: Tensor, tables: BlockTables) -> Tensor:
    """Gathers the keys of each part. It reads the lengths on the host, so no graph can hold it."""
    rows = torch.arange(len(query), device=query.device)
    positions = tables.prompt_lengths + tables.own_lengths - 1
    [leaders] = tables.spans.nonzero(as_tuple=True)
    width = int(tables.spans.max())
    members = (leaders[:, None] + rows[:width]).clamp(max=len(rows) - 1)
    shared, shared_weight = _part(
        layer,
        query[members],
        positions[members],
        cache,
        tables.prompt_blocks[leaders],
        tables.prompt_lengths[leaders],
    )
    span = (tables.spans > 0).cumsum(0) - 1
    seat = rows - leaders[span]
    shared, shared_weight = shared[span, seat], shared_weight[span, seat]
    lengths = tables.own_lengths
    own, own_weight = _part(
        layer, query[:, None], lengths[:, None] - 1, cache, tables.own_blocks, lengths
    )
    own, own_weight = own[:, 0], own_weight[:, 0]
    result = shared.float().lerp(own.float(), (own_weight - shared_weight).sigmoid()[..., None])
    if layer.sinks is not None:
        result *= (torch.logaddexp(shared_weight, own_weight) - layer.sinks).sigmoid()[..., None]
    return result.to(query.dtype).contiguous()


def _part(
    layer: Layer, query: Tensor, positions: Tensor, cache: Tensor, blocks: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """For queries [sets, seats, heads, size] at positions [sets, seats] from their keys' start."""
    heads, size = cache.shape[2], cache.shape[4]
    tokens = torch.arange(max(1, int(lengths.max())), device=query.device)
    written = tokens < lengths[:, None]
    planes = torch.arange(2 * heads, device=query.device)[:, None] * BLOCK_SIZE
    starts = blocks[:, tokens // BLOCK_SIZE].long() * (2 * heads * BLOCK_SIZE)
    places = ((starts + tokens % BLOCK_SIZE) * written)[:, None] + planes
    gathered = cache.view(-1, size).index_select(0, places.flatten())
    key, value = gathered.view(len(blocks), 2, heads, -1, size).unbind(1)
    distance = positions[..., None] - tokens
    mask = additive_mask(
        written[:, None].expand_as(distance), distance, layer.window, torch.float32
    )
    # A window can hide a whole prompt, whose part must then weigh 0 and not be NaN.
    mask = mask.clamp(min=-1e30)[:, None]
    result, weight = attention_part(layer, query.transpose(1, 2), key, value, mask)
    return result.transpose(1, 2), weight.transpose(1, 2)
