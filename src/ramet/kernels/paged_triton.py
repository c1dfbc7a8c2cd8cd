"""Paged attention on a GPU. One kernel runs over the prompts, and then over the suffixes.

Each program but those of the last launch leaves a part: a softmax over some keys, unfinished. The
last takes up each query's parts. Few rows would leave most of the card idle, so their keys are
split among several programs, and the last launch then only joins the parts.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ramet.kernels.attention import Layer
from ramet.kernels.paged import BLOCK_SIZE, BlockTables

ENOUGH_PROGRAMS = 1024
"""About eight for each multiprocessor of an H100."""
MAX_SPLITS = 16


def paged_attention(layer: Layer, query: Tensor, cache: Tensor, tables: BlockTables) -> Tensor:
    """See `paged.paged_attention`. It reads no value on the host."""
    result = query.new_empty(query.shape)
    for arguments in launches(layer, query.contiguous(), cache, tables, result):
        attend[len(query), cache.shape[2], arguments["splits"]](**arguments)
    return result


def launches(
    layer: Layer, query: Tensor, cache: Tensor, tables: BlockTables, result: Tensor
) -> list[dict[str, Any]]:
    """The arguments of each launch. They depend on shapes alone, so a graph can hold them."""
    rows, heads, head_dim = query.shape
    padded_head_dim = max(16, triton.next_power_of_2(head_dim))
    # A tile of keys is at most 16 KB, so that every card since Turing has the shared memory.
    keys = max(16, min(64, 2**14 // (padded_head_dim * query.element_size())))
    splits = max(1, min(MAX_SPLITS, ENOUGH_PROGRAMS // (rows * cache.shape[2])))
    num_parts = 1 if splits == 1 else 2 * splits
    common = {
        "query": query,
        "cache": cache,
        "prompt_lengths": tables.prompt_lengths,
        "suffix_lengths": tables.suffix_lengths,
        "num_sharing": tables.num_sharing,
        "sinks": query if layer.sinks is None else layer.sinks,
        "sums": query.new_empty(rows, heads, num_parts, head_dim, dtype=torch.float32),
        "softmaxes": query.new_empty(rows, heads, num_parts, 2, dtype=torch.float32),
        "result": result,
        "num_parts": num_parts,
        "scale": layer.scale,
        "window": layer.window or 0,
        "softcap": layer.softcap or 0.0,
        "has_sinks": layer.sinks is not None,
        "num_kv_heads": cache.shape[2],
        "group": heads // cache.shape[2],
        "head_dim": head_dim,
        "padded_head_dim": padded_head_dim,
        "block_size": BLOCK_SIZE,
        "tile_keys": keys,
        "num_warps": 4,
        "num_stages": 2,
    }

    def launch(*, is_suffix: bool, finishes: bool) -> dict[str, Any]:
        blocks = tables.suffix_blocks if is_suffix else tables.prompt_blocks
        return common | {
            "blocks": blocks,
            "width": blocks.shape[1],
            "splits": 1 if finishes else splits,
            "is_suffix": is_suffix,
            "finishes": finishes,
            "tile_queries": 16 if is_suffix else keys,
        }

    prompts, last = launch(is_suffix=False, finishes=False), launch(is_suffix=True, finishes=True)
    if splits == 1:
        return [prompts, last]
    return [prompts, launch(is_suffix=True, finishes=False), last]


@triton.jit(do_not_specialize=["width", "splits", "num_parts"])  # type: ignore[untyped-decorator]
def attend(
    query: tl.tensor,
    cache: tl.tensor,
    blocks: tl.tensor,
    prompt_lengths: tl.tensor,
    suffix_lengths: tl.tensor,
    num_sharing: tl.tensor,
    sinks: tl.tensor,
    sums: tl.tensor,
    softmaxes: tl.tensor,
    result: tl.tensor,
    width: tl.tensor,
    splits: tl.tensor,
    num_parts: tl.tensor,
    scale: tl.constexpr,
    window: tl.constexpr,
    softcap: tl.constexpr,
    has_sinks: tl.constexpr,
    is_suffix: tl.constexpr,
    finishes: tl.constexpr,
    num_kv_heads: tl.constexpr,
    group: tl.constexpr,
    head_dim: tl.constexpr,
    padded_head_dim: tl.constexpr,
    block_size: tl.constexpr,
    tile_queries: tl.constexpr,
    tile_keys: tl.constexpr,
) -> None:
    """One program serves one KV head, for a split of a row's suffix or of a shared prompt."""
    row, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if is_suffix:
        start, length, count = tl.load(prompt_lengths + row), tl.load(suffix_lengths + row), group
    else:
        start, length, count = 0, tl.load(prompt_lengths + row), tl.load(num_sharing + row) * group
    columns = tl.arange(0, padded_head_dim)
    in_head = columns[None, :] < head_dim

    for first_query in range(0, count, tile_queries):
        members = first_query + tl.arange(0, tile_queries)
        live = members < count
        rows, heads = row + members // group, head * group + members % group
        queries = rows * (num_kv_heads * group) + heads
        places, filled = queries[:, None] * head_dim + columns[None, :], live[:, None] & in_head
        q = tl.load(query + places, mask=filled, other=0.0)
        highest = tl.full([tile_queries], -1e30, tl.float32)
        total = tl.zeros([tile_queries], tl.float32)
        weighted = tl.zeros([tile_queries, padded_head_dim], tl.float32)
        first_key = 0
        if window:
            read = tl.load(prompt_lengths + rows, mask=live, other=0)
            read += tl.load(suffix_lengths + rows, mask=live, other=0)
            visible_from = read - window - start
            first_key = tl.maximum(tl.min(tl.where(live, visible_from, length)), 0)
        span = tl.cdiv(tl.maximum(length - first_key, 0), splits * tile_keys) * tile_keys
        first_key += split * span
        end = tl.minimum(first_key + span, length)

        if finishes:
            end = tl.where(num_parts == 1, end, 0)  # Else the suffix is among the parts.
            for part in range(num_parts):
                parts = queries * num_parts + part
                its_highest = tl.load(softmaxes + 2 * parts, mask=live, other=0.0)
                its_total = tl.load(softmaxes + 2 * parts + 1, mask=live, other=1.0)
                its_sums = sums + parts[:, None] * head_dim + columns[None, :]
                raised = tl.maximum(highest, its_highest)
                kept, added = tl.exp(highest - raised), tl.exp(its_highest - raised)
                total = total * kept + its_total * added
                weighted *= kept[:, None]
                weighted += tl.load(its_sums, mask=filled, other=0.0) * added[:, None]
                highest = raised

        for at in range(first_key, end, tile_keys):
            tokens = at + tl.arange(0, tile_keys)
            written = tokens < length
            block = tl.load(blocks + row * width + tokens // block_size, mask=written, other=0)
            plane = block.to(tl.int64) * 2 * num_kv_heads + head
            slots = plane * block_size + tokens % block_size
            keys = cache + slots[:, None] * head_dim + columns[None, :]
            held = written[:, None] & in_head
            k = tl.load(keys, mask=held, other=0.0)
            v = tl.load(keys + num_kv_heads * block_size * head_dim, mask=held, other=0.0)
            k, v = k.to(q.dtype), v.to(q.dtype)  # The cache may be in fp8.
            # "ieee" concerns only fp32, which would else be rounded to tf32.
            logits = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
            if softcap > 0:
                logits = softcap * (2 * tl.sigmoid(2 * logits / softcap) - 1)  # tanh
            logits = tl.where(written[None, :], logits, float("-inf"))
            if window:
                logits = tl.where(tokens[None, :] >= visible_from[:, None], logits, float("-inf"))
            raised = tl.maximum(highest, tl.max(logits, 1))
            kept, weights = tl.exp(highest - raised), tl.exp(logits - raised[:, None])
            total = total * kept + tl.sum(weights, 1)
            weighted = weighted * kept[:, None]
            weighted += tl.dot(weights.to(v.dtype), v, input_precision="ieee")
            highest = raised

        if finishes:
            if has_sinks:
                sink = tl.load(sinks + heads, mask=live, other=0.0).to(tl.float32)
                total += tl.exp(sink - highest)
            tl.store(result + places, weighted / total[:, None], mask=filled)
        else:
            parts = queries * num_parts + split
            if is_suffix:
                parts += splits
            tl.store(softmaxes + 2 * parts, highest, mask=live)
            tl.store(softmaxes + 2 * parts + 1, total, mask=live)
            tl.store(sums + parts[:, None] * head_dim + columns[None, :], weighted, mask=filled)
