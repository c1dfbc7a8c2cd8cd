"""The hook into transformers for a hybrid's convolutions and recurrences.

Its models call three kernel functions, and pass them the keyword arguments of the forward pass.
Each is replaced by one that turns to `ramet_mixer` if that is among them, and else does as before.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from ramet.kernels.recurrent import ScanInputs

L2_NORM_EPS = 1e-6


class MixerBackend(Protocol):
    """Mixes a flat row of tokens for one forward pass. Only it knows which token follows which."""

    def convolve(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The input and the result are [tokens, channels], and the weight [channels, width]."""
        ...

    def scan(self, inputs: ScanInputs) -> Tensor:
        """The result has the shape of the values."""
        ...

    def for_compiled_layer(self, num_calls: int) -> "MixerBackend | None":
        """What the next layer needs for so many calls. None has the layer run eagerly."""
        ...


def _convolve(
    mixer: MixerBackend,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **_: Any,
) -> Tensor:
    result = mixer.convolve(input.squeeze(0).T, weight, bias)
    if activation is not None:
        result = functional.silu(result) if activation == "silu" else ACT2FN[activation](result)
    return result.T[None]


def _gated_delta_rule(
    mixer: MixerBackend,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value, g, beta = (x.squeeze(0) for x in (query, key, value, g, beta))
    if use_qk_l2norm_in_kernel:
        query, key = _normalized(query), _normalized(key)
    query, key = (query * query.shape[-1] ** -0.5).to(value.dtype), key.to(value.dtype)
    return mixer.scan(ScanInputs(query, key, value, g.float(), beta.float()))[None], None


def _mamba2_scan(
    mixer: MixerBackend,
    input: Tensor,
    time_step: Tensor,
    rate: Tensor,
    key: Tensor,
    query: Tensor,
    *,
    D: Tensor,  # noqa: N803 (transformers' name for the skip connection's weight)
    dt_bias: Tensor,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    **_: Any,
) -> Tensor:
    input, time_step, key, query = (x.squeeze(0) for x in (input, time_step, key, query))
    time_step = functional.softplus(time_step.float() + dt_bias).clamp(*dt_limit)
    value = (input * time_step[..., None]).to(input.dtype)
    output = mixer.scan(ScanInputs(query, key, value, rate * time_step))
    return (output.float() + D[:, None] * input)[None]


def _normalized(vectors: Tensor) -> Tensor:
    norms = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True, dtype=torch.float32)
    scaled: Tensor = vectors * (norms.square() + L2_NORM_EPS).rsqrt()
    return scaled


SERVED: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolve,
    "torch_chunk_gated_delta_rule": _gated_delta_rule,
    "mamba2_chunk_scan": _mamba2_scan,
}


class _Hook:
    """Stands in for one kernel function of one of transformers' modeling files."""

    def __init__(self, stock: Callable[..., Any], served: Callable[..., Any]) -> None:
        self.stock, self._served = stock, served

    def __call__(self, *arguments: Any, ramet_mixer: Any = None, **keywords: Any) -> Any:
        if ramet_mixer is None:
            return self.stock(*arguments, **keywords)
        return self._served(ramet_mixer, *arguments, **keywords)


def install_hooks(model: nn.Module) -> list[_Hook]:
    """Hooks the files that define this model's modules, and returns all the hooks in them."""
    hooks = []
    for file in {type(module).__module__ for module in model.modules()}:
        functions = vars(sys.modules[file])
        for name in SERVED.keys() & functions.keys():
            if not isinstance(functions[name], _Hook):
                functions[name] = _Hook(functions[name], SERVED[name])
            hooks.append(functions[name])
    return hooks


@contextmanager
def reference_kernels(model: nn.Module) -> Iterator[None]:
    """Has the stock model use its plain torch functions. A library's round too much to compare."""
    hooks = install_hooks(model)
    chosen = [hook.stock for hook in hooks]
    for hook in hooks:
        if isinstance(hook.stock, nn.Module):  # The package `kernels` has wrapped it once more.
            hook.stock = inspect.getclosurevars(hook.stock.forward).nonlocals.get(
                "func", hook.stock
            )
        hook.stock = inspect.unwrap(hook.stock)
    try:
        yield
    finally:
        for hook, stock in zip(hooks, chosen, strict=True):
            hook.stock = stock
