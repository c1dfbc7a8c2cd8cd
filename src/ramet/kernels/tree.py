"""Attention within a prefix tree, in batched matmuls that every device has.

Scores exist for one batch of tiles at a time, and the backward pass makes them again.
"""

from typing import Any

import torch
from torch import Tensor

from ramet.kernels import cpu
from ramet.kernels.attention import attention_logits, attention_weights
from ramet.kernels.tiles import TileBatch, plan_tiles


@torch.library.custom_op("ramet::tree_attention", mutates_args=())
def tree_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    layout: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    """Query, key, value and the result are [tokens, heads, head_dim].

    `layout` is [2 or 3, tokens], in int32 on the CPU: the positions, the ends and any reaches.
    """
    plan, results = plan_tiles(layout, window, key), []
    query, value, scaled_key = query.contiguous(), value.contiguous(), _scaled(key, scale)
    with cpu.fastest_fp32():
        for batch in plan.batches:
            queries = _gather(query, batch.query_lines)
            logits = attention_logits(queries, _gather(scaled_key, batch.key_lines), softcap)
            weights = _masked_weights(logits, batch, sinks).to(value.dtype)
            results.append(weights @ _gather(value, batch.key_lines))
    return plan.by_query(results, query)


@torch.library.custom_op("ramet::tree_attention_backward", mutates_args=())
def _backward(
    d_result: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    layout: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of a softmax's logits sum to 0, which gives that of the sink."""
    plan, d_queries, d_keys, d_values = plan_tiles(layout, window, key), [], [], []
    d_result, query, key, value = (x.contiguous() for x in (d_result, query, key, value))
    scaled_key = _scaled(key, scale)
    d_sinks = scaled_key.new_zeros(query.shape[1])
    with cpu.fastest_fp32():
        for batch in plan.batches:
            queries = _gather(query, batch.query_lines)
            d_rows = _gather(d_result, batch.query_lines)
            d_rows.view(*batch.query_lines.shape, -1).mul_(batch.is_query)
            logits = attention_logits(queries, _gather(scaled_key, batch.key_lines), softcap)
            slopes = None if softcap is None else 1 - (logits / softcap).square()
            weights = _masked_weights(logits, batch, sinks).to(value.dtype)
            d_weights = d_rows @ _gather(value, batch.key_lines).mT
            d_logits = torch._softmax_backward_data(d_weights, weights, -1, value.dtype)
            if sinks is not None:
                d_sinks -= _by_head(d_logits, batch).float().sum((0, 2, 4)).flatten()
            if slopes is not None:
                d_logits *= slopes
            d_queries.append(d_logits @ _gather(key, batch.key_lines))
            d_keys.append(d_logits.mT @ queries)
            d_values.append(weights.mT @ d_rows)
    d_query, d_key = plan.by_query(d_queries, query), plan.by_key(d_keys, key)
    return d_query.mul_(scale), d_key.mul_(scale), plan.by_key(d_values, value), d_sinks


def _scaled(key: Tensor, scale: float) -> Tensor:
    return key.contiguous().float() * scale


def _gather(states: Tensor, lines: Tensor) -> Tensor:
    """From [tokens, heads, head_dim] to [tiles, KV heads, rows, head_dim]."""
    gathered = states.view(len(states) * lines.shape[1], -1).index_select(0, lines.flatten())
    return gathered.view(*lines.shape[:2], -1, states.shape[2])


def _by_head(scores: Tensor, batch: TileBatch) -> Tensor:
    """A view, as [tiles, KV heads, queries, heads for each KV head, keys]."""
    return scores.view(*batch.query_lines.shape, -1, scores.shape[-1])


def _masked_weights(logits: Tensor, batch: TileBatch, sinks: Tensor | None) -> Tensor:
    by_head = _by_head(logits, batch)
    by_head[..., -batch.mask.shape[-1] :].add_(batch.mask)
    sinks = None if sinks is None else sinks.view(by_head.shape[1], 1, -1)
    return attention_weights(by_head, sinks).view(logits.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.settings = inputs[5:]


def _gradients(ctx: Any, d_result: Tensor) -> tuple[Tensor | None, ...]:
    query, key, value, sinks, layout = ctx.saved_tensors
    *gradients, d_sinks = _backward(d_result, query, key, value, sinks, layout, *ctx.settings)
    return *gradients, None if sinks is None else d_sinks, *[None] * 4


@_backward.register_fake
def _empty_gradients(_: Tensor, query: Tensor, key: Tensor, *__: Any) -> Any:
    d_sinks = query.new_empty(query.shape[1], dtype=torch.float32)
    return *(states.new_empty(states.shape) for states in (query, key, key)), d_sinks


tree_attention.register_fake(lambda query, *_: query.new_empty(query.shape))
tree_attention.register_autograd(_gradients, setup_context=_save)
