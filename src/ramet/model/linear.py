"""The learner's matrix products on a CPU, whose gradients are added where they are kept."""

from typing import Any

import torch
from torch import Tensor, nn

from ramet.kernels.cpu import product
from ramet.model.kept import recalled_product


class CpuLinear(nn.Linear):
    """A linear layer in fp32. In half precision, torch turns to oneDNN by itself."""

    onednn = False

    def forward(self, input: Tensor) -> Tensor:
        if not self._is_plain(input):
            return super().forward(input)
        apply: Any = _Product.apply
        wide: Tensor = apply(
            input.reshape(-1, self.in_features), self.weight, self.bias, self.onednn
        )
        return wide.view(*input.shape[:-1], -1)

    def uses_onednn(self, input: Tensor) -> bool:
        return self.onednn and self._is_plain(input)

    def _is_plain(self, input: Tensor) -> bool:
        fp32 = input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        return fp32 and input.numel() > 0


class _Product(torch.autograd.Function):
    """The weight's gradient is never made apart, except in a compiled graph."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, onednn: bool
    ) -> Tensor:
        ctx.save_for_backward(input if weight.requires_grad else None)
        ctx.weight, ctx.onednn = weight, onednn
        result: Tensor = recalled_product(input, weight, bias, onednn)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        [input], weight, wanted = ctx.saved_tensors, ctx.weight, ctx.needs_input_grad
        d_weight = None
        if wanted[1] and torch.compiler.is_compiling():
            d_weight = gradient.T @ input
        elif wanted[1]:
            dense_gradient(weight).addmm_(gradient.T, input)
        d_input = product(gradient, weight.T, None, onednn=ctx.onednn) if wanted[0] else None
        return d_input, d_weight, gradient.sum(0) if wanted[2] else None, None


def dense_gradient(weight: Tensor) -> Tensor:
    """The weight's gradient so far, to add to."""
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


def use_cpu_layers(model: nn.Module, *, onednn: bool) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.is_cpu:
            module.__class__ = CpuLinear
        if isinstance(module, CpuLinear):
            module.onednn = onednn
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
