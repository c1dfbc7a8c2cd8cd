"""A hybrid's short causal convolution, in which each channel reads only its own past.

Inputs are [tokens, channels], and a weight is [channels, width].
"""

import torch
from torch import Tensor
from torch.nn import functional


def convolve_row(input: Tensor, weight: Tensor, bias: Tensor | None, kernel: str) -> Tensor:
    """Convolves one sequence. `kernel` is torch or causal_conv1d."""
    if kernel == "causal_conv1d":
        from causal_conv1d import causal_conv1d_fn

        result: Tensor = causal_conv1d_fn(input.contiguous().T[None], weight, bias)
        return result[0].T
    padded = functional.pad(input, (0, 0, weight.shape[1] - 1, 0))
    if input.is_cpu and not torch.compiler.is_compiling():
        # As an image of one column with its channels last, oneDNN is three times as fast.
        image, taps = padded[None, :, None].permute(0, 3, 1, 2), weight[:, None, :, None]
        bias = None if bias is None else bias.to(input.dtype)
        image = functional.conv2d(image, taps.to(input.dtype), bias, groups=len(weight))
        return image.permute(0, 2, 3, 1).reshape(input.shape).to(input.dtype)
    shifted = [padded[start : start + len(input)] for start in range(weight.shape[1])]
    return convolve_windows(shifted, weight, bias)


def convolve_windows(inputs: list[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
    """The convolution at some tokens, from the inputs up to each of them, the oldest first."""
    # The compiler would see through a transposition, and then leave the loop unvectorised.
    taps = torch.stack(weight.float().unbind(1))
    result = inputs[-1] * taps[-1]
    for back in range(2, len(taps) + 1):
        result = result.addcmul(inputs[-back], taps[-back])
    return (result if bias is None else result + bias).to(inputs[-1].dtype)
