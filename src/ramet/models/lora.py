"""LoRA adapters, through peft, which is imported only when one is used.

An adapter in training is never merged into its base, so the base stays bit for bit what it was.
"""

import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ramet.config.run import LoraConfig
from ramet.distributed.fsdp import full_tensor
from ramet.errors import EngineError, UsageError, first_line, suggestion
from ramet.models.conversion import separate_matrices
from ramet.models.experts import Adapter, adapter_of, by_expert
from ramet.models.nf4 import Nf4Linear, Nf4Weight
from ramet.models.vision import tower_modules
from ramet.types import ADAPTER_FILE

log = logging.getLogger(__name__)


def read_adapter(name: str) -> Any:
    import peft

    config = peft.PeftConfig.from_pretrained(name)
    if not isinstance(config, peft.LoraConfig):
        raise UsageError(f"{name} is an adapter, but not a LoRA. Merge it into its base first.")
    return config


def add_adapter(model: Any, lora: LoraConfig, seed: int, *, skips_tower: bool = False) -> None:
    """Freezes the model and adds an adapter that at first changes nothing."""
    _inject(model, lora, seed, skips_tower=skips_tower)
    experts = [name for name, _ in model.named_parameters() if ".experts." in name]
    if experts and not lora.targets and not any("lora_" in name for name in experts):
        log.warning("peft does not adapt this model's experts, so they stay frozen.")


def as_peft_model(model: Any, config: Any, seed: int) -> Any:
    """peft's wrapper around this same model, with a new adapter by a `peft.LoraConfig`."""
    import peft

    try:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            return peft.get_peft_model(model, deepcopy(config))
    except ValueError as error:
        raise UsageError(f"peft cannot add this adapter ({first_line(error)}).") from error


