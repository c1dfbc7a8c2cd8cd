"""A faster order of operands for the thin matrix products of decoding on a CPU."""

import torch
from torch import Tensor, nn

THIN_ROWS = range(4, 129)


class ThinLinear(nn.Linear):
    """For a few dozen rows, BLAS computes `W @ x.T` much faster than `x @ W.T`."""

    def forward(self, input: Tensor) -> Tensor:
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
