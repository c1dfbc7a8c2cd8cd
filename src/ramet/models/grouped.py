"""Grouped products: each run of rows times its own expert's matrix, in the type of the rows."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.integrations.moe import _grouped_mm

from ramet.kernels.compiled import custom_op
from ramet.kernels.cpu import add_matmul, fastest_fp32
from ramet.models.linear import dense_gradient


def grouped_matmul(rows: Tensor, weight: Any, ends: Tensor, *, is_transposed: bool) -> Tensor:
    """`ends` has the row after each expert's last.

    `weight` is a tensor or an `Nf4Weight`: [experts, outputs, inputs], or else transposed.
    """
    is_tensor = isinstance(weight, Tensor)

    def multiply(rows: Tensor) -> Tensor:
        if rows.is_cpu:
            apply: Any = _CpuMatmul.apply
            matrices = weight if is_tensor else weight.to(rows.dtype)
            result: Tensor = apply(rows, matrices, ends, is_transposed)
            return result
        # transformers chooses between torch's kernel and a loop, by the card and the type.
        matrices = weight.to(rows.dtype)
        return _grouped_mm(rows, matrices if is_transposed else matrices.mT, ends)

    is_copied = not is_tensor or (weight.dtype != rows.dtype and not rows.is_cpu)
    if not (is_copied and torch.is_grad_enabled()):
        return multiply(rows)
    # The backward pass makes the copy again, or every layer's would be held until then.
    result: Tensor = checkpoint(multiply, rows, use_reentrant=False, preserve_rng_state=False)
    return result


class _CpuMatmul(torch.autograd.Function):
    """Like torch's, a loop over the experts. This one makes no tensor of the size of them all.

    It converts one matrix at a time and, when eager, adds to `weight.grad` in place.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, ends: Tensor, is_transposed: bool) -> Any:
        ctx.save_for_backward(rows if weight.requires_grad else None, weight, ends)
        ctx.is_transposed = is_transposed
        ctx.leaf = weight if weight.requires_grad and weight.is_leaf else None
        return multiply_groups(rows, weight if is_transposed else weight.mT, ends)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight, ends), wanted = ctx.saved_tensors, ctx.needs_input_grad
        d_rows = d_weight = None
        if wanted[0]:
            d_rows = multiply_groups(gradient, weight.mT if ctx.is_transposed else weight, ends)
        left, right = (rows, gradient) if ctx.is_transposed else (gradient, rows)
        if wanted[1] and (torch.compiler.is_compiling() or ctx.leaf is None):
            d_weight = group_gradients(left, right, ends, weight)
        elif wanted[1]:
            _add_gradients(dense_gradient(ctx.leaf), left, right, ends)
        return d_rows, d_weight, None, None


def _groups(ends: Tensor) -> Iterator[tuple[int, slice]]:
    bounds = enumerate(pairwise([0, *ends.tolist()]))
    return ((expert, slice(start, end)) for expert, (start, end) in bounds if end > start)


def _add_gradients(total: Tensor, left: Tensor, right: Tensor, ends: Tensor) -> None:
    for expert, span in _groups(ends):
        add_matmul(total[expert], left[span].T, right[span])


def _empty_matmul(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], matrices.shape[2])


@custom_op(_empty_matmul)
def multiply_groups(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    result = _empty_matmul(rows, matrices, ends)
    with fastest_fp32():
        for expert, span in _groups(ends):
            torch.mm(rows[span], matrices[expert].to(rows.dtype), out=result[span])
    return result


@custom_op(lambda left, right, ends, weight: weight.new_empty(weight.shape))
def group_gradients(left: Tensor, right: Tensor, ends: Tensor, weight: Tensor) -> Tensor:
    total = weight.new_zeros(weight.shape)
    _add_gradients(total, left, right, ends)
    return total
