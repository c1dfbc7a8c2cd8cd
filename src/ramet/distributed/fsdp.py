"""Weights that FSDP2 has split among the ranks. Each function takes a whole tensor too."""

import math
from typing import Any

import torch
from torch import Tensor, nn


def shard(
    model: nn.Module, layers: list[nn.Module], ranks: int, device: torch.device, dtype: torch.dtype
) -> None:
    """A layer is whole only while it runs. Embedding and head stay together, and so stay tied."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (ranks,))
    # Gathered in the compute type, or autocast's copies would stay whole for the whole pass.
    gathered = None if dtype == torch.float32 else dtype
    policy = MixedPrecisionPolicy(gathered, torch.float32, cast_forward_inputs=False)
    for layer in reversed(layers):
        fully_shard(layer, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
    fully_shard(model, mesh=mesh, reshard_after_forward=True)
    if device.type == "cpu":
        for module in (model, *layers):
            _gather_only_when_needed(module)


def _gather_only_when_needed(module: Any) -> None:
    """FSDP holds a second layer to overlap gathering with computing, which a CPU cannot do."""
    module.register_forward_pre_hook(lambda layer, _: layer.unshard(), prepend=True)
    module.set_modules_to_backward_prefetch([module])


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")  # Importing DTensor would cost every run a second.


def to_local(tensor: Any) -> Tensor:
    part: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return part


def local_rows(sharded: Any) -> slice:
    """Which rows of the whole tensor this rank holds."""
    mesh = sharded.device_mesh
    start = min(len(sharded), mesh.get_local_rank() * math.ceil(len(sharded) / mesh.size()))
    return slice(start, start + len(sharded.to_local()))


def from_local(rows: Tensor, like: Any) -> Tensor:
    """A tensor that is sharded as `like` is, of which this rank holds `rows`."""
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        rows, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def full_tensor(tensor: Any) -> Tensor:
    """All the ranks must ask together."""
    gathered: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return gathered


def distribute_like(tensor: Tensor, like: Any) -> Tensor:
    """`tensor`, whole or sharded as `like` is. A whole one must be the same on every rank."""
    if not is_sharded(like):
        return full_tensor(tensor.to(like.dtype)) if is_sharded(tensor) else tensor
    if is_sharded(tensor):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)
