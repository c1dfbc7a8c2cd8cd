"""Attention over keys that are at hand: under a mask, or in sequences of variable length."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ramet.kernels import cpu


@dataclass(frozen=True, slots=True)
class Layer:
    """How one layer attends."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None

    @property
    def plain(self) -> bool:
        """Whether torch's fused kernels can compute it."""
        return self.softcap is None and self.sinks is None


def additive_mask(
    allowed: Tensor, distance: Tensor, window: int | None, dtype: torch.dtype
) -> Tensor:
    """0 where a key is allowed and fewer than `window` positions behind its query, else -inf."""
    if window is not None:
        allowed = allowed & (distance < window)
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, -torch.inf)


def masked_attention(
    layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
) -> Tensor:
    """softmax(softcap(scale * query @ key.T) + mask) @ value, the reference for the other kernels.

    Each of query, key, value and the result is [batch, heads, tokens, head_dim]. A sink is one more
    logit for each head, which takes its share of the softmax and has no value.
    """
    if layer.plain:
        # Of the fused kernels that take a mask, only the CPU's also takes grouped heads.
        if not query.is_cpu:
            repeats = query.shape[1] // key.shape[1]
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        return functional.scaled_dot_product_attention(
            query, key, value, mask, scale=layer.scale, enable_gqa=query.is_cpu
        )
    logits = _logits(layer, query, key, mask)
    if layer.sinks is not None:
        sinks = layer.sinks.float().view(1, -1, 1, 1).expand(*logits.shape[:-1], 1)
        logits = torch.cat([logits, sinks], -1)
    return _grouped_matmul(logits.softmax(-1)[..., : key.shape[2]].to(value.dtype), value)


def attention_with_logsumexp(
    layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor]:
    """Attention over some of the keys, and the logsumexp by which it is weighed against the rest.

    Each is [batch, heads, tokens, head_dim], less the last for the logsumexp. Sinks are ignored.
    """
    if query.is_cpu and layer.softcap is None:
        return cpu.flash_attention(query, key, value, mask, layer.scale)
    logits = _logits(layer, query, key, mask)
    return _grouped_matmul(logits.softmax(-1).to(value.dtype), value), logits.logsumexp(-1)


def varlen_attention(
    layer: Layer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen: int,
) -> Tensor:
    """Causal attention by FlashAttention, for a plain layer in half precision on CUDA.

    Tensors are [tokens, heads, head_dim], and hold sequences one after another. `cu_seqlens` are
    their starts and then the total, in int32. A sequence's queries are those of its last keys.
    """
    # `torch.nn.attention.varlen` calls this too, but takes grouped heads only from torch 2.12.
    results = torch.ops.aten._flash_attention_forward.default(
        query.contiguous(),
        key,
        value,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen,
        max_seqlen,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=layer.scale,
        window_size_left=None if layer.window is None else layer.window - 1,
        window_size_right=None if layer.window is None else 0,
    )
    result: Tensor = results[0]
    return result


def _logits(layer: Layer, query: Tensor, key: Tensor, mask: Tensor) -> Tensor:
    """The masked scores, in fp32: Qwen's keys are too large for bfloat16's three digits."""
    with torch.autocast(query.device.type, enabled=False):
        logits = _grouped_matmul(query.float(), key.float().mT) * layer.scale
    if layer.softcap is not None:
        logits = torch.tanh(logits / layer.softcap) * layer.softcap
    return logits + mask


def _grouped_matmul(left: Tensor, right: Tensor) -> Tensor:
    """The heads of `left` that share one of `right` become its rows, so that none is repeated."""
    grouped = left.reshape(*right.shape[:2], -1, left.shape[3])
    return (grouped @ right).view(*left.shape[:3], -1)
