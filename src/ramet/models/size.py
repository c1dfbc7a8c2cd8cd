"""What a model's memory and time depend on, counted on one that has no weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from ramet.models.experts import expert_modules, matrix_names
from ramet.models.nf4 import quantizable_layers
from ramet.models.router import config_router_loss, experts_per_token
from ramet.models.vision import tower_weights

WITHOUT_KEYS = ("linear_attention", "conv", "mamba", "recurrent", "mlp", "moe")
"""transformers' types of layer that keep no keys and values."""


@dataclass(frozen=True, slots=True)
class ModelSize:
    """What a run must know of a model before it is loaded."""

    parameters: int
    hidden_size: int
    vocab_size: int
    adapter_rank: int = 0
    """The rank of the adapter that was named, if one was."""
    num_layers: int = 1
    num_heads: int = 1
    attention: tuple[tuple[int, int | None], ...] = ()
    """For each layer with attention, num_kv_heads times head_dim, and any sliding window."""
    state_elements: int = 0
    """How many numbers a sequence carries through a hybrid's convolutions and recurrences."""
    linear_parameters: int = 0
    """How many of the parameters are in the decoder's linear layers."""
    expert_parameters: int = 0
    """How many are in the matrices of experts."""
    active_share: float = 1.0
    """The share of the experts that a token goes to."""
    expert_calls: int = 0
    """How many experts a token goes to, in all the layers."""
    router_loss: float | None = None
    """The weight that its config gives the router loss. None if it has no routers."""
    adapter_parameters_per_rank: int = 0
    in_4_bits: bool = False
    """Whether its files have the linear layers in 4 bits, in which they stay under an adapter."""
    tower_parameters: int = 0
    """How many are outside the language model."""
    tower_width: int = 1
    patch_pixels: int = 1
    """How many pixels the tower reads as one token."""

    @property
    def active_parameters(self) -> int:
        """Those that compute a token."""
        idle = round((1 - self.active_share) * self.expert_parameters)
        return self.parameters - self.tower_parameters - idle

    def kv_elements(self, num_tokens: int) -> int:
        """How many numbers the keys and values of one sequence take."""
        return 2 * sum(dim * min(num_tokens, kept or num_tokens) for dim, kept in self.attention)


def measure(model: Any) -> ModelSize:
    """As far as the architecture says, with an adapter on every linear layer."""
    text = model.config.get_text_config()
    linears = quantizable_layers(model).values()
    hidden_size = model.get_input_embeddings().weight.shape[1]
    layers = expert_modules(model).values()
    matrices = [getattr(experts, name) for experts in layers for name in matrix_names(experts)]
    num_experts = len(matrices[0]) if matrices else 1
    top_k = (experts_per_token(model) if matrices else None) or num_experts
    tower = getattr(model.config, "vision_config", None)
    patch = getattr(tower, "patch_size", 14)
    return ModelSize(
        parameters=model.num_parameters(),
        hidden_size=hidden_size,
        vocab_size=text.vocab_size,
        num_layers=text.num_hidden_layers,
        num_heads=getattr(_layer_config(text, 0), "num_attention_heads", 1),
        attention=tuple(_attention_layers(text, hidden_size)),
        state_elements=sum(map(_state_elements, model.get_decoder().modules())),
        linear_parameters=sum(layer.weight.numel() for layer in linears),
        expert_parameters=sum(weight.numel() for weight in matrices),
        active_share=top_k / num_experts,
        expert_calls=top_k * len(layers),
        router_loss=config_router_loss(model),
        adapter_parameters_per_rank=sum(sum(layer.weight.shape) for layer in linears),
        tower_parameters=sum(weight.numel() for weight in tower_weights(model)),
        tower_width=getattr(tower, "embed_dim", None) or getattr(tower, "hidden_size", hidden_size),
        patch_pixels=math.prod(patch) if isinstance(patch, list | tuple) else patch**2,
    )


def _layer_config(config: Any, index: int) -> Any:
    """Where the layers differ, as Gemma 4's heads do, the model's config refuses to answer."""
    return config.per_layer_config[index] if getattr(config, "is_heterogeneous", False) else config


def _attention_layers(config: Any, hidden_size: int) -> Iterator[tuple[int, int | None]]:
    types = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    for index, kind in enumerate(types or ["sliding_attention"] * config.num_hidden_layers):
        if kind not in WITHOUT_KEYS:
            layer = _layer_config(config, index)
            num_heads = getattr(layer, "num_attention_heads", 1)
            head_dim = getattr(layer, "head_dim", None) or hidden_size // num_heads
            kv_dim = head_dim * (getattr(layer, "num_key_value_heads", None) or num_heads)
            window = getattr(layer, "sliding_window", None) if kind == "sliding_attention" else None
            yield kv_dim, window


def _state_elements(module: Any) -> int:
    if isinstance(module, nn.Conv1d):
        return module.in_channels * (module.kernel_size[0] - 1)
    if hasattr(module, "head_k_dim"):  # A gated delta rule.
        heads = getattr(module, "num_v_heads", None) or module.config.num_attention_heads
        return int(heads * module.head_k_dim * getattr(module, "head_v_dim", module.head_k_dim))
    return int(getattr(module, "ssm_state_size", 0) * getattr(module, "intermediate_size", 0))
