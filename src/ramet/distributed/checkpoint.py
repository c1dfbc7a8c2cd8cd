"""Named tensors on disk: whole in `NAME.safetensors`, or as each rank's shards in `NAME/`.

Shards go through `torch.distributed.checkpoint`, whose default format is pickled. So its
safetensors writer and reader are used. Either layout loads on any number of ranks.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ramet.distributed.fsdp import is_sharded


def save_whole(tensors: dict[str, Tensor], path: Path) -> None:
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(contiguous, path.with_suffix(".safetensors"))


def save_shards(tensors: dict[str, Tensor], path: Path) -> None:
    """All the ranks must call it together."""
    with _torch_checkpoint() as dcp:
        dcp.save(
            tensors, storage_writer=dcp.HuggingFaceStorageWriter(str(path), save_distributed=True)
        )


def load_tensors(path: Path, like: Any) -> dict[str, Tensor]:
    """If `like` is sharded, each rank reads only its own rows of stored shards."""
    if not path.is_dir():
        return load_file(path.with_suffix(".safetensors"))
    with _torch_checkpoint() as dcp:
        reader = dcp.HuggingFaceStorageReader(str(path))
        tensors = {
            name: _empty(stored.size, stored.properties.dtype, like)
            for name, stored in reader.read_metadata().state_dict_metadata.items()
        }
        dcp.load(tensors, storage_reader=reader, no_dist=not is_sharded(like))
    return tensors


def _empty(size: torch.Size, dtype: torch.dtype, like: Any) -> Tensor:
    if not (size and is_sharded(like)):
        return torch.empty(size, dtype=dtype)
    from torch.distributed.tensor import empty

    return empty(size, dtype=dtype, device_mesh=like.device_mesh, placements=like.placements)


@contextmanager
def _torch_checkpoint() -> Iterator[Any]:
    """The module, slow to import. Of the ranks' errors, the first is raised as itself."""
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.api import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield checkpoint
    except CheckpointException as error:
        first, _ = next(iter(error.failures.values()))
        raise first from None
