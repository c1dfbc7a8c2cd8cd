"""Activation checkpointing. That of transformers needs training mode, which turns on dropout."""

from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ramet.errors import UsageError


def recompute_activations(model: nn.Module) -> None:
    layers = [
        module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)
    ]
    if not layers:
        raise UsageError(
            "This model marks no layer for activation checkpointing. Set "
            "optim.activation_checkpointing to false."
        )
    for layer in layers:
        layer.forward = _Recomputed(layer)


class _Recomputed:
    """An object and not a closure, so that a copy of the model calls its own layers."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        forward = type(self._layer).forward
        if not torch.is_grad_enabled():
            return forward(self._layer, *arguments, **keywords)
        return checkpoint(forward, self._layer, *arguments, use_reentrant=False, **keywords)
