"""What a CPU can do, and torch's private entries to oneDNN."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ramet.kernels.compiled import custom_op, fixed_sizes

# oneDNN and torch each keep the plans of 1,024 shapes, and nearly every pack has new ones.
for _name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_name, "256")


def features() -> dict[str, Any]:
    """The processor's instruction sets, by name."""
    return dict(getattr(torch.cpu, "get_capabilities", dict)())


def has_bfloat16() -> bool:
    return any(features().get(name) for name in ("avx512_bf16", "amx_bf16"))


def has_compiler() -> bool:
    """Whether there is the C++ compiler that `torch.compile` needs on a CPU."""
    return shutil.which(os.environ.get("CXX", "g++")) is not None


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


@contextmanager
def fastest_fp32() -> Iterator[None]:
    """Sends torch's own fp32 matmuls, batched ones too, to oneDNN where that is twice as fast.

    Torch does that if it may round their inputs to bfloat16. oneDNN rounds only with AMX, so
    `onednn_keeps_fp32` sees to it that nothing is.
    """
    with _allowing_bfloat16() if onednn_keeps_fp32() else nullcontext():
        yield


@contextmanager
def _allowing_bfloat16() -> Iterator[None]:
    settings: Any = torch.backends.mkldnn
    before, settings.matmul.fp32_precision = settings.matmul.fp32_precision, "bf16"
    try:
        yield
    finally:
        settings.matmul.fp32_precision = before


@cache
def onednn_keeps_fp32() -> bool:
    if features().get("amx_bf16") or not onednn_is_faster(torch.float32, thin=False):
        return False
    values = torch.linspace(1, 2, 2**16, dtype=torch.float32, device="cpu").view(256, 256)
    with _allowing_bfloat16(), torch.autocast("cpu", enabled=False):
        return torch.equal(values @ torch.eye(256, out=torch.empty_like(values)), values)


def matmul(input: Tensor, weight: Tensor, bias: Tensor | None, *, onednn: bool) -> Tensor:
    """`input @ weight.T + bias`, for matrices. With oneDNN it has no gradient."""
    return onednn_matmul(input, weight, bias) if onednn else functional.linear(input, weight, bias)


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, where `total` may have a wider type."""
    if total.dtype != left.dtype:
        total += left @ right
        return
    with fastest_fp32():
        total.addmm_(left, right)


def _empty_matmul(input: Tensor, weight: Tensor, *_: object) -> Tensor:
    return input.new_empty(input.shape[0], weight.shape[0])


@custom_op(_empty_matmul)  # Torch's compiler takes oneDNN's operation only with constant weights.
def onednn_matmul(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not weight.is_mkldnn and not input.is_contiguous():  # That operation would first copy it.
        with fastest_fp32():
            return functional.linear(input, weight, bias)
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(input, weight, bias, "none", [], "")
    return result


def pack(weight: Tensor) -> Tensor | None:
    """A copy in oneDNN's layout for thin matmuls, if this processor has one for its type."""
    bfloat16 = weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if weight.dtype != torch.float32 and not bfloat16:
        return None
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 32)
    return fixed_sizes(packed)
