"""Finds at load time how a model reads pictures, by comparing with the stock model on two."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ramet.errors import first_line
from ramet.models.attention import IMPLEMENTATION, BothWays, set_attention
from ramet.models.mixers import reference_kernels
from ramet.models.packing import padded_packs
from ramet.models.policy import Policy
from ramet.models.verify import same_logits
from ramet.models.vision import Vision, tower_modules
from ramet.pictures import find_pictures
from ramet.types import Example


@torch.no_grad()
def enable_pictures(policy: Policy, vision: Vision) -> str | None:
    """Returns why it has turned the fast path off, if it has. If all fails, it refuses pictures."""
    model = policy.model
    implementation = model.config.get_text_config()._attn_implementation
    try:
        with _one_tower_layer(model), reference_kernels(model):
            set_attention(model, "eager")
            example, expected = _stock_pass(policy, vision)
            set_attention(model, implementation)
            [(token, _), _] = find_pictures(example.prompt)
            vision.has_axes = vision.features(model, token).offsets is not None
            if policy.fast and _find_both_ways(policy, vision, example, expected):
                return None
            set_attention(model, "eager")
            [pack] = padded_packs([example], 1, policy.device)
            if not same_logits(policy.hidden(pack.inputs), expected):
                raise ArithmeticError("the results differ from the stock model's")
    except Exception as error:  # An unknown architecture can fail in any way.
        vision.refusal = (
            f"ramet cannot give pictures to {model.name_or_path} ({first_line(error)}). Choose "
            "another model."
        )
        set_attention(model, implementation)
        return None
    finally:
        vision.forget()
        vision.num_encoded = 0
    if implementation != IMPLEMENTATION:
        set_attention(model, implementation)
        return None
    policy.fast, policy.attention, policy.mixers = False, [], None
    return "a packed forward pass does not read pictures as the stock model does"


def _stock_pass(policy: Policy, vision: Vision) -> tuple[Example, Tensor]:
    """A prompt with two pictures, and what `Policy.hidden` should make of it."""
    prompt, inputs = vision.processor.trial_prompt(2)
    token_ids = inputs["input_ids"]
    by_token = {name for name, x in inputs.items() if getattr(x, "shape", 0) == token_ids.shape}
    vision.type_arguments = tuple(sorted(by_token - {"input_ids", "attention_mask"}))
    inputs = {k: v.to(policy.device) if isinstance(v, Tensor) else v for k, v in inputs.items()}
    if policy.separate_head:
        states = policy.model.base_model(**inputs, use_cache=False).last_hidden_state
    else:
        states = policy.model(**inputs, use_cache=False).logits
    return Example(prompt, (0,)), states[0]


def _find_both_ways(policy: Policy, vision: Vision, example: Example, expected: Tensor) -> bool:
    for vision.both_ways in get_args(BothWays):
        [pack] = policy.packs([example], 1)
        if same_logits(policy.hidden(pack.inputs), expected):
            return True
    return False


@contextmanager
def _one_tower_layer(model: Any) -> Iterator[None]:
    """To save time, the tower's later layers repeat the result of the first of their kind."""
    modules = tower_modules(model).values()
    layers = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
    first_results: dict[Any, tuple[nn.Module, Any]] = {}

    def forward(layer: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        tensors = (x for x in (*arguments, *keywords.values()) if isinstance(x, Tensor))
        kind = type(layer), next(tensors).shape
        if kind not in first_results or first_results[kind][0] is layer:
            first_results[kind] = layer, type(layer).forward(layer, *arguments, **keywords)
        return first_results[kind][1]

    for layer in layers:
        layer.forward = partial(forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
