"""ramet's own kernels for a CPU. They are in csrc/, and are compiled when first used."""

import ctypes
import hashlib
import math
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from ctypes import c_float, c_int64, c_void_p
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ramet.kernels import cpu
from ramet.kernels.compiled import custom_op

SOURCES = Path(__file__).with_name("csrc")
FLAGS = ("-O3", "-march=native", "-std=c++17", "-ffp-contract=fast", "-fPIC")
THIN_ROWS = 256
"""The most rows for which `thin_matmul` is faster than a BLAS."""
THIN_OUTPUTS = 6
"""The fewest outputs that it takes."""


def compiler() -> str | None:
    """The C++ compiler, found as `torch.compile` finds it."""
    return shutil.which(os.environ.get("CXX", "g++"))


def has_thin_matmul(dtype: torch.dtype) -> bool:
    """Where there is AMX, oneDNN's tiles are several times as fast as AVX-512 in bfloat16."""
    if dtype == torch.bfloat16:
        return bool(cpu.features().get("avx512_bf16") and not cpu.features().get("amx_bf16"))
    return dtype == torch.float32


@cache
def _library() -> tuple[ctypes.CDLL, Any]:
    """The sources, compiled once for each compiler and processor, and torch's parallel loop."""
    command = [compiler() or "g++", *FLAGS]
    macros = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
    texts = b"".join(file.read_bytes() for file in sorted(SOURCES.iterdir()))
    key = hashlib.sha256(texts + repr(FLAGS).encode() + macros).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ramet")
    path = folder / f"cpu-{key[:16]}.so"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = Path(scratch, path.name)
            _run([*command, "-shared", *map(str, sorted(SOURCES.glob("*.cpp"))), "-o", str(built)])
            built.replace(path)
    return ctypes.CDLL(str(path)), ctypes.CDLL(torch._C.__file__).torch_parallel_for


def _run(command: list[str]) -> bytes:
    done = subprocess.run(command, capture_output=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr.decode(errors='replace')}")
    return done.stdout


@cache
def _thin_kernel(dtype: torch.dtype) -> Callable[..., None]:
    library, parallel_for = _library()
    kernel = library[f"thin_matmul_{str(dtype).removeprefix('torch.')}"]
    kernel.argtypes, kernel.restype = [c_void_p] * 4 + [c_int64] * 3, None
    return partial(kernel, parallel_for)


@custom_op(cpu.empty_matmul)
def thin_matmul(input: Tensor, weight: Tensor, onednn: bool) -> Tensor:
    """`input @ weight.T` for matrices, without a gradient. Many rows go to `cpu.matmul`."""
    rows, (outputs, inputs) = len(input), weight.shape
    whole_entries = inputs * weight.itemsize % 4 == 0 and weight.is_contiguous()
    if rows > THIN_ROWS or outputs < THIN_OUTPUTS or not whole_entries:
        return cpu.matmul(input, weight, None, onednn=onednn)
    if input.dtype != weight.dtype or input.shape[1] != inputs:
        raise ValueError("a thin matmul takes matrices of one type and width")
    input = input.contiguous()
    result = input.new_empty(rows, outputs)
    pointers = input.data_ptr(), weight.data_ptr(), result.data_ptr()
    _thin_kernel(input.dtype)(*pointers, rows, inputs, outputs)
    return result


class _Attention(ctypes.Structure):
    """The `Attention` of paged_attention.cpp."""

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
    """See `paged.paged_attention`. The cache is fp32 or bfloat16, and head_dim a multiple of 8."""
    library, parallel_for = _library()
    wide = query.float().contiguous()
    result = torch.zeros_like(wide)
    sinks = None if sinks is None else sinks.float().contiguous()
    rows, heads, head_dim = query.shape
    widths = tables[0].shape[1], tables[3].shape[1]
    arguments = _Attention(
        tuple(None if x is None else x.data_ptr() for x in (wide, cache, *tables, sinks, result)),
        (rows, heads, cache.shape[2], head_dim, *widths, window, cache.dtype == torch.bfloat16),
        (scale, softcap),
    )
    library.paged_attention(parallel_for, ctypes.byref(arguments))
    return result.to(query.dtype)


class _Tree(ctypes.Structure):
    """The `Tree` of tree_attention.cpp."""

    _fields_ = (("pointers", c_void_p * 11), ("sizes", c_int64 * 6), ("scale", c_float))


def _tree_parts(heads: int) -> int:
    """Into how many tasks a head is split, so that the threads have even shares."""
    threads = torch.get_num_threads()
    return min(threads // math.gcd(threads, heads), -(-4 * threads // heads))


def _run_tree(name: str, tensors: Sequence[Tensor], scale: float, window: int) -> None:
    library, parallel_for = _library()
    tensors = [tensor.cpu().contiguous() for tensor in tensors]
    (tokens, heads, head_dim), num_kv_heads = tensors[0].shape, tensors[1].shape[1]
    sizes = tokens, heads, num_kv_heads, head_dim, window, _tree_parts(heads)
    arguments = _Tree(tuple(tensor.data_ptr() for tensor in tensors), sizes, scale)
    getattr(library, name)(parallel_for, ctypes.byref(arguments))


@torch.library.custom_op("ramet::tree_attention", mutates_args=())
def tree_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    ends: Tensor,
    scale: float,
    window: int,
) -> tuple[Tensor, Tensor]:
    """Attention of [tokens, heads, head_dim], and its logsumexp, which has no gradient.

    Query i sees key j if `j <= i < ends[j]` and it is within the window, where 0 is no window.
    `positions` and `ends` are int32.
    """
    result, logsumexp = (query.new_empty(query.shape[:n], dtype=torch.float32) for n in (3, 2))
    inputs = query.float(), key.float(), value.float(), positions, ends
    _run_tree("tree_attention", [*inputs, result, logsumexp], scale, window)
    return result.to(query.dtype), logsumexp


@torch.library.custom_op("ramet::tree_attention_backward", mutates_args=())
def _tree_backward(
    saved: list[Tensor], d_result: Tensor, scale: float, window: int
) -> tuple[Tensor, Tensor, Tensor]:
    query, key = saved[:2]
    (tokens, heads, head_dim), num_kv_heads = query.shape, key.shape[1]
    d_query = query.new_empty(query.shape, dtype=torch.float32)
    group = heads // num_kv_heads
    by_head = d_query.new_zeros(2, _tree_parts(heads), tokens, num_kv_heads, group, head_dim)
    inputs = [x.float() if x.is_floating_point() else x for x in (*saved, d_result)]
    _run_tree("tree_attention_backward", [*inputs, d_query, *by_head], scale, window)
    d_key, d_value = (parts.sum((0, 3)).to(key.dtype) for parts in by_head)
    return d_query.to(query.dtype), d_key, d_value


def _save_tree(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.settings = inputs[5:]


def _tree_gradients(ctx: Any, d_result: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_tree_backward(list(ctx.saved_tensors), d_result, *ctx.settings), *[None] * 4


tree_attention.register_fake(
    lambda query, *_: (query.new_empty(query.shape), query.new_empty(query.shape[:2]).float())
)
tree_attention.register_autograd(_tree_gradients, setup_context=_save_tree)
_tree_backward.register_fake(lambda saved, *_: tuple(x.new_empty(x.shape) for x in saved[:3]))
