"""The matrix products on a CPU, where the fastest form depends on the processor and the rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

THIN_ROWS = range(3, 129)
GATES = (".gate_proj", ".up_proj")
"""Layers whose results go only to element-wise steps, and so may stay transposed."""
WORTH_PACKING = 24
"""Decode steps after which the time to pack the weights has been won back."""


def product(input: Tensor, weight: Tensor, bias: Tensor | None, *, onednn: bool) -> Tensor:
    """`input @ weight.T + bias`. With oneDNN it has no gradient."""
    if not onednn:
        return functional.linear(input, weight, bias)
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(input, weight, bias, "none", [], "")
    return result


class CpuLinear(nn.Linear):
    """For a few dozen rows, BLAS runs `x @ W.T` at half the speed of `W @ x.T`.

    On some processors oneDNN is faster than either, most of all on a weight in its own layout.
    """

    onednn = any_strides = False
    packed: Tensor | None = None

    def forward(self, input: Tensor) -> Tensor:
        if self.packed is not None:
            return product(input, self.packed, self.bias, onednn=True)
        rows = input.numel() // self.in_features
        if rows in THIN_ROWS and not torch.is_grad_enabled():
            result = (self.weight @ input.reshape(rows, -1).T).T
            if not self.any_strides:
                # In three dimensions, because torch copies a transposed matrix on one thread.
                result = result[None].contiguous()
            if self.bias is not None:
                result += self.bias
            return result.view(*input.shape[:-1], -1)
        if self.uses_onednn(input):
            apply: Any = _OneDnnProduct.apply
            wide: Tensor = apply(input, self.weight, self.bias)
            return wide
        return super().forward(input)

    def uses_onednn(self, input: Tensor) -> bool:
        """In bfloat16, torch turns to oneDNN by itself."""
        plain = input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        return self.onednn and plain and input.numel() > 0


class _OneDnnProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input if ctx.needs_input_grad[1] else None, weight)
        return product(input, weight, bias, onednn=True).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (input, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        flat = gradient.reshape(-1, len(weight))
        return (
            product(gradient, weight.T, None, onednn=True) if wanted[0] else None,
            flat.T @ input.reshape(len(flat), -1) if wanted[1] else None,
            flat.sum(0) if wanted[2] else None,
        )


def use_kernels(model: nn.Module, kernels: str) -> None:
    for name, module in model.named_modules():
        if type(module) is nn.Linear and module.weight.is_cpu:
            module.__class__ = CpuLinear
        if isinstance(module, CpuLinear):
            module.onednn, module.any_strides = kernels == "onednn", name.endswith(GATES)
        if isinstance(module, nn.Embedding) and module.weight.is_cpu:
            module.sparse = True
            module.register_forward_pre_hook(_keep_gradient_dense)


def _keep_gradient_dense(embedding: Any, _: Any) -> None:
    """A pack then adds only its own tokens' rows, and makes no vocabulary's worth of zeros."""
    weight = embedding.weight
    if torch.is_grad_enabled() and weight.requires_grad and weight.grad is None:
        weight.grad = torch.zeros_like(weight)


@contextmanager
def packed_weights(model: nn.Module, decode_steps: int) -> Iterator[None]:
    """The packed copy takes the room that the gradients take during an update."""
    layers = [
        module
        for module in model.modules()
        if decode_steps >= WORTH_PACKING
        and isinstance(module, CpuLinear)
        and module.onednn
        and (module.weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    ]
    try:
        for layer in layers:
            layer.packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 32)
        yield
    finally:
        for layer in layers:
            layer.packed = None
