"""A convolution and a recurrence, one sequence and one token at a time, and inputs for them."""

import torch
from torch.nn import functional

from ramet.kernels.recurrent import ScanInputs
from ramet.models.recurrent import ConvShape, Mixers, ScanShape

HEADS, KEY_DIM, VALUE_DIM, CHANNELS, WIDTH = 2, 4, 6, 5, 4


def make_mixers(is_delta_rule, **kernels):
    calls = ConvShape(CHANNELS, WIDTH), ScanShape(HEADS, HEADS, KEY_DIM, VALUE_DIM, is_delta_rule)
    return Mixers(calls, **kernels)


def random_scan_inputs(num_tokens, is_delta_rule):
    """The states decay so slowly that a sequence's first token reaches its last."""
    query, key = functional.normalize(torch.randn(2, num_tokens, HEADS, KEY_DIM), dim=-1)
    beta = 0.2 * torch.rand(num_tokens, HEADS) if is_delta_rule else None
    value, log_decay = torch.randn(num_tokens, HEADS, VALUE_DIM), torch.rand(num_tokens, HEADS)
    return ScanInputs(query, key, value, -0.03 * log_decay, beta)


def at(inputs, tokens):
    return ScanInputs(*(None if tensor is None else tensor[tokens] for tensor in inputs))


def naive_scan(inputs, state=None):
    """The outputs, and the last state as [heads, key_dim, value_dim]."""
    query, key, value, log_decay, beta = inputs
    if state is None:
        state = torch.zeros(*key.shape[1:], value.shape[2])
    outputs = []
    for t in range(len(query)):
        state = state * log_decay[t, :, None, None].exp()
        new = value[t]
        if beta is not None:
            new = beta[t, :, None] * (new - torch.einsum("hk,hkv->hv", key[t], state))
        state = state + torch.einsum("hk,hv->hkv", key[t], new)
        outputs.append(torch.einsum("hk,hkv->hv", query[t], state))
    return torch.stack(outputs), state


def naive_convolution(input, weight, bias):
    padded = functional.pad(input.T, (weight.shape[1] - 1, 0))
    return functional.conv1d(padded, weight[:, None], bias, groups=len(weight)).T
