"""Frozen linear layers and experts in 4-bit NormalFloat, as in QLoRA, through bitsandbytes."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ramet.errors import UsageError
from ramet.models.experts import expert_modules, has_grouped_experts, matrix_names
from ramet.models.layers import decoder_layers
from ramet.models.quantized import FourBit
from ramet.models.weights import BaseWeights, StoredWeight

log = logging.getLogger(__name__)
# As it is imported, bitsandbytes warns that it lacks a kernel from the Hub, which is not used here.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(
    lambda record: "kernels-community" not in record.getMessage()
)

BLOCK = 64
"""How many weights share one fp32 scale."""
NF4_BYTES = 0.5 + 4 / BLOCK


@dataclass(frozen=True, slots=True)
class Nf4Weight:
    """A quantised weight. Every copy of the model shares it, and no rank shards it."""

    packed: Tensor
    state: Any
    """bitsandbytes' `QuantState`."""

    def __deepcopy__(self, memo: object) -> "Nf4Weight":
        return self

    def to(self, dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        weight: Tensor = dequantize_4bit(self.packed, self.state)
        return weight.to(dtype)


class Nf4Linear(nn.Module):
    """A frozen linear layer whose weight is expanded only for the length of one matmul.

    bitsandbytes' `Linear4bit` will not do: once it has generated on a CPU with bf16 instructions it
    passes no gradient, and every copy of the model would have its own weights.
    """

    def __init__(self, packed: Tensor, state: Any, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.out_features, self.in_features = state.shape
        self.quantized = Nf4Weight(packed, state)
        self.bias = bias

    @property
    def weight(self) -> Tensor:
        return self.quantized.to(self.quantized.state.dtype)

    def forward(self, input: Tensor) -> Tensor:
        from bitsandbytes import matmul_4bit

        packed, state = self.quantized.packed, self.quantized.state
        result: Tensor = matmul_4bit(input.to(state.dtype), packed, state)
        return result if self.bias is None else result + self.bias


def quantizable_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """The linear layers of the decoder layers, by name, without those of an adapter."""
    inside = {module for layer in decoder_layers(model) for module in layer.modules()}
    return {
        name: module
        for name, module in model.named_modules()
        if module in inside and isinstance(module, nn.Linear) and ".lora_" not in name
    }


def keep_four_bit(
    model: nn.Module, stored: Mapping[str, StoredWeight], device: torch.device, dtype: torch.dtype
) -> bool:
    """Gives each frozen layer that was saved in 4 bits those bits. Returns whether any was."""
    for name, layer in quantizable_layers(model).items():
        weight = stored.get(f"{name.removesuffix('.base_layer')}.weight")
        if isinstance(weight, FourBit) and not layer.weight.requires_grad:
            model.set_submodule(name, Nf4Linear(*weight.load(device, dtype), layer.bias))
    return any(isinstance(module, Nf4Linear) for module in model.modules())


def quantize(model: nn.Module, base: BaseWeights, dtype: torch.dtype) -> None:
    """Reads and quantises one layer at a time, so the model is never whole in `dtype`."""
    layers = quantizable_layers(model)
    if not layers or any(layer.weight.requires_grad for layer in layers.values()):
        raise UsageError(
            "lora.quantize needs frozen linear layers under an adapter, and this model has none. "
            "Set lora.rank, or set lora.quantize to off."
        )
    for name, layer in layers.items():
        packed, state = _quantized(base.read(f"{name}.weight", dtype))
        model.set_submodule(name, Nf4Linear(packed, state, layer.bias))


def quantize_experts(model: nn.Module, base: BaseWeights, dtype: torch.dtype) -> None:
    """A layer's experts are expanded together, for the length of one grouped product."""
    for path, experts in expert_modules(model).items():
        for name in matrix_names(experts) if has_grouped_experts(experts) else ():
            weight = Nf4Weight(*_quantized(base.read(f"{path}.{name}", dtype)))
            delattr(experts, name)
            setattr(experts, name, weight)
    if any(weight.ndim == 3 and ".experts." in name for name, weight in model.named_parameters()):
        log.warning("This model's experts run on their own code, so they are not quantised.")


def round_base(model: nn.Module, *, linear_layers: bool, experts: bool) -> None:
    """Gives a whole model's weights the 4-bit values that its adapter was trained against."""
    weights = [layer.weight for layer in quantizable_layers(model).values() if linear_layers]
    for module in expert_modules(model).values() if experts else ():
        weights += [getattr(module, name) for name in matrix_names(module)]
    for weight in weights:
        weight.data = Nf4Weight(*_quantized(weight.data)).to(weight.dtype)


def _quantized(weight: Tensor) -> tuple[Tensor, Any]:
    from bitsandbytes.functional import quantize_4bit

    packed, state = quantize_4bit(weight, blocksize=BLOCK, quant_type="nf4")
    return packed, state
