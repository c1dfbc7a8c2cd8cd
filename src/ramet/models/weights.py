"""The weights that a model starts from, read one tensor or one shard at a time.

A model is first built on the meta device, where a weight has a shape and no memory. It is probed,
copied and sharded there. Each rank then reads only its own rows, straight into their final type.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from safetensors import safe_open
from torch import Tensor, nn

from ramet.distributed.fsdp import from_local, is_sharded, local_rows

STAND_IN_SHIFT = 1040
"""How far each stand-in weight starts from the one before, so that no two are equal."""


class StoredWeight(Protocol):
    """A tensor, or what reads as much of one as it is indexed with."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, index: Any, /) -> Tensor: ...


@dataclass(frozen=True, slots=True)
class FileTensor:
    """A tensor in a safetensors file, with that format's name for its type."""

    path: str
    key: str
    shape: tuple[int, ...]
    dtype: str

    def __getitem__(self, index: Any) -> Tensor:
        # Opened for each tensor, or all that has been read would stay mapped into memory.
        with safe_open(self.path, "pt") as file:
            part: Tensor = file.get_slice(self.key)[index]
            return part


class BaseWeights:
    """Where each weight that is still on the meta device comes from."""

    def __init__(self, stored: Mapping[str, StoredWeight], device: torch.device):
        self._stored, self.device = stored, device
        self._frozen_shards: dict[str, Tensor] = {}

    def __deepcopy__(self, memo: object) -> "BaseWeights":
        return self

    def read(self, name: str, dtype: torch.dtype, rows: slice | None = None) -> Tensor:
        return self._stored[name][rows or ...].to(self.device, dtype, copy=True)

    def read_all(self) -> dict[str, Tensor]:
        return {name: self.read(name, torch.float32) for name in self._stored}

    def fill(self, model: nn.Module, trained: set[str]) -> None:
        """Reads the model's weights. Sharded copies of a model share those that are not trained."""
        loaded = {}
        for name, weight in model.named_parameters():
            if not weight.is_meta:
                continue
            if not is_sharded(weight):
                loaded[name] = self.read(name, weight.dtype)
                continue
            shard = self._frozen_shards.get(name)
            if shard is None:
                shard = self.read(name, weight.dtype, local_rows(weight))
            if name not in trained:
                self._frozen_shards[name] = shard
            loaded[name] = from_local(shard, weight)
        assign(model, loaded)


def assign(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Makes these tensors the model's parameters. Tied ones stay tied, and frozen ones frozen."""
    new = {
        id(old): nn.Parameter(weights[name], old.requires_grad)
        for name, old in model.named_parameters()
        if name in weights
    }
    for name, old in list(model.named_parameters(remove_duplicate=False)):
        if id(old) in new:
            path, _, attribute = name.rpartition(".")
            model.get_submodule(path).register_parameter(attribute, new[id(old)])


@contextmanager
def stand_in_weights(
    model: Any, device: torch.device, dtype: torch.dtype
) -> Iterator[dict[str, str]]:
    """Gives the model random fp32 weights, which are all views of one tensor, so that it can run.

    Afterwards they are on the meta device, in `dtype` if they have been frozen. What is yielded
    then has the name that each had before, by its name now. Weights added meanwhile are left alone.
    """
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    numel = max(shape.numel() for shape in shapes.values()) + STAND_IN_SHIFT * len(shapes)
    generator = torch.Generator(device).manual_seed(0)
    hidden_size = model.get_input_embeddings().weight.shape[1]
    noise = torch.empty(numel, device=device).normal_(std=hidden_size**-0.5, generator=generator)

    def stand_in(index: int, name: str) -> Tensor:
        if len(shapes[name]) == 1 and name.endswith("weight"):  # A norm's scale.
            return noise.new_ones(shapes[name])
        return noise[STAND_IN_SHIFT * index :][: shapes[name].numel()].view(shapes[name])

    assign(model, {name: stand_in(index, name) for index, name in enumerate(shapes)})
    before = {weight: name for name, weight in model.to(device).named_parameters()}
    renamed: dict[str, str] = {}
    yield renamed
    empty = {}
    for name, weight in model.named_parameters():
        if weight in before:
            renamed[name] = before[weight]
            final = torch.float32 if weight.requires_grad else dtype
            empty[name] = torch.empty(weight.shape, dtype=final, device="meta")
    assign(model, empty)
