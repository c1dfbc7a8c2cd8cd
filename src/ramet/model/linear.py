"""Faster forms of the thin matrix products that decoding on a CPU consists of."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

THIN_ROWS = range(3, 129)
WORTH_PACKING = 24
"""Decode steps after which the time to pack the weights has been won back."""


class ThinLinear(nn.Linear):
    """For a few dozen rows, `x @ W.T` runs at about half of what the processor can do.

    `W @ x.T` is faster, and oneDNN on a weight that is already in its own layout is faster still.
    """

    packed: Tensor | None = None

    def forward(self, input: Tensor) -> Tensor:
        if self.packed is not None:
            linear = torch.ops.mkldnn._linear_pointwise.default
            result: Tensor = linear(input, self.packed, self.bias, "none", [], "")
            return result
        rows = input.numel() // self.in_features
        if torch.is_grad_enabled() or not input.is_cpu or rows not in THIN_ROWS:
            return super().forward(input)
        product = (self.weight @ input.reshape(rows, -1).T).T.contiguous()
        if self.bias is not None:
            product += self.bias
        return product.view(*input.shape[:-1], -1)


def use_thin_products(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = ThinLinear


@contextmanager
def packed_weights(model: nn.Module, decode_steps: int) -> Iterator[None]:
    """The packed copy takes the room that the gradients take during an update."""
    onednn: Any = torch.backends.mkldnn
    available = onednn.is_available() and decode_steps >= WORTH_PACKING
    layers = [
        module
        for module in model.modules()
        if available
        and isinstance(module, ThinLinear)
        and module.weight.is_cpu
        and module.weight.dtype == torch.float32
    ]
    try:
        for layer in layers:
            layer.packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 32)
        yield
    finally:
        for layer in layers:
            layer.packed = None
