"""Which kernels a model runs on. Each is compared with plain torch, at the model's own shapes."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ramet.errors import first_line
from ramet.kernels import attention, cpp, cpu
from ramet.kernels.attention import Layer, additive_mask, plain_attention
from ramet.kernels.paged import BLOCK_SIZE, BlockTables, paged_attention

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Kernels:
    """The kernels that a model runs on. The defaults are those that every device has."""

    onednn: bool = False
    """Whether oneDNN computes a CPU's products, in place of torch's BLAS."""
    thin: bool = False
    """Whether `cpp.thin_product` computes those of decoding."""
    paged: str = "torch"
    """Attention while decoding: torch, cpp or triton."""
    packs: str = "plain"
    """Attention in a pack: plain or fused in tiles, varlen or cpp."""


@dataclass(frozen=True, slots=True)
class AttentionShape:
    """What a kernel is specialised for. A model has one for each call of attention."""

    heads: int
    key_heads: int
    size: int
    scale: float
    window: int | None
    softcap: float | None
    has_sinks: bool

    @property
    def plain(self) -> bool:
        return self.softcap is None and not self.has_sinks


def select_kernels(
    library: str, shapes: Sequence[AttentionShape], device: torch.device, dtype: torch.dtype
) -> Kernels:
    """The fastest kernels that are right. `library` is what the setting `kernels` came to."""
    distinct = list(dict.fromkeys(shapes))
    plain = [shape for shape in distinct if shape.plain]
    cuda, own = device.type == "cuda", device.type == "cpu" and library == "cpp"

    def passes(name: str, compare: Callable[..., None], among: Sequence[object]) -> bool:
        try:
            with torch.enable_grad():
                for shape in among:
                    compare(shape, device, dtype)
        except Exception as error:  # A compiler, a driver or a library can fail in any way.
            log.warning(
                "%s cannot be used here (%s). Falling back to a slower kernel.",
                name,
                first_line(error),
            )
            return False
        return True

    onednn = device.type == "cpu" and (library == "onednn" or (own and _onednn_is_faster(dtype)))
    kernels = Kernels(onednn)
    if own and cpp.has_thin_product(dtype) and passes("The C++ product", _compare_thin, [None]):
        kernels = replace(kernels, thin=True)
    if cuda or (own and dtype != torch.float16 and all(shape.size % 8 == 0 for shape in distinct)):
        kernel, name = ("triton", "Triton attention") if cuda else ("cpp", "C++ attention")
        if passes(name, partial(_compare_paged, kernel), distinct):
            kernels = replace(kernels, paged=kernel)
    flash = cuda and dtype != torch.float32 and torch.cuda.get_device_capability(device)[0] >= 8
    if flash and plain == distinct and passes("FlashAttention", _compare_varlen, distinct):
        return replace(kernels, packs="varlen")
    if own and plain == distinct and passes("C++ attention in packs", _compare_tree, distinct):
        return replace(kernels, packs="cpp")
    if passes("Torch's fused attention", _compare_fused, plain):
        return replace(kernels, packs="fused")
    return kernels


def _onednn_is_faster(dtype: torch.dtype) -> bool:
    """SSE4a is AMD's alone, and torch's BLAS, Intel's MKL, does not use AMD's AVX-512."""
    features = cpu.features()
    if dtype == torch.bfloat16:
        return cpu.has_onednn() and cpu.has_bfloat16()
    return cpu.has_onednn() and bool(features.get("sse4a") and features.get("avx512_f"))


def _random(device: torch.device, dtype: torch.dtype, *shapes: Sequence[int]) -> list[Tensor]:
    draw = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=draw).to(device, dtype) for shape in shapes]


def _layer(shape: AttentionShape, device: torch.device, dtype: torch.dtype) -> Layer:
    [sinks] = _random(device, dtype, [shape.heads]) if shape.has_sinks else [None]
    return Layer(shape.scale, shape.window, shape.softcap, sinks)


def _require_close(found: Sequence[Tensor], wanted: Sequence[Tensor], dtype: torch.dtype) -> None:
    tolerance = 1e-3 if dtype == torch.float32 else 3e-2
    for ours, theirs in zip(found, wanted, strict=True):
        if not (ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm():
            raise ArithmeticError("its results are wrong")


def _with_gradients(result: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    return [result.detach(), *torch.autograd.grad(result.float().square().sum(), inputs)]


def _require_plain(found: Tensor, layer: Layer, inputs: Sequence[Tensor], mask: Tensor) -> None:
    """That attention over [tokens, heads, size], and its gradients, are those under the mask."""
    query, key, value = (x.transpose(0, 1)[None] for x in inputs)
    wanted = plain_attention(layer, query, key, value, mask)[0].transpose(0, 1)
    _require_close(_with_gradients(found, inputs), _with_gradients(wanted, inputs), mask.dtype)


def _compare_thin(_: None, device: torch.device, dtype: torch.dtype) -> None:
    input, weight = _random(device, dtype, (37, 50), (45, 50))
    _require_close([cpp.thin_product(input, weight, False)], [input @ weight.T], dtype)


def _compare_paged(
    kernel: str, shape: AttentionShape, device: torch.device, dtype: torch.dtype
) -> None:
    """Three rows of one prompt, one of another, and one of none."""
    size = shape.size
    query, cache = _random(
        device, dtype, (5, shape.heads, size), (64, 2, shape.key_heads, BLOCK_SIZE, size)
    )
    blocks = torch.randperm(60, generator=torch.Generator().manual_seed(0)).view(2, 5, 6)
    columns = blocks[0], [83, 83, 83, 16, 0], [3, 0, 0, 1, 1], blocks[1], [1, 17, 90, 5, 33]
    tables = BlockTables(*(torch.as_tensor(x).to(device, torch.int32) for x in columns))
    attend = partial(paged_attention, _layer(shape, device, dtype), query, cache, tables)
    _require_close([attend(kernel)], [attend("torch")], dtype)


def _compare_fused(shape: AttentionShape, device: torch.device, dtype: torch.dtype) -> None:
    keys = (2, shape.key_heads, 53, shape.size)
    inputs = _random(device, dtype, (2, shape.heads, 37, shape.size), keys, keys)
    query, key, value = (x.requires_grad_() for x in inputs)
    allowed = _random(device, dtype, (2, 1, 37, 53))[0] > 0
    layer, mask = _layer(shape, device, dtype), additive_mask(allowed, allowed, None, dtype)
    found = _with_gradients(attention.fused_attention(layer, query, key, value, mask), inputs)
    wanted = _with_gradients(plain_attention(layer, query, key, value, mask), inputs)
    _require_close(found, wanted, dtype)


def _compare_varlen(shape: AttentionShape, device: torch.device, dtype: torch.dtype) -> None:
    """A sequence of 40 keys with a query for each, and one of 90 with queries for the last 30."""
    keys = (130, shape.key_heads, shape.size)
    inputs = _random(device, dtype, (70, shape.heads, shape.size), keys, keys)
    query, key, value = (x.requires_grad_() for x in inputs)
    layer = replace(_layer(shape, device, dtype), window=shape.window and min(shape.window, 20))
    starts = [
        torch.tensor(x, dtype=torch.int32, device=device) for x in ([0, 40, 70], [0, 40, 130])
    ]
    found = attention.varlen_attention(layer, query, key, value, starts[0], starts[1], 90)
    places = torch.arange(130, device=device)
    own = torch.cat([places[:40], places[100:]])[:, None]
    allowed = (places <= own) & ((places < 40) == (own < 40))
    mask = additive_mask(allowed, own - places, layer.window, dtype)
    _require_plain(found, layer, inputs, mask)


def _compare_tree(shape: AttentionShape, device: torch.device, dtype: torch.dtype) -> None:
    """A prompt of 40 tokens, with responses of 10 and 25."""
    keys = (75, shape.key_heads, shape.size)
    inputs = _random(device, dtype, (75, shape.heads, shape.size), keys, keys)
    query, key, value = (x.requires_grad_() for x in inputs)
    layer = replace(_layer(shape, device, dtype), window=shape.window and min(shape.window, 20))
    positions = torch.tensor([*range(50), *range(40, 65)], dtype=torch.int32)
    ends = torch.tensor([75] * 40 + [50] * 10 + [75] * 25, dtype=torch.int32)
    found, _ = cpp.tree_attention(
        query, key, value, positions, ends, layer.scale, layer.window or 0
    )
    places = torch.arange(75)
    allowed = (places <= places[:, None]) & (places[:, None] < ends)
    mask = additive_mask(allowed, positions[:, None] - positions, layer.window, dtype)
    _require_plain(found, layer, inputs, mask)
