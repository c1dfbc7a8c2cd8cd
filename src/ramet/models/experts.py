"""The experts of a mixture, as grouped products in the run's precision.

Autocast does not reach transformers' grouped product, which computes in its weight's type. So ramet
registers an implementation around that product, which also takes adapters and 4-bit weights.
"""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ramet.errors import first_line
from ramet.models.grouped import grouped_matmul
from ramet.models.selection import require_close

log = logging.getLogger(__name__)

IMPLEMENTATION = "ramet"
RANK_MULTIPLE = 8
"""On a GPU, a grouped product needs rows that are a multiple of 16 bytes long."""

Adapter = tuple[Tensor, Tensor, float]
"""A and B as peft stores them, and the scale."""


def expert_modules(model: nn.Module) -> dict[str, Any]:
    """By name, the modules that hold a layer's experts in transformers' common form."""
    return {name: m for name, m in model.named_modules() if hasattr(type(m), "_apply_gate")}


def matrix_names(experts: Any) -> tuple[str, str]:
    """The attributes of the two weights, each of which has a matrix for every expert."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


@torch.no_grad()
def use_grouped_experts(model: Any) -> None:
    """Turns on ramet's implementation, if it gives the results of the model's own code."""
    if not (modules := expert_modules(model)):
        return
    tokens = torch.arange(8, device=model.device)[None]
    try:
        model.set_experts_implementation("eager")
        expected = model(input_ids=tokens, use_cache=False).logits
        model.set_experts_implementation(IMPLEMENTATION)
        require_close([model(input_ids=tokens, use_cache=False).logits], [expected], 1e-3)
    except Exception as error:  # An unknown architecture can fail in any way.
        model.set_experts_implementation("eager")
        log.warning(f"The experts run on transformers' slower code ({first_line(error)}).")
        return
    for module in model.modules():
        if hasattr(module, "parameter_name"):  # peft's wrapper for an adapter on a bare weight.
            of_experts = module.get_base_layer() in modules.values()
            module.forward = partial(_pass_adapter if of_experts else _add_adapter, module)


def has_grouped_experts(experts: Any) -> bool:
    return bool(experts.config._experts_implementation == IMPLEMENTATION)


def _forward(
    experts: Any,
    hidden: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    adapters: Mapping[str, Adapter] | None = None,
) -> Tensor:
    """No shape depends on the routing, so it can be compiled, and be part of a CUDA graph."""
    device = hidden.device.type
    is_mixed = not hidden.is_meta and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if is_mixed else hidden.dtype
    # There is a row for each token and each of its experts, and the rows are sorted by expert.
    num_tokens, top_k = top_k_index.shape
    chosen, order = top_k_index.flatten().sort(stable=True)
    every = torch.arange(experts.num_experts, device=hidden.device)
    ends = torch.searchsorted(chosen, every, right=True, out_int32=True)

    def project(name: str, rows: Tensor) -> Tensor:
        weight = getattr(experts, name)
        result = grouped_matmul(rows, weight, ends, is_transposed=experts.is_transposed)
        if experts.has_bias:
            result = result + getattr(experts, f"{name}_bias").to(dtype).index_select(0, chosen)
        if adapters and name in adapters:
            result = result + _adapter_matmul(rows, adapters[name], ends)
        return result

    up, down = matrix_names(experts)
    rows = project(up, hidden.to(dtype).index_select(0, order // top_k))
    rows = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    rows = project(down, rows.to(dtype))
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, chosen)
    by_token = rows.index_select(0, order.argsort()).view(num_tokens, top_k, -1)
    return (by_token * top_k_weights.to(by_token.dtype)[..., None]).sum(1).to(hidden.dtype)


def _adapter_matmul(rows: Tensor, adapter: Adapter, ends: Tensor) -> Tensor:
    """Two thin products. peft would add the adapter into a copy of every expert at each call."""
    lora_a, lora_b, scale = adapter
    down, up = by_expert(lora_a, scale * lora_b, len(ends))
    missing = -up.shape[1] % RANK_MULTIPLE
    down = pad(down.to(rows.dtype), (0, missing)).contiguous()
    up = pad(up.to(rows.dtype), (0, 0, 0, missing)).contiguous()
    thin = grouped_matmul(rows, down, ends, is_transposed=True)
    return grouped_matmul(thin, up, ends, is_transposed=True)


def by_expert(lora_a: Tensor, lora_b: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """[experts, inputs, rank] and [experts, rank, outputs], from peft's two matrices for all."""
    down = lora_a.view(num_experts, -1, lora_a.shape[1]).mT
    return down, lora_b.view(len(lora_b), -1, num_experts).permute(2, 1, 0)


def adapter_of(wrapper: Any) -> Adapter:
    lora_a, lora_b = wrapper.lora_A["default"], wrapper.lora_B["default"]
    return lora_a.weight, lora_b.weight, wrapper.scaling["default"]


def _pass_adapter(
    wrapper: Any, *arguments: Any, adapters: Mapping[str, Adapter] | None = None, **keywords: Any
) -> Any:
    """The wrappers of a layer's two weights are nested, and each adds its adapter on the way in."""
    adapters = {**(adapters or {}), wrapper.parameter_name: adapter_of(wrapper)}
    return wrapper.base_layer(*arguments, adapters=adapters, **keywords)


def _add_adapter(wrapper: Any, *arguments: Any, **keywords: Any) -> Any:
    """For a router's small weight. peft's own way to replace it cannot be compiled."""
    lora_a, lora_b, scale = adapter_of(wrapper)
    weight = wrapper.get_param()
    adapted = {wrapper.parameter_name: weight + (scale * lora_b @ lora_a).to(weight.dtype)}
    return torch.func.functional_call(wrapper.base_layer, adapted, arguments, keywords)


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _forward)
