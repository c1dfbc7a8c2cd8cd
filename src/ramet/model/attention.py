"""The one hook into transformers: attention is handed to a layout that comes with the call.

The model sees one flat row of tokens with explicit positions. Which token may attend to which is
known only to the layout, so causality, sliding windows, soft-capping and sinks are applied here.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

IMPLEMENTATION = "ramet"
_unsound: set[tuple[torch.device, torch.dtype]] = set()
"""Where the fused kernel has failed its check."""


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


def _scores(query: Tensor, key: Tensor) -> Tensor:
    """In fp32, as in the fused kernels. Qwen's keys are too large for bfloat16's three digits."""
    with torch.autocast(query.device.type, enabled=False):
        return query.float() @ key.float().mT


def _logits(layer: Layer, scores: Tensor, mask: Tensor) -> Tensor:
    logits = scores * layer.scale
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
    scores = _scores(query.reshape(*key.shape[:2], -1, query.shape[3]), key)
    logits = _logits(layer, scores.view(*query.shape[:3], -1), mask)
    result = logits.softmax(-1).to(value.dtype).view(scores.shape) @ value
    return result.view(*query.shape[:3], -1), logits.logsumexp(-1)


def masked_attention(
    layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
) -> Tensor:
    """Each of query, key, value and the result is [batch, heads, tokens, size]."""
    plain = layer.softcap is None and layer.sinks is None
    fused = plain and (query.device, query.dtype) not in _unsound
    return (_fused if fused else _portable)(layer, query, key, value, mask)


def check_fused_attention(device: torch.device, dtype: torch.dtype) -> bool:
    """Compares the device's fused kernel with plain arithmetic, and gives it up if they differ."""
    draw, layer = torch.Generator().manual_seed(0), Layer(0, 0.125, None, None, None)
    shapes = [(2, 4, 37, 64), (2, 2, 53, 64), (2, 2, 53, 64)]
    inputs = [torch.randn(s, generator=draw).to(device, dtype).requires_grad_() for s in shapes]
    allowed = (torch.rand(2, 1, 37, 53, generator=draw) < 0.5).to(device)
    mask = additive_mask(allowed, allowed, None, dtype)

    def results(attend: Callable[..., Tensor]) -> Tensor:
        output = attend(layer, *inputs, mask)
        gradients = torch.autograd.grad(output.square().sum(), inputs)
        return torch.cat([x.detach().float().flatten() for x in (output, *gradients)])

    wanted, tolerance = results(_portable), 1e-3 if dtype == torch.float32 else 3e-2
    with suppress(RuntimeError):
        if (results(_fused) - wanted).norm() <= tolerance * wanted.norm():
            return True
    _unsound.add((inputs[0].device, dtype))
    return False


def _fused(layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    # Of the fused kernels that take a mask, only the CPU's also takes grouped heads.
    if not query.is_cpu:
        key, value = _repeated(key, query), _repeated(value, query)
    return functional.scaled_dot_product_attention(
        query, key, value, mask, scale=layer.scale, enable_gqa=query.is_cpu
    )


def _portable(layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """softmax(softcap(scale * query @ key.T) + mask) @ value.

    A sink is one more logit for each head, which takes its share of the softmax and has no value.
    """
    logits = _logits(layer, _scores(query, _repeated(key, query)), mask)
    if layer.sinks is not None:
        sinks = layer.sinks.float().view(1, -1, 1, 1).expand(*logits.shape[:-1], 1)
        logits = torch.cat([logits, sinks], -1)
    return logits.softmax(-1)[..., : key.shape[2]].to(value.dtype) @ _repeated(value, query)


def _repeated(states: Tensor, query: Tensor) -> Tensor:
    return states.repeat_interleave(query.shape[1] // states.shape[1], 1)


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
