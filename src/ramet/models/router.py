"""The routers of a mixture of experts: their logits in a pass, and the loss that balances them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ramet.models.experts import expert_modules
from ramet.models.layers import decoder_layers
from ramet.models.packing import Pack

TOP_K_NAMES = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "top_k")
"""What transformers' configs and routers call the number of experts that a token goes to."""
MAX_OWN_ROUTER_LOSS = 0.02
"""Mixtral's weight. Most configs have 0.001, and GPT-OSS's has 0.9."""


class _Latest:
    """The logits of the router that ran last. Setting them is all that a compiled layer does."""

    logits: Tensor | None = None


_latest = _Latest()


def routers(model: Any) -> list[nn.Module]:
    """The modules whose first output transformers reports as a layer's router logits."""
    recorders = expert_modules(model) and model.get_decoder()._can_record_outputs
    recorder: Any = (recorders or {}).get("router_logits")
    if getattr(recorder, "index", None) != 0:
        return []
    return [module for module in model.modules() if isinstance(module, recorder.target_class)]


def experts_per_token(model: Any) -> int | None:
    owners = [*routers(model)[:1], model.config.get_text_config()]
    values = (vars(owner).get(name) for owner in owners for name in TOP_K_NAMES)
    return next((value for value in values if isinstance(value, int)), None)


def config_router_loss(model: Any) -> float | None:
    """That loss's weight in the model's config, up to a limit. None if it cannot be computed."""
    if not (routers(model) and experts_per_token(model)):
        return None
    weight = getattr(model.config.get_text_config(), "router_aux_loss_coef", None) or 0
    return min(float(weight), MAX_OWN_ROUTER_LOSS)


def watch_routers(model: Any) -> None:
    """It is done to every copy of a model, so that all share their compiled code."""
    for router in routers(model):
        router.forward = partial(_route, router)


def _route(router: Any, *arguments: Any, **keywords: Any) -> Any:
    outputs = type(router).forward(router, *arguments, **keywords)
    if torch.is_grad_enabled():
        _latest.logits = outputs[0] if isinstance(outputs, tuple) else outputs
    return outputs


def forget_routing() -> None:
    """After a backward pass, in which a layer that is computed again leaves its logits behind."""
    _latest.logits = None


@contextmanager
def router_logits(model: nn.Module) -> Iterator[list[Tensor]]:
    """Collects, from a forward pass with gradients, [tokens, experts] for each routed layer."""
    layers: list[Tensor] = []

    def collect(*_: Any) -> None:
        if _latest.logits is not None:
            layers.append(_latest.logits.flatten(0, -2))
        forget_routing()

    forget_routing()
    with ExitStack() as hooks:
        for layer in decoder_layers(model):
            hooks.enter_context(layer.register_forward_hook(collect))
        yield layers


def balance_losses(model: Any, logits: Sequence[Tensor], pack: Pack) -> Tensor:
    """[members, tokens]. Each response's mean is transformers' load-balancing loss for it alone.

    That is the number of experts times the sum, over them, of how often an expert is chosen times
    its mean probability. Both are means over the layers, and the tokens that predict the response.
    """
    probabilities = torch.stack(list(logits)).index_select(1, pack.sources).float().softmax(-1)
    likeliest = probabilities.topk(experts_per_token(model) or 0).indices
    chosen = torch.zeros_like(probabilities).scatter_(-1, likeliest, 1.0)
    counts = pack.padded(chosen.mean(0)).sum(1, keepdim=True)
    frequencies = counts / pack.mask.sum(1).clamp(min=1)[:, None, None]
    return probabilities.shape[-1] * (pack.padded(probabilities.mean(0)) * frequencies).sum(-1)
