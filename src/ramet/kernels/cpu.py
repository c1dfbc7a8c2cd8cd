"""What a CPU can do, and torch's private entries to its fused attention and to oneDNN."""

import os
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ramet.kernels.compiled import custom_op

# oneDNN and torch each keep the plans of 1,024 shapes, and nearly every pack has new ones.
for _name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_name, "96")


def features() -> dict[str, Any]:
    """The processor's instruction sets, by name."""
    return dict(getattr(torch.cpu, "get_capabilities", dict)())


def has_bfloat16() -> bool:
    return any(features().get(name) for name in ("avx512_bf16", "amx_bf16"))


def has_onednn() -> bool:
    onednn: Any = torch.backends.mkldnn
    return bool(onednn.is_available())


def onednn_is_faster(dtype: torch.dtype, *, thin: bool) -> bool:
    """Whether oneDNN beats torch's BLAS. With `thin`, it would compute decoding's matmuls too.

    That BLAS is Intel's MKL, which on AMD is slow at thin matmuls and does not use AVX-512.
    """
    is_amd = features().get("sse4a")  # No other maker has it.
    beats_mkl = is_amd and (thin or features().get("avx512_f"))
    return has_onednn() and bool(beats_mkl or (dtype == torch.bfloat16 and has_bfloat16()))


def matmul(input: Tensor, weight: Tensor, bias: Tensor | None, *, onednn: bool) -> Tensor:
    """`input @ weight.T + bias`, for matrices. With oneDNN it has no gradient."""
    return onednn_matmul(input, weight, bias) if onednn else functional.linear(input, weight, bias)


def empty_matmul(input: Tensor, weight: Tensor, *_: object) -> Tensor:
    return input.new_empty(input.shape[0], weight.shape[0])


@custom_op(empty_matmul)  # Torch's compiler takes oneDNN's operation only with constant weights.
def onednn_matmul(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(input, weight, bias, "none", [], "")
    return result


def pack(weight: Tensor) -> Tensor | None:
    """A copy in oneDNN's layout for thin matmuls, if this processor has one for its type."""
    bfloat16 = weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if weight.dtype != torch.float32 and not bfloat16:
        return None
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 32)
    return packed


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Torch's fused attention, with the logsumexp that its public function leaves out."""
    fused: Any = torch._scaled_dot_product_flash_attention_for_cpu
    result, logsumexp = fused(query, key, value, attn_mask=mask, scale=scale)
    return result, logsumexp
