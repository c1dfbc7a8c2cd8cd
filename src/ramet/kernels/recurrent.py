"""A linear recurrence and a short convolution, over packs and for one token a row.

Gated DeltaNet and Mamba-2 are one recurrence. Each head has a state S of [value_dim, key_dim]:

    S = exp(log_decay) * S
    S = S + outer(update, key)
    output = S @ query

Mamba-2's update is the value. DeltaNet's is `beta * (value - S @ key)`.
"""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class ScanInputs(NamedTuple):
    """Each is [tokens, heads, ...]."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    beta: Tensor | None
    """None for Mamba-2."""


def step(inputs: ScanInputs, states: Tensor, seats: Tensor) -> Tensor:
    """Reads one token for each of these seats, whose states change in place."""
    query, key = inputs.query.float()[:, :, None], inputs.key.float()[:, :, None]
    state = states[seats] * inputs.log_decay.exp()[..., None, None]
    update = inputs.value.float()
    if inputs.beta is not None:
        update = inputs.beta[..., None] * (update - (state * key).sum(-1))
    state = state + update[..., None] * key
    states[seats] = state
    return (state * query).sum(-1).to(inputs.value.dtype)


def scan_padded(
    inputs: ScanInputs, is_real: Tensor, state: Tensor | None, *, keeps_state: bool
) -> tuple[Tensor, Tensor | None]:
    """The outputs and last states of short sequences, by matmuls that are quadratic in the length.

    The tokens are rows, padded on the right as `is_real` says. No state stands for zeros.
    """

    def by_head(tensor: Tensor) -> Tensor:
        rows = tensor.view(*is_real.shape, *tensor.shape[1:]).transpose(1, 2)
        return rows.to(torch.float32).contiguous()

    query, key, update = map(by_head, inputs[:3])
    is_real_by_head = is_real[:, None]
    so_far = (by_head(inputs.log_decay) * is_real_by_head).cumsum(-1)
    # Masked before `exp`, or what lies above the diagonal would overflow.
    between = (so_far[..., :, None] - so_far[..., None, :]).tril().exp().tril()
    since_start = so_far.exp()[..., None]
    if inputs.beta is not None:
        # A token's update depends on those before it, which makes a triangular system.
        beta = by_head(inputs.beta)
        system = beta[..., None] * between * (key @ key.mT)
        solved = torch.linalg.solve_triangular(
            system, torch.diag_embed(beta), upper=False, unitriangular=True
        )
        update = solved @ (update if state is None else update - since_start * (key @ state.mT))
    output = (between * (query @ key.mT)) @ update
    if state is not None:
        output = output + since_start * (query @ state.mT)
    output = output.transpose(1, 2).flatten(0, 1).to(inputs.value.dtype)
    if not keeps_state:
        return output, None
    added = (update * (between[..., -1, :] * is_real_by_head)[..., None]).mT @ key
    return output, added if state is None else added + since_start[..., -1:, :] * state


def scan_varlen(
    inputs: ScanInputs, lengths: list[int], state: Tensor | None, *, keeps_state: bool
) -> tuple[Tensor, Tensor | None]:
    """The same by flash-linear-attention, for sequences of any lengths that follow one another."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.simple_gla import chunk_simple_gla

    dtype, starts = inputs.value.dtype, torch.tensor([0, *accumulate(lengths)])
    query, key, value = (tensor[None].to(dtype) for tensor in inputs[:3])
    options = {
        "g": inputs.log_decay[None],
        "scale": 1.0,
        "initial_state": None if state is None else state.mT.contiguous(),
        "output_final_state": keeps_state,
        "cu_seqlens": starts.to(value.device, non_blocking=True),
        "cu_seqlens_cpu": starts,
    }
    if inputs.beta is None:
        output, last = chunk_simple_gla(query, key, value, **options)
    else:
        output, last = chunk_gated_delta_rule(query, key, value, beta=inputs.beta[None], **options)
    return output[0], last.mT if keeps_state else None


def convolve_row(input: Tensor, weight: Tensor, bias: Tensor | None, kernel: str) -> Tensor:
    """A causal convolution of [tokens, channels] by [channels, width], each channel by itself."""
    if kernel == "causal_conv1d":
        from causal_conv1d import causal_conv1d_fn

        result: Tensor = causal_conv1d_fn(input.contiguous().T[None], weight, bias)
        return result[0].T
    padded = functional.pad(input, (0, 0, weight.shape[1] - 1, 0))
    shifted = [padded[start : start + len(input)] for start in range(weight.shape[1])]
    return convolve_windows(shifted, weight, bias)


def convolve_windows(inputs: list[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
    """The convolution at some tokens, from the inputs up to each of them, the oldest first."""
    taps = weight.float().T.contiguous()
    result = inputs[-1] * taps[-1]
    for back in range(2, len(taps) + 1):
        result = result.addcmul(inputs[-back], taps[-back])
    return (result if bias is None else result + bias).to(inputs[-1].dtype)
