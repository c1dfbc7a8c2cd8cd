"""The CPU's kernels: ramet's own in cpu.cpp, and torch's private entries to oneDNN."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import tempfile
from ctypes import c_float, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

SOURCE = Path(__file__).with_name("cpu.cpp")
FLAGS = ("-O3", "-march=native", "-std=c++17", "-ffp-contract=fast", "-fPIC")
THIN_ROWS = 256
"""The most rows for which `thin_product` is faster than a BLAS."""
THIN_OUTPUTS = 6
"""The fewest outputs that it takes."""


def compiler() -> str | None:
    """The C++ compiler, found as `torch.compile` finds it."""
    return shutil.which(os.environ.get("CXX", "g++"))


def features() -> dict[str, Any]:
    """The processor's instruction sets, by name."""
    return dict(getattr(torch.cpu, "get_capabilities", dict)())


def has_bfloat16() -> bool:
    return any(features().get(name) for name in ("avx512_bf16", "amx_bf16"))


def has_onednn() -> bool:
    onednn: Any = torch.backends.mkldnn
    return bool(onednn.is_available())


def has_thin_product(dtype: torch.dtype) -> bool:
    """Where there is AMX, oneDNN's tiles are several times as fast as AVX-512 in bfloat16."""
    if dtype == torch.bfloat16:
        return bool(features().get("avx512_bf16") and not features().get("amx_bf16"))
    return dtype == torch.float32


def product(input: Tensor, weight: Tensor, bias: Tensor | None, *, onednn: bool) -> Tensor:
    """`input @ weight.T + bias`, for matrices. With oneDNN it has no gradient."""
    if not onednn:
        return functional.linear(input, weight, bias)
    result: Tensor = torch.ops.ramet.onednn_product.default(input, weight, bias)
    return result


def _onednn_product(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(input, weight, bias, "none", [], "")
    return result


def _empty_product(input: Tensor, weight: Tensor, *_: object) -> Tensor:
    return input.new_empty(input.shape[0], weight.shape[0])


# An operation of our own, because torch's compiler takes oneDNN's only with constant weights.
torch.library.define("ramet::onednn_product", "(Tensor input, Tensor weight, Tensor? bias) -> Tensor")
torch.library.impl("ramet::onednn_product", "default", _onednn_product)
torch.library.register_fake("ramet::onednn_product", _empty_product)


def pack(weight: Tensor) -> Tensor | None:
    """A copy in oneDNN's layout for thin products, if this processor has one for its type."""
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


@cache
def _library() -> tuple[ctypes.CDLL, Any]:
    """cpu.cpp, compiled once for each compiler and processor, and torch's parallel loop."""
    command = [compiler() or "g++", *FLAGS]
    macros = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
    key = hashlib.sha256(SOURCE.read_bytes() + repr(FLAGS).encode() + macros).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ramet")
    path = folder / f"cpu-{key[:16]}.so"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = Path(scratch, path.name)
            _run([*command, "-shared", str(SOURCE), "-o", str(built)])
            built.replace(path)
    return ctypes.CDLL(str(path)), ctypes.CDLL(torch._C.__file__).torch_parallel_for


def _run(command: list[str]) -> bytes:
    done = subprocess.run(command, capture_output=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr.decode(errors='replace')}")
    return done.stdout


def _thin_product(input: Tensor, weight: Tensor, onednn: bool) -> Tensor:
    rows, (outputs, inputs) = len(input), weight.shape
    whole_entries = inputs * weight.itemsize % 4 == 0 and weight.is_contiguous()
    if rows > THIN_ROWS or outputs < THIN_OUTPUTS or not whole_entries:
        return product(input, weight, None, onednn=onednn)
    if input.dtype != weight.dtype or input.shape[1] != inputs:
        raise ValueError("a thin product takes matrices of one type and width")
    library, parallel_for = _library()
    input, result = input.contiguous(), input.new_empty(rows, outputs)
    pointers = (c_void_p(x.data_ptr()) for x in (input, weight, result))
    kernel = getattr(library, f"thin_product_{str(input.dtype).removeprefix('torch.')}")
    kernel(parallel_for, *pointers, *map(c_int64, (rows, inputs, outputs)))
    return result


torch.library.define("ramet::thin_product", "(Tensor input, Tensor weight, bool onednn) -> Tensor")
torch.library.impl("ramet::thin_product", "cpu", _thin_product)
torch.library.register_fake("ramet::thin_product", _empty_product)


def thin_product(input: Tensor, weight: Tensor, onednn: bool) -> Tensor:
    """`input @ weight.T` for matrices, without a gradient. Many rows go to `product`."""
    result: Tensor = torch.ops.ramet.thin_product.default(input, weight, onednn)
    return result


class _Attention(ctypes.Structure):
    """The `Attention` of cpu.cpp."""

    _fields_ = (("pointers", c_void_p * 9), ("sizes", c_int64 * 8), ("factors", c_float * 2))


def paged_attention(
    query: Tensor,
    cache: Tensor,
    tables: list[Tensor],
    sinks: Tensor | None,
    scale: float,
    window: int,
    softcap: float,
) -> Tensor:
    """See `paged.paged_attention`. The cache is fp32 or bfloat16, and its size a multiple of 8."""
    library, parallel_for = _library()
    wide = query.float().contiguous()
    result = torch.zeros_like(wide)
    sinks = None if sinks is None else sinks.float().contiguous()
    rows, heads, size = query.shape
    widths = tables[0].shape[1], tables[3].shape[1]
    arguments = _Attention(
        tuple(None if x is None else x.data_ptr() for x in (wide, cache, *tables, sinks, result)),
        (rows, heads, cache.shape[2], size, *widths, window, cache.dtype == torch.bfloat16),
        (scale, softcap),
    )
    library.paged_attention(parallel_for, ctypes.byref(arguments))
    return result.to(query.dtype)
