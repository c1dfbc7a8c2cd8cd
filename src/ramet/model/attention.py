"""The one hook into transformers: attention is handed to a layout that comes with the call.

The model sees one flat row of tokens with explicit positions. Which token may attend to which is
known only to the layout, so causality, sliding windows, soft-capping and sinks are applied here.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

IMPLEMENTATION = "ramet"


@dataclass(frozen=True, slots=True)
class Layer:
    """How one layer attends."""

    index: int
    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None


class Layout(Protocol):
    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each, and the result, is [tokens, heads, size]. Key and value may have fewer heads."""
        ...


def additive_mask(
    allowed: Tensor, distance: Tensor, window: int | None, dtype: torch.dtype
) -> Tensor:
    """0 where a key is allowed and fewer than `window` positions behind its query, else -inf."""
    if window is not None:
        allowed = allowed & (distance < window)
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, -torch.inf)


def _logits(layer: Layer, scores: Tensor, mask: Tensor) -> Tensor:
    logits = scores.float() * layer.scale
    if layer.softcap is not None:
        logits = torch.tanh(logits / layer.softcap) * layer.softcap
    return logits + mask


def attention_part(
    layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor]:
    """Attention over some of the keys, and the logsumexp by which it is weighed against the rest.

    Each is [batch, heads, tokens, size], and the logsumexp has no size. Sinks are left out.
    """
    if query.is_cpu and layer.softcap is None:
        fused: Any = torch._scaled_dot_product_flash_attention_for_cpu
        both: tuple[Tensor, Tensor] = fused(query, key, value, attn_mask=mask, scale=layer.scale)
        return both
    # The query heads that share a key head become that head's queries, so no key is repeated.
    scores = query.reshape(*key.shape[:2], -1, query.shape[3]) @ key.mT
    logits = _logits(layer, scores.view(*query.shape[:3], -1), mask)
    result = logits.softmax(-1).to(value.dtype).view(scores.shape) @ value
    return result.view(*query.shape[:3], -1), logits.logsumexp(-1)


def attention_weights(layer: Layer, scores: Tensor, mask: Tensor) -> Tensor:
    """softmax(softcap(scale * scores) + mask) over scores of shape [batch, heads, queries, keys].

    A sink is one more logit for each head, which takes its share of the softmax and has no value.
    """
    logits = _logits(layer, scores, mask)
    if layer.sinks is None:
        return logits.softmax(-1).to(scores.dtype)
    sinks = layer.sinks.float().view(1, -1, 1, 1).expand(*logits.shape[:-1], 1)
    return torch.cat([logits, sinks], -1).softmax(-1)[..., :-1].to(scores.dtype)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    ramet_layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        raise NotImplementedError("the model makes an attention mask of its own")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    layer = Layer(getattr(module, "layer_idx"), scale, sliding_window, softcap, s_aux)  # noqa: B009
    # Under autocast the rotary embedding leaves queries and keys in fp32, and values not.
    query, key, value = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
    return ramet_layout.attend(layer, query, key, value).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _attend)
