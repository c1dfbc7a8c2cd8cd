"""The model that generates: the policy's own weights, in fewer and thinner matmuls."""

import copy
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from ramet.kernels import cpu
from ramet.models.linear import CpuLinear
from ramet.models.lora import plain_adapter
from ramet.models.policy import Policy
from ramet.models.vision import tower_modules

FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_b", "in_proj_a"),
    ("w1", "w3"),
)
"""Layers that read the same input, by the names that most architectures give them."""
LARGEST_PACKED_BASE = 10**9
"""In bytes. A packed copy takes the place of gradients, but an adapter's base has none."""
TRANSPOSED_ROWS = range(3, 129)
"""For this many rows, a CPU's BLAS runs `W @ x.T` at up to twice the speed of `x @ W.T`."""


class Projection(nn.Module):
    """One matmul in place of one or more linear layers, and two thin ones for their adapters.

    An adapter is not merged in: that would take a second copy of the base, and round small updates.
    """

    def __init__(self, layers: Sequence[Any], packs: bool) -> None:
        """`packs` says whether oneDNN computes it, from a copy of the weight in its own layout."""
        super().__init__()
        self._packs = packs
        weights = [_base(layer).weight for layer in layers]
        biases = [_base(layer).bias for layer in layers]
        self.starts = [0, *accumulate(len(weight) for weight in weights)]
        self.weight = nn.Parameter(_joined(weights))
        self.bias = None if biases[0] is None else nn.Parameter(_joined(biases))
        adapters = zip(self.starts, map(plain_adapter, layers), strict=False)
        self._adapters = [(start, *adapter) for start, adapter in adapters if adapter]
        rank = sum(len(lora_a) for _, lora_a, _, _ in self._adapters)
        self.down = self.weight.new_zeros(rank, self.weight.shape[1])
        self.up = self.weight.new_zeros(rank, len(self.weight))
        """The adapters' A, stacked, and their scaled B, transposed and on the diagonal."""
        self.packed: Tensor | None = None
        """The weight and then `down`, in oneDNN's layout."""
        self.requires_grad_(False)

    def refresh(self, *, pack: bool) -> None:
        """Makes what is derived from the policy's weights. On a GPU it stays where it was."""
        offset = 0
        for start, lora_a, lora_b, scale in self._adapters:
            self.down[offset : offset + len(lora_a)] = lora_a
            self.up[offset : offset + len(lora_a), start : start + len(lora_b)] = scale * lora_b.T
            offset += len(lora_a)
        self.packed = None
        if pack and self._packs:
            self.packed = cpu.pack(torch.cat([self.weight, self.down]) if offset else self.weight)

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, input.shape[-1])
        if self.packed is None:
            result = self._plain_matmul(rows)
            thin = rows @ self.down.T if self._adapters else None
        elif self._adapters:
            both = cpu.onednn_matmul(rows, self.packed, None)
            result, thin = both.tensor_split([len(self.weight)], 1)
            result = result if self.bias is None else result + self.bias
        else:
            result, thin = cpu.onednn_matmul(rows, self.packed, self.bias), None
        if thin is not None:
            result = result.addmm(thin, self.up)
        return result.view(*input.shape[:-1], -1)

    def _plain_matmul(self, rows: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or not (rows.is_cpu and len(rows) in TRANSPOSED_ROWS):
            return nn.functional.linear(rows, self.weight, self.bias)
        # In three dimensions, because torch copies a transposed matrix on one thread.
        result = (self.weight @ rows.T).T[None].contiguous()[0]
        return result if self.bias is None else result + self.bias


class _Shared:
    """The last input of a fused projection, with the parts of its result not yet handed out."""

    def __init__(self) -> None:
        self.input: Tensor | None = None
        self.parts: dict[int, Tensor] = {}


class _FusedSlice(nn.Module):
    """Stands in for one layer of a fused projection. The first to be called computes for all."""

    def __init__(self, projection: Projection, index: int, shared: _Shared) -> None:
        super().__init__()
        self.projection, self._index, self._shared = projection, index, shared

    def forward(self, input: Tensor) -> Tensor:
        shared = self._shared
        if shared.input is not input or self._index not in shared.parts:
            parts = self.projection(input).tensor_split(self.projection.starts[1:-1], -1)
            shared.input, shared.parts = input, dict(enumerate(parts))
        part = shared.parts.pop(self._index)
        if not shared.parts:
            shared.input = None
        return part


def generation_model(policy: Policy) -> tuple[Policy, list[Projection]]:
    """A copy of the policy's modules that shares all its weights, and the projections in it.

    It moves the weights that it joins, so a policy serves only the newest copy made from it.
    """
    model = copy.deepcopy(policy, {id(weight): weight for weight in policy.parameters()})
    trained_bytes = sum(weight.nbytes for weight in policy.weights().values())
    frozen_bytes = sum(weight.nbytes for weight in policy.parameters()) - trained_bytes
    packs = policy.kernels.onednn and frozen_bytes <= LARGEST_PACKED_BASE
    projections = []
    tower = set(tower_modules(model.model).values())
    for parent in list(model.modules()):
        if hasattr(parent, "base_layer") or isinstance(parent, nn.ModuleDict):
            continue  # The inside of an adapter.
        layers = {
            name: child
            for name, child in parent.named_children()
            if type(_base(child)) in (nn.Linear, CpuLinear) and child not in tower
        }
        for names in FUSED:
            if all(name in layers for name in names) and _fusable([layers[n] for n in names]):
                projection = Projection([layers.pop(name) for name in names], packs)
                shared = _Shared()
                for index, name in enumerate(names):
                    setattr(parent, name, _FusedSlice(projection, index, shared))
                projections.append(projection)
        for name, layer in layers.items():
            projections.append(Projection([layer], packs))
            setattr(parent, name, projections[-1])
    return model, projections


def _base(layer: Any) -> Any:
    return layer.base_layer if plain_adapter(layer) else layer


def _fusable(layers: Sequence[Any]) -> bool:
    bases = [_base(layer) for layer in layers]
    return len({(base.in_features, base.bias is None, base.weight.dtype) for base in bases}) == 1


def _joined(weights: Sequence[Tensor]) -> Tensor:
    """One tensor, of which each weight becomes a view. An update of theirs is then one of it."""
    if len(weights) == 1:
        return weights[0].detach()
    joined = torch.cat([weight.detach() for weight in weights])
    for weight, part in zip(weights, torch.split(joined, [len(w) for w in weights]), strict=True):
        weight.data = part
    return joined
