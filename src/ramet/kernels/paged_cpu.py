"""Paged attention on a CPU, as two of torch's sparse products. Both read the cache where it is.

Seen as a matrix, the cache has a line for each key and each value of each head. A query's scores
are its products with some of those lines, and its result is a weighted sum of others.
"""

import warnings
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ramet.kernels.attention import Layer, attention_weights, soft_cap
from ramet.kernels.paged import BlockTables, visible_slots

CHUNK = 16
"""A query's keys are padded to a multiple of this, since whole chunks are quick to move."""


class Plan(NamedTuple):
    """What the layers of one shape share in a step. A query is one head of one row."""

    keys: Tensor
    """A sparse [queries, lines of the cache]: 0 at each query's keys, and -inf at its padding."""
    value_lines: Tensor
    places: Tensor
    """Where each chunk is, once all queries have as many chunks as the longest."""
    sources: Tensor
    """For each of those places its chunk, or else the last chunk, which is all padding."""


def paged_attention(layer: Layer, query: Tensor, cache: Tensor, tables: BlockTables) -> Tensor:
    """See `paged.paged_attention`. The query and the cache are in fp32."""
    num_rows, num_heads, head_dim = query.shape
    contents = tuple((table.numpy().tobytes(), table.shape) for table in tables)
    plan = _plan(contents, num_heads, cache.shape, layer.window)
    queries, lines = query.reshape(-1, head_dim), cache.view(-1, head_dim)
    logits = torch.sparse.sampled_addmm(plan.keys, queries, lines.T, alpha=layer.scale).values()
    if layer.softcap is not None:
        logits = soft_cap(logits, layer.softcap) + plan.keys.values()
    padded = logits.view(-1, CHUNK).index_select(0, plan.sources)
    weights = attention_weights(padded.view(num_rows, num_heads, -1), layer.sinks)
    weights = weights.view(-1, CHUNK).index_select(0, plan.places).view(-1)
    starts = plan.keys.crow_indices()[:-1]
    result = functional.embedding_bag(
        plan.value_lines, lines, starts, mode="sum", per_sample_weights=weights
    )
    return result.view(query.shape)


@lru_cache(maxsize=2)
def _plan(
    contents: tuple[tuple[bytes, torch.Size], ...],
    num_heads: int,
    cache_shape: torch.Size,
    window: int | None,
) -> Plan:
    arrays = (np.frombuffer(data, np.int32).reshape(shape) for data, shape in contents)
    tables = BlockTables(*map(torch.tensor, arrays))
    num_blocks, _, num_kv_heads, block_size, _ = cache_shape
    slots, seen = (x.numpy() for x in visible_slots(tables, window))
    padding = (0, 0), (0, -seen.shape[1] % CHUNK + CHUNK)
    slots, seen = np.pad(slots, padding), np.pad(seen, padding)
    head_lines = num_kv_heads * block_size
    first_lines = (slots // block_size * 2 * head_lines + slots % block_size).astype(np.int32)
    kv_heads = np.arange(num_heads, dtype=np.int32) // (num_heads // num_kv_heads)
    used = np.repeat(seen[:, None, ::CHUNK], num_heads, 1)
    used[-1, -1, -1] = True
    places = np.flatnonzero(used)
    sources = np.where(used.ravel(), used.cumsum(), len(places)) - 1
    rows, heads, chunks = np.unravel_index(places, used.shape)
    row_chunks = rows * used.shape[2] + chunks
    key_lines = first_lines.reshape(-1, CHUNK).take(row_chunks, 0)
    key_lines += kv_heads[heads, None] * block_size
    mask = np.where(seen, 0, -np.inf).astype(np.float32).reshape(-1, CHUNK).take(row_chunks, 0)
    starts = np.append(0, used.sum(2).cumsum() * CHUNK).astype(np.int32)
    with warnings.catch_warnings(action="ignore"):  # Torch calls its sparse tensors a beta.
        keys = torch.sparse_csr_tensor(
            torch.from_numpy(starts),
            torch.from_numpy(key_lines.ravel()),
            torch.from_numpy(mask.ravel()),
            size=(len(starts) - 1, num_blocks * 2 * head_lines),
            check_invariants=False,
        )
    value_lines = keys.col_indices() + head_lines
    return Plan(keys, value_lines, torch.from_numpy(places), torch.from_numpy(sources))