def adapter_parameters_per_rank(model: Any, adapter: str, targets: Sequence[str]) -> int:
    """Adds to a model on the meta device the saved adapter, if one is named, or else a new one."""
    with torch.device("meta"):
        if adapter:
            model.add_adapter(read_adapter(adapter))
        else:
            _inject(model, LoraConfig(rank=1, targets=list(targets)), seed=0)
    total = sum(weight.numel() for name, weight in model.named_parameters() if ".lora_" in name)
    return int(total // adapter_settings(model)["rank"])


def _inject(model: Any, lora: LoraConfig, seed: int, *, skips_tower: bool = False) -> None:
    import peft

    # peft also knows the experts' matrices by the names that each has in a model's files.
    stored = separate_matrices(model)
    names = [name for name, _ in model.named_modules()] + stored
    for target in lora.targets:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            matrices = [name for name, m in model.named_modules() if _is_matrix(m)] + stored
            known = {name.rpartition(".")[2] for name in matrices}
            raise UsageError(
                f"lora.targets has {target!r}, which is no layer of the model."
                f"{suggestion(target, known)} It has: {', '.join(sorted(known))}."
            )
    # A Mamba layer reads its output projection's weight itself, and would miss an adapter there.
    is_mamba = re.search("mamba|falcon_h1|nemotron_h", model.config.model_type)
    skipped: Any = ["out_proj"] if is_mamba and not lora.targets else None
    if skips_tower:
        skipped = "|".join([tower_pattern(model), *(rf".*\.{name}" for name in skipped or ())])
    config = peft.LoraConfig(
        r=int(lora.rank),
        lora_alpha=2 * int(lora.rank) if lora.alpha == "auto" else lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=lora.targets or "all-linear",
        exclude_modules=skipped,
        task_type="CAUSAL_LM",
    )
    try:
        with torch.random.fork_rng([]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right by itself.
            torch.manual_seed(seed)
            model.add_adapter(config)
    except ValueError as error:
        raise UsageError(
            f"peft cannot adapt these layers ({first_line(error)}). Name others in lora.targets."
        ) from error


def tower_pattern(model: Any) -> str:
    """Matches the name of each module of a vision tower."""
    tower = tower_modules(model)
    tops = (re.escape(name) for name in tower if name.rpartition(".")[0] not in tower)
    return rf"({'|'.join(tops)})(\..*)?"


def load_adapter(model: Any, lora: LoraConfig, name: str) -> Any:
    """The model with a saved adapter: to be trained further or, for a rank of 0, merged in."""
    import peft

    config = read_adapter(name)
    targets = sorted(config.target_modules or ())  # It may have target_parameters alone.
    saved = {"rank": config.r, "alpha": config.lora_alpha, "targets": targets}
    wanted = {"rank": lora.rank, "alpha": lora.alpha, "targets": sorted(lora.targets)}
    for key, value in wanted.items():
        if lora.rank != 0 and value not in ("auto", [], saved[key]):
            raise UsageError(
                f"lora.{key} is {value}, but {name} is an adapter with {saved[key]}. Leave it "
                "unset to train that adapter further, or set lora.rank to 0 to train all weights."
            )
    config.inference_mode = False
    config.lora_dropout = lora.dropout
    model.add_adapter(config)
    for weight in model.parameters():
        if weight.requires_grad:  # peft gives them the base's type, which would round them.
            weight.data = weight.data.float()
    weights = peft.load_peft_weights(name, "cpu")
    weights = {key.removeprefix("base_model.model."): tensor for key, tensor in weights.items()}
    result: Any = peft.set_peft_model_state_dict(model, weights)
    trained = {key for key, weight in model.named_parameters() if weight.requires_grad}
    if odd := trained.intersection(result.missing_keys) or result.unexpected_keys:
        raise UsageError(
            f"The adapter {name} does not fit its base model, as at {min(odd)}. Check the "
            f"base_model_name_or_path and the targets in its {ADAPTER_FILE}."
        )
    return merge_adapter(model) if lora.rank == 0 else model


def dropout_layers(model: nn.Module) -> nn.ModuleList:
    """The adapted layers that have dropout."""
    return nn.ModuleList(
        layer
        for layer in model.modules()
        if nn.Dropout in map(type, getattr(layer, "lora_dropout", {}).values())
    )


@contextmanager
def adapter_dropout(model: Any, seed: int) -> Iterator[None]:
    """Turns on the adapter's dropout, with masks that a resumed run draws again."""
    layers = dropout_layers(model).train()
    try:
        with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
            torch.manual_seed(seed)
            yield
    finally:
        layers.eval()


def default_targets(kind: str) -> list[str]:
    """The layers that peft adapts in a model of this type, if it is given none."""
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as TARGETS

    if kind not in TARGETS:
        raise UsageError(f"peft has no default layers for a {kind} model. Set target_modules.")
    return list(TARGETS[kind])


def adapter_settings(model: Any) -> dict[str, Any]:
    """What the [lora] settings came to."""
    config = getattr(model, "peft_config", {}).get("default")
    return {"rank": 0} if config is None else {"rank": config.r, "alpha": config.lora_alpha}


def plain_adapter(module: Any) -> Adapter | None:
    """A, B and the scale, if the module computes `base_layer(x) + scale * x @ A.T @ B.T`."""
    if not (hasattr(module, "lora_A") and isinstance(module.base_layer, nn.Linear | Nf4Linear)):
        return None
    if module.lora_variant or module.lora_B["default"].bias is not None:  # Such as DoRA.
        return None
    return adapter_of(module)


def fuse_adapters(model: nn.Module) -> None:
    """peft makes a wide input fp32, and scales and adds a wide result in passes of their own."""
    for module in model.modules():
        if plain_adapter(module):
            module.forward = partial(_adapted, module)


def _adapted(layer: Any, input: Tensor) -> Tensor:
    result: Tensor = layer.base_layer(input)
    if layer.disable_adapters or layer.merged:
        return result
    lora_a, lora_b, scale = adapter_of(layer)
    rows = layer.lora_dropout["default"](input).flatten(0, -2).to(result.dtype)
    thin = rows @ lora_a.to(rows.dtype).T
    return result.flatten(0, -2).addmm(scale * thin, lora_b.to(rows.dtype).T).view_as(result)


def merged_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Every weight, whole and with any adapter added in, one at a time. The model is unchanged."""
    seen: set[int] = set()

    def walk(prefix: str, module: Any) -> Iterator[tuple[str, Tensor]]:
        layer, adapters = module, {}
        while hasattr(layer, "base_layer"):  # Those of experts are nested.
            if not (hasattr(layer, "parameter_name") or plain_adapter(layer)):
                raise EngineError(
                    f"vLLM cannot be given the adapter of {prefix[:-1]}, which is not a plain LoRA "
                    "of a linear layer",
                    "Name other layers in lora.targets, or set rollout.engine to auto.",
                )
            adapters[getattr(layer, "parameter_name", "weight")] = adapter_of(layer)
            layer = layer.base_layer
        named = layer.named_parameters(recurse=False)
        weights = {name: weight for name, weight in named if id(weight) not in seen}
        seen.update(map(id, weights.values()))
        if isinstance(layer, Nf4Linear):
            weights["weight"] = layer.quantized
        else:
            weights |= {name: w for name, w in vars(layer).items() if isinstance(w, Nf4Weight)}
        for name, weight in (weights | {name: getattr(layer, name) for name in adapters}).items():
            is_packed = isinstance(weight, Nf4Weight)
            whole = weight.to(weight.state.dtype) if is_packed else full_tensor(weight.detach())
            if name in adapters:
                whole = _with_adapter(whole, adapters[name], layer)
            yield prefix + name, whole
        for name, child in layer.named_children():
            yield from walk(f"{prefix}{name}.", child)

    return walk("", model)


def _with_adapter(weight: Tensor, adapter: Adapter, layer: Any) -> Tensor:
    """In fp32. The weight is a matrix, or has one for each expert."""
    lora_a, lora_b = (full_tensor(part.detach()).float() for part in adapter[:2])
    if weight.ndim == 2:
        return weight.float().addmm(lora_b, lora_a, alpha=adapter[2])
    down, up = by_expert(lora_a, lora_b, len(weight))
    factors = (down, up) if layer.is_transposed else (up.mT, down.mT)
    return weight.float().baddbmm(*factors, alpha=adapter[2])


def merge_adapter(model: Any) -> Any:
    """The model with its adapter added into its weights, for good."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    ends: list[Any] = [model.get_input_embeddings(), model.get_output_embeddings()]
    adapted = [end.base_layer for end in ends if hasattr(end, "base_layer")]
    if adapted and ends[0].weight is ends[1].weight:  # Merging into one would change the other.
        adapted[0].weight = nn.Parameter(adapted[0].weight.detach().clone())
        model.config.tie_word_embeddings = False
    for name, module in reversed(list(model.named_modules())):  # Those of experts are nested.
        if isinstance(module, BaseTunerLayer):
            module.merge()
            model.set_submodule(name, module.get_base_layer())
    del model.peft_config
    model._hf_peft_config_loaded = False
    return model.requires_grad_(True)


def _is_matrix(module: Any) -> bool:
    return getattr(getattr(module, "weight", None), "ndim", 0) == 2
