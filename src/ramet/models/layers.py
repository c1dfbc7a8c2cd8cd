"""How decoder layers run: compiled or not, with full or selective activation checkpointing.

More than half of what a layer saves for the backward pass is one element-wise step away from
something else that it saves. Selective checkpointing saves the step in place of the tensor.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ramet.errors import UsageError
from ramet.kernels.compiled import compiled

CHEAP = {Tensor.mul, Tensor.index_select, functional.silu, functional.gelu}
MAX_DEPTH = 2
"""The most steps in a row that are made again, which bounds the time and the inputs kept."""


def has_other_media(config: Any) -> bool:
    """Whether it describes more than a language model, such as a vision tower too."""
    return config.get_text_config() is not config


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    """Those of the language model, and not of a vision tower."""
    stock: Any = next((module for module in model.modules() if hasattr(module, "config")), None)
    has_tower = stock is not None and has_other_media(stock.config)
    return _layers(stock.get_decoder() if has_tower else model)


def _layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def enable_full_checkpointing(model: nn.Module) -> None:
    """Recomputes each layer in the backward pass. transformers' own would turn on dropout."""
    if not decoder_layers(model):
        raise UsageError(
            "This model marks no layer for activation checkpointing. Set "
            "optim.activation_checkpointing to false."
        )
    for forward in _forwards(_layers(model)):
        forward.recomputed = True


def compile_layers(model: nn.Module, enabled: bool) -> None:
    """Layers of one kind share their compiled code, so the depth of a model costs nothing."""
    for forward in _forwards(decoder_layers(model)):
        forward.compiled = enabled


def note_calls(model: nn.Module, calls: list[tuple[int, int]]) -> None:
    """Tells each layer of a hybrid how often it calls attention, and how often a mixer."""
    for forward, (num_attention_calls, num_mixer_calls) in zip(
        _forwards(decoder_layers(model)), calls, strict=True
    ):
        forward.attends, forward.num_mixer_calls = num_attention_calls > 0, num_mixer_calls


class _Forward:
    """A layer's `forward`. It is no closure, so that a copy of the model calls its own layers."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer
        self.compiled = self.recomputed = False
        self.attends, self.num_mixer_calls = True, 0

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        forward = type(self._layer).forward
        if self.compiled:
            backends = self._layer_backends(keywords)
            keywords |= {name: backend for name, backend in backends.items() if backend}
            if all(backends.values()):
                forward = compiled(forward)
        if self.recomputed and torch.is_grad_enabled():
            return checkpoint(forward, self._layer, *arguments, use_reentrant=False, **keywords)
        return forward(self._layer, *arguments, **keywords)

    def _layer_backends(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """This layer's part of each backend that it calls, or None where that is not compiled."""
        backends = {}
        if self.attends:
            backends["ramet_backend"] = keywords["ramet_backend"].for_compiled_layer()
        if self.num_mixer_calls:
            backends["ramet_mixer"] = keywords["ramet_mixer"].for_compiled_layer(
                self.num_mixer_calls
            )
        return backends


def _forwards(layers: list[nn.Module]) -> list[_Forward]:
    forwards = []
    for layer in layers:
        if not isinstance(layer.forward, _Forward):
            layer.forward = _Forward(layer)
        forwards.append(layer.forward)
    return forwards


class _Saved:
    """A tensor, or how to make it. Like autograd, it refuses one that was changed in place."""

    def __init__(self, tensor: Tensor) -> None:
        base = tensor if tensor._base is None else tensor._base
        self.recipe: _Recipe | None = None if base._version else vars(base).get("ramet_recipe")
        self._tensor = tensor.detach() if self.recipe is None else None
        self._version = tensor._version
        if self.recipe is not None:
            self._view = (tensor.shape, tensor.stride(), tensor.storage_offset())

    def tensor(self) -> Tensor:
        if self.recipe is not None:
            return self.recipe.make().as_strided(*self._view)
        assert self._tensor is not None
        if self._tensor._version != self._version:
            raise RuntimeError("a tensor that the backward pass needs was changed in place")
        return self._tensor


class _Recipe:
    def __init__(self, function: Callable[..., Tensor], arguments: Any, keywords: Any) -> None:
        self._function, self._keywords = function, keywords
        self._arguments = [_Saved(x) if isinstance(x, Tensor) else x for x in arguments]
        inner = (x.recipe.depth for x in self._arguments if isinstance(x, _Saved) and x.recipe)
        self.depth: int = 1 + max(inner, default=0)

    def make(self) -> Tensor:
        arguments = (x.tensor() if isinstance(x, _Saved) else x for x in self._arguments)
        return self._function(*arguments, **self._keywords)


class _Noting(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function in CHEAP and result.requires_grad:
            recipe = _Recipe(function, args, kwargs or {})
            if recipe.depth <= MAX_DEPTH:
                result.ramet_recipe = recipe
        return result


@contextmanager
def selective_checkpointing(enabled: bool = True) -> Iterator[None]:
    if not enabled:
        yield
        return
    with _Noting(), torch.autograd.graph.saved_tensors_hooks(_Saved, _Saved.tensor):
        yield
