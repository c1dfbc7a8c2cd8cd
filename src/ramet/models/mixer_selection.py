"""Which kernels a hybrid's packs run on. A library's is compared with torch's before it is used."""

import logging
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn import functional

from ramet.kernels.recurrent import ScanInputs
from ramet.models.recurrent import ConvShape, Mixers, ScanShape, TreeMixer
from ramet.models.selection import TOLERANCES, kernel_passes, random_tensors, require_close

log = logging.getLogger(__name__)

LIBRARY_DEVICE = "cuda"
DEPTHS = [*range(110), *range(80, 150)]
"""A prompt of 80 tokens, with responses of 30 and 70."""


def select_mixer_kernels(mixers: Mixers, device: torch.device, dtype: torch.dtype) -> Mixers:
    if device.type != LIBRARY_DEVICE:
        return mixers
    convolutions = {call for call in mixers.calls if isinstance(call, ConvShape)}
    scans = {call for call in mixers.calls if isinstance(call, ScanShape)}
    if find_spec("causal_conv1d"):
        compare = partial(_compare, {"conv_kernel": "causal_conv1d"})
        if kernel_passes("causal-conv1d", compare, convolutions, device, dtype):
            mixers = replace(mixers, conv_kernel="causal_conv1d")
    if scans and not find_spec("fla"):
        log.info("This model trains faster with the package flash-linear-attention installed.")
    elif scans:
        compare = partial(_compare, {"scan_kernel": "fla"})
        if kernel_passes("flash-linear-attention", compare, scans, device, dtype):
            mixers = replace(mixers, scan_kernel="fla")
    return mixers


def _compare(
    kernels: dict[str, str], call: ConvShape | ScanShape, device: torch.device, dtype: torch.dtype
) -> None:
    """The outputs over a small tree, and the gradients."""
    inputs = [tensor.requires_grad_() for tensor in _inputs(call, device, dtype)]

    def results(mixers: Mixers) -> list[Tensor]:
        tree = TreeMixer(DEPTHS, mixers, device)
        if isinstance(call, ConvShape):
            output = tree.convolve(inputs[0], inputs[1], None)
        else:
            output = tree.scan(ScanInputs(*inputs))
        return [output.detach(), *torch.autograd.grad(output.float().square().sum(), inputs)]

    require_close(results(Mixers((call,), **kernels)), results(Mixers((call,))), TOLERANCES[dtype])


def _inputs(call: ConvShape | ScanShape, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    size = len(DEPTHS)
    if isinstance(call, ConvShape):
        return random_tensors(device, dtype, (size, call.channels), (call.channels, call.width))
    keys, values = (size, call.num_key_heads, call.key_dim), (size, call.num_heads, call.value_dim)
    query, key, value, gates = random_tensors(device, dtype, keys, keys, values, (2, *values[:2]))
    forgotten, beta = gates.float().sigmoid()
    query, key = functional.normalize(query, dim=-1), functional.normalize(key, dim=-1)
    return [query, key, value, -0.1 * forgotten, *([beta.clone()] if call.is_delta_rule else [])]
