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
        if not self._is_plain(input):
            return super().forward(input)
        apply: Any = _Product.apply
        wide: Tensor = apply(input.reshape(rows, -1), self.weight, self.bias, self.onednn)
        return wide.view(*input.shape[:-1], -1)

    def uses_onednn(self, input: Tensor) -> bool:
        return self.onednn and self._is_plain(input)

    def _is_plain(self, input: Tensor) -> bool:
        """In bfloat16, torch turns to oneDNN by itself."""
        fp32 = input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        return fp32 and input.numel() > 0


class _Product(torch.autograd.Function):
    """The weight's gradient is added where it is kept, and never made apart."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, onednn: bool
    ) -> Tensor:
        ctx.save_for_backward(input if ctx.needs_input_grad[1] else None)
        ctx.weight, ctx.onednn = weight, onednn
        return product(input, weight, bias, onednn=onednn).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        [input], weight, wanted = ctx.saved_tensors, ctx.weight, ctx.needs_input_grad
        if wanted[1]:
            dense_gradient(weight).addmm_(gradient.T, input)
        d_input = product(gradient, weight.T, None, onednn=ctx.onednn) if wanted[0] else None
        return d_input, None, gradient.sum(0) if wanted[2] else None, None


def dense_gradient(weight: Tensor) -> Tensor:
    """The weight's gradient so far, to add to."""
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


def use_kernels(model: nn.Module, kernels: str) -> None:
    for name, module in model.named_modules():
        if type(module) is nn.Linear and module.weight.is_cpu:
            module.__class__ = CpuLinear
        if isinstance(module, CpuLinear):
            module.onednn, module.any_strides = kernels == "onednn", name.endswith(GATES)
        # Not under an adapter, which would take over the setting and cannot work with it.
        if (
            isinstance(module, nn.Embedding)
            and module.weight.is_cpu
            and module.weight.requires_grad
        ):
            module.sparse = True
            module.register_forward_pre_hook(_keep_gradient_dense)


def _keep_gradient_dense(embedding: Any, _: Any) -> None:
    """A pack then adds only its own tokens' rows, and makes no vocabulary's worth of zeros."""
    if torch.is_grad_enabled() and embedding.weight.requires_grad:
        dense_gradient(embedding.weight)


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
