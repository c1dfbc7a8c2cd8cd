"""Which kernels a model runs on. Each is compared with plain torch, at the model's own shapes."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ramet.errors import first_line
from ramet.kernels.attention import Layer
from ramet.kernels.paged import BLOCK_SIZE, BlockTables, paged_attention
from ramet.models.attention import Tree, tree_backend

log = logging.getLogger(__name__)

TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 3e-2, torch.float16: 3e-2}


@dataclass(frozen=True, slots=True)
class Kernels:
    """The kernels that a model runs on. The defaults are those that every device has."""

    onednn: bool = False
    """Whether oneDNN computes a CPU's matmuls, in place of torch's BLAS."""
    paged: str = "torch"
    """Attention while decoding: torch, sparse or triton."""
    packs: str = "torch"
    """Attention in a pack: torch or varlen."""


@dataclass(frozen=True, slots=True)
class AttentionShape:
    """What a kernel is specialised for. A model has one for each call of attention."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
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
    passes = partial(kernel_passes, shapes=distinct, device=device, dtype=dtype)
    onednn = device.type == "cpu" and library == "onednn"
    paged = packs = "torch"
    if device.type == "cpu":
        if passes("Sparse attention", partial(_compare_paged, "sparse")):
            paged = "sparse"
    elif device.type == "cuda":
        if passes("Triton attention", partial(_compare_paged, "triton")):
            paged = "triton"
        flash = dtype != torch.float32 and torch.cuda.get_device_capability(device)[0] >= 8
        if flash and passes("FlashAttention", partial(_compare_packs, "varlen")):
            packs = "varlen"
    return Kernels(onednn, paged, packs)


def kernel_passes(
    name: str,
    compare: Callable[..., None],
    shapes: Iterable[object],
    device: torch.device,
    dtype: torch.dtype,
) -> bool:
    """Whether `compare` accepts a kernel at all these shapes. If not, it warns."""
    try:
        with torch.enable_grad():
            for shape in shapes:
                compare(shape, device, dtype)
    except Exception as error:  # A compiler, a driver or a library can fail in any way.
        reason = first_line(error)
        log.warning(f"{name} cannot be used here ({reason}). Falling back to a slower kernel.")
        return False
    return True


def random_tensors(
    device: torch.device, dtype: torch.dtype, *shapes: Sequence[int]
) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def require_close(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> None:
    """Raises if any tensor is off by more than this share of the expected one's norm."""
    for ours, theirs in zip(actual, expected, strict=True):
        if not (ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm():
            raise ArithmeticError("its results are wrong")


def _compare_paged(
    kernel: str, shape: AttentionShape, device: torch.device, dtype: torch.dtype
) -> None:
    """Three rows of one prompt, one of another, and one of none."""
    cache_shape = 64, 2, shape.num_kv_heads, BLOCK_SIZE, shape.head_dim
    query, cache = random_tensors(device, dtype, (5, shape.num_heads, shape.head_dim), cache_shape)
    [sinks] = random_tensors(device, dtype, [shape.num_heads]) if shape.has_sinks else [None]
    layer = Layer(shape.scale, shape.window, shape.softcap, sinks)
    cache = cache.float() if kernel == "sparse" else cache
    blocks = torch.randperm(60, generator=torch.Generator().manual_seed(0)).view(2, 5, 6)
    columns = blocks[0], [83, 83, 83, 16, 0], [3, 0, 0, 1, 1], blocks[1], [1, 17, 90, 5, 33]
    tables = BlockTables(*(torch.as_tensor(x).to(device, torch.int32) for x in columns))
    attend = partial(paged_attention, layer, query, cache, tables)
    require_close([attend(kernel)], [attend("torch")], TOLERANCES[dtype])


def _compare_packs(
    kernel: str, shape: AttentionShape, device: torch.device, dtype: torch.dtype
) -> None:
    """A prompt of 40 tokens with responses of 10 and 25, and the gradients."""
    tree = Tree([(0,) * 40 + (1,) * 10, (0,) * 40 + (2,) * 25])
    heads = shape.num_heads, shape.num_kv_heads, shape.num_kv_heads
    sizes = [(75, count, shape.head_dim) for count in heads]
    sinks = random_tensors(device, dtype, [shape.num_heads]) if shape.has_sinks else []
    inputs = [tensor.requires_grad_() for tensor in random_tensors(device, dtype, *sizes) + sinks]
    layer = Layer(shape.scale, shape.window and min(shape.window, 20), shape.softcap, *sinks)

    def results(name: str) -> list[Tensor]:
        output = tree_backend(tree, device, name).attend(layer, *inputs[:3])
        return [output.detach(), *torch.autograd.grad(output.float().square().sum(), inputs)]

    require_close(results(kernel), results("torch"), TOLERANCES[dtype])
