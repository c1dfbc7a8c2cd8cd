"""The formula of attention, which is the reference for every kernel, and FlashAttention's entry."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Layer:
    """How one layer attends."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    """One more logit for each head, which takes its share of the softmax and has no value."""


def attention_logits(query: Tensor, key: Tensor, softcap: float | None) -> Tensor:
    """In fp32, since Qwen's keys are too large for bfloat16. One of the two is already scaled.

    Each is [..., KV heads, rows, head_dim]. The query heads that share a KV head are all among its
    rows, so that no key is repeated.
    """
    with torch.autocast(query.device.type, enabled=False):
        return soft_cap(query.float() @ key.float().mT, softcap)


def soft_cap(logits: Tensor, softcap: float | None) -> Tensor:
    return logits if softcap is None else torch.tanh(logits / softcap) * softcap


def attention_weights(logits: Tensor, sinks: Tensor | None) -> Tensor:
    """The softmax over the last dimension. `sinks` is broadcast over the others."""
    weights = logits.softmax(-1)
    if sinks is None:
        return weights
    return weights * (logits.logsumexp(-1) - sinks).sigmoid()[..., None]


def varlen_attention(
    layer: Layer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen: int,
) -> Tensor:
    """Causal attention by FlashAttention, in half precision on CUDA. It has no soft-cap.

    Tensors are [tokens, heads, head_dim], and hold sequences one after another. `cu_seqlens` are
    their starts and then the total, in int32. A sequence's queries are those of its last keys.
    """
    apply: Any = _FlashAttention.apply
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen
    result: Tensor = apply(
        query.contiguous(), key, value, layer.sinks, *sequences, layer.scale, layer.window
    )
    return result


class _FlashAttention(torch.autograd.Function):
    """The operations behind `torch.nn.attention.varlen`, which has no sinks.

    A sink only adds to the softmax's denominator. Given the result and the logsumexp with the sink
    in them, FlashAttention's backward pass therefore gives the right gradients.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        max_seqlen: int,
        scale: float,
        window: int | None,
    ) -> Tensor:
        ctx.max_seqlen = max_seqlen
        ctx.options = {
            "scale": scale,
            "window_size_left": None if window is None else window - 1,
            "window_size_right": None if window is None else 0,
        }
        sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen, max_seqlen
        outputs: list[Tensor] = torch.ops.aten._flash_attention_forward.default(
            query, key, value, *sequences, 0.0, True, False, **ctx.options
        )
        result, logsumexp, *rng_state, _ = outputs
        if sinks is not None:  # The logsumexp is [heads, tokens].
            share = (logsumexp - sinks[:, None]).sigmoid()
            result = (result * share.T[..., None]).to(result.dtype).contiguous()
            logsumexp = torch.logaddexp(logsumexp, sinks.float()[:, None])
        ctx.save_for_backward(
            query, key, value, result, logsumexp, cu_seqlens_q, cu_seqlens_k, *rng_state, sinks
        )
        return result

    @staticmethod
    def backward(ctx: Any, d_result: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, seed, offset, sinks = ctx.saved_tensors
        lengths = ctx.max_seqlen, ctx.max_seqlen
        gradients = torch.ops.aten._flash_attention_backward.default(
            d_result.contiguous(), *inputs, *lengths, 0.0, True, seed, offset, **ctx.options
        )
        d_sinks = None
        if sinks is not None:
            result, logsumexp = inputs[3:5]
            d_scale = (d_result.float() * result).sum(-1).T
            d_sinks = -((sinks[:, None] - logsumexp).exp() * d_scale).sum(1).to(sinks.dtype)
        return *gradients, d_sinks, *[None] * 5
