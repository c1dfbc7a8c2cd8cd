"""How a model's decoder layers run: compiled or not, with activation checkpointing or not."""

from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ramet.errors import UsageError
from ramet.kernels.compiled import compiled


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def enable_full_checkpointing(model: nn.Module) -> None:
    """That of transformers needs training mode, which turns on dropout."""
    if not decoder_layers(model):
        raise UsageError(
            "This model marks no layer for activation checkpointing. Set "
            "optim.activation_checkpointing to false."
        )
    for forward in _forwards(model):
        forward.recomputed = True


def compile_layers(model: nn.Module, enabled: bool) -> None:
    """Layers of one kind share their compiled code, so the depth of a model costs nothing."""
    for forward in _forwards(model):
        forward.compiled = enabled


class _Forward:
    """A layer's `forward`. It is no closure, so that a copy of the model calls its own layers."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer
        self.compiled = self.recomputed = False

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        forward = type(self._layer).forward
        if self.compiled and (backend := keywords["ramet_backend"].for_compiled_layer()):
            forward, keywords = compiled(forward), keywords | {"ramet_backend": backend}
        if self.recomputed and torch.is_grad_enabled():
            return checkpoint(forward, self._layer, *arguments, use_reentrant=False, **keywords)
        return forward(self._layer, *arguments, **keywords)


def _forwards(model: nn.Module) -> list[_Forward]:
    forwards = []
    for layer in decoder_layers(model):
        if not isinstance(layer.forward, _Forward):
            layer.forward = _Forward(layer)
        forwards.append(layer.forward)
    return forwards
