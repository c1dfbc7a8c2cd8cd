"""The learner's linear layers and embeddings on a CPU, which add to their gradients in place."""

from typing import Any

import torch
from torch import Tensor, nn

from ramet.kernels.cpu import add_matmul, matmul


class CpuLinear(nn.Linear):
    """A linear layer that, under autocast, saves no rounded copy of its weight."""

    onednn = False

    def forward(self, input: Tensor) -> Tensor:
        if not input.numel() or not input.is_cpu:
            return super().forward(input)
        rows = input.reshape(-1, self.in_features)
        if torch.is_autocast_enabled("cpu"):
            rows = rows.to(torch.get_autocast_dtype("cpu"))
        apply: Any = _Matmul.apply
        result: Tensor = apply(rows, self.weight, self.bias, self.uses_onednn(rows))
        return result.view(*input.shape[:-1], -1)

    def uses_onednn(self, input: Tensor) -> bool:
        """In half precision, torch turns to oneDNN by itself."""
        return self.onednn and input.dtype == torch.float32 and input.numel() > 0


class _Matmul(torch.autograd.Function):
    """A linear layer in its input's type. When eager, it adds to `weight.grad` in place."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, onednn: bool
    ) -> Tensor:
        ctx.save_for_backward(input if weight.requires_grad else None)
        ctx.weight, ctx.onednn = weight, onednn
        bias = None if bias is None else bias.to(input.dtype)
        return matmul(input, weight.to(input.dtype), bias, onednn=onednn)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        [input], weight, wanted = ctx.saved_tensors, ctx.weight, ctx.needs_input_grad
        d_input = d_weight = None
        if wanted[0]:
            d_input = matmul(gradient, weight.to(gradient.dtype).T, None, onednn=ctx.onednn)
        # An adapter may have computed the weight.
        in_place = not torch.compiler.is_compiling() and weight.is_leaf and weight.grad is not None
        if wanted[1] and in_place:
            add_matmul(weight.grad, gradient.T, input)
        elif wanted[1]:
            d_weight = matmul(gradient.T, input.T, None, onednn=ctx.onednn).to(weight.dtype)
        d_bias = gradient.sum(0, dtype=weight.dtype) if wanted[2] else None
        return d_input, d_weight, d_bias, None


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
