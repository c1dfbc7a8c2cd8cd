"""Writes models that stock transformers can load: a run's policy, or one that is in memory."""

import copy
import filecmp
import hashlib
import json
import logging
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig

from ramet.config.run import LoraConfig, VisionConfig
from ramet.errors import UsageError
from ramet.models.loading import (
    NO_VISION,
    freeze_tower,
    match_stored,
    no_progress_bars,
    processor_files,
    read_architecture,
)
from ramet.models.lora import add_adapter
from ramet.models.policy import copy_into
from ramet.models.processor import Processor
from ramet.models.quantized import take_quantization
from ramet.models.vision import tower_weights
from ramet.models.weights import BaseWeights
from ramet.types import ADAPTER_FILE

log = logging.getLogger(__name__)

_INCIDENTAL = ("dtype", "transformers_version", "architectures", "use_cache", "pad_token_id")
"""Keys of a model's config in which it may differ from its files and still be the same model."""


def save_model(
    model: Any,
    tokenizer: Any,
    usage: Mapping[str, Any],
    path: Path,
    processor: Processor | None = None,
    frozen: BaseWeights | None = None,
) -> None:
    """`usage` has the `chat_template` and `generation` settings that replace the model's own.

    `frozen` are weights to save as their files have them, in place of the model's rounded ones.
    """
    if processor:  # First, since the tokenizer's files and template then replace its own.
        processor.stock.save_pretrained(path)
    elif tower_weights(model):  # It was given no pictures, and can still read them.
        path.mkdir(parents=True, exist_ok=True)
        for file in processor_files(model.name_or_path):
            shutil.copyfile(file, path / Path(file).name)
    exact = frozen.read_all() if frozen else {}
    generation: Any = GenerationConfig
    model.generation_config = generation(
        do_sample=True,
        bos_token_id=tokenizer.bos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        **usage["generation"],
    )
    original, tokenizer.chat_template = tokenizer.chat_template, usage["chat_template"] or None
    try:
        with no_progress_bars():
            model.save_pretrained(path, state_dict=model.state_dict() | exact if exact else None)
        model.generation_config.save_pretrained(path)  # transformers leaves out an adapter's.
        tokenizer.save_pretrained(path)
    finally:
        tokenizer.chat_template = original


def load_stock_model(
    name: str,
    lora: LoraConfig,
    trained: dict[str, Tensor] | None,
    *,
    trusted: bool,
    vision: VisionConfig = NO_VISION,
) -> Any:
    """Loads transformers' own model, in fp32 on the CPU, with a checkpoint's `trained` weights."""
    architecture = read_architecture(name, trusted=trusted, whole=vision.is_on())
    freezes_tower = architecture.is_whole and vision.tower != "trained"
    model = architecture.load(torch.float32, lora)
    if not architecture.adapter and lora.rank not in ("auto", 0):
        add_adapter(model, lora, seed=0, skips_tower=freezes_tower)
    elif freezes_tower and not getattr(model, "peft_config", None):
        freeze_tower(model)
    if trained is not None:
        copy_into({k: p.detach() for k, p in model.named_parameters() if p.requires_grad}, trained)
    return model.eval()


def load_into(model: Any, trained: Any) -> Any:
    """Gives a model in memory the weights of `trained`, and its adapter if it has none.

    With a new adapter, the result is peft's wrapper around that same model. It is `trained` itself
    if the model cannot hold those weights, as it is quantised or has the language model inside.
    """
    adapter = getattr(trained, "peft_config", {}).get("default")
    is_packed = getattr(model, "is_quantized", False) and not adapter
    if is_packed or model.config.model_type != trained.config.model_type:
        return trained
    if adapter and not getattr(model, "peft_config", None):
        import peft

        model = peft.get_peft_model(model, replace(adapter, base_model_name_or_path=None))
    weights = dict(_inside_peft(model).named_parameters())
    with torch.no_grad():
        for name, weight in trained.named_parameters():
            if weight.requires_grad:
                weights[name].copy_(weight)
    return model


def locate_model(model: Any, root: Path) -> str:
    """A name under which a model in memory can be loaded: its own, or else a new folder in `root`.

    Other processes and a resume need it as files, and an adapter needs its base there for good.
    """
    base = _inside_peft(model)
    is_quantized = bool(take_quantization("The model in memory", copy.deepcopy(base.config)))
    has_adapter = bool(getattr(model, "peft_config", None))
    if has_adapter and base is model and not getattr(model, "_hf_peft_config_loaded", False):
        raise UsageError(
            "peft has put an adapter into this model, as an earlier run with peft_config does. "
            "Load the model again to start anew, or give the PeftModel, such as trainer.model."
        )
    adapted = (layer for layer in model.modules() if hasattr(layer, "lora_A"))
    if any(layer.merged or layer.active_adapters != ["default"] for layer in adapted):
        raise UsageError("The model's one active adapter must be named `default`, and unmerged.")
    frozen = [name for name, weight in model.named_parameters() if not weight.requires_grad]
    is_usual = len(frozen) in (0, len(list(model.parameters()))) or has_frozen_tower(base)
    if not (has_adapter or is_quantized or is_usual):
        raise UsageError(
            f"{frozen[0]} is frozen, and ramet trains all the weights, the language model alone or "
            "an adapter. Call model.requires_grad_(True), and for an adapter on some layers set "
            "lora.targets."
        )
    name = Path(base.name_or_path).name or base.config.model_type
    weights = _base_weights(base)
    place = base.name_or_path
    if not (place and _is_unchanged(base, weights)):
        log.info("The model differs from its files, or has none, so it is stored in %s.", root)
        place = _store(root, name, lambda folder: _write_base(base, weights, folder))
    if not has_adapter:
        return str(place)
    return _store(root, name, lambda folder: _write_adapter(model, place, folder))


def has_frozen_tower(model: Any) -> bool:
    """Whether all that is outside its language model is frozen, and nothing else is."""
    frozen = {weight for weight in model.parameters() if not weight.requires_grad}
    return bool(frozen) and frozen == set(tower_weights(model))


def locate_tokenizer(tokenizer: Any, root: Path) -> str:
    return _store(root, "tokenizer", tokenizer.save_pretrained)


@contextmanager
def off_the_gpu(model: Any) -> Iterator[None]:
    """The run has a copy of its own, so the caller's model waits in main memory."""
    devices = {weight.device for weight in model.parameters()}
    device = devices.pop()
    moves = device.type == "cuda" and not devices
    if moves:
        model.to("cpu")
        torch.cuda.empty_cache()
    try:
        yield
    finally:
        if moves:
            model.to(device)


def _inside_peft(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _base_weights(model: Any) -> dict[str, Tensor]:
    """The weights and any scales, named as without an adapter, and tied ones once."""
    every = dict(model.named_parameters(remove_duplicate=False))
    repeated = every.keys() - dict(model.named_parameters()).keys()
    return {
        re.sub(r"\.(base_layer|original_module|token_adapter)", "", name): tensor
        for name, tensor in model.state_dict().items()
        if name not in repeated and not re.search(r"\.(lora_|modules_to_save|trainable_tok)", name)
    }


def _is_unchanged(model: Any, weights: Mapping[str, Tensor]) -> bool:
    try:
        architecture = read_architecture(
            model.name_or_path, trusted=False, whole=bool(tower_weights(model))
        )
        empty, files = architecture.open()
    except (UsageError, OSError):
        return False
    stored = match_stored(empty, files)
    if architecture.adapter or stored is None or stored.keys() != weights.keys():
        return False
    ours, theirs = (
        {key: value for key, value in config.to_diff_dict().items() if key not in _INCIDENTAL}
        for config in (model.config, empty.config)
    )
    same = (torch.equal(stored[key][...].to(w.dtype), w.cpu()) for key, w in weights.items())
    return ours == theirs and all(same)


def _write_base(model: Any, weights: Mapping[str, Tensor], folder: Path) -> None:
    model.config.save_pretrained(folder)
    GenerationConfig(eos_token_id=model.generation_config.eos_token_id).save_pretrained(folder)  # type: ignore[no-untyped-call]
    whole = {name: weight.contiguous() for name, weight in weights.items()}
    save_file(whole, folder / "model.safetensors", {"format": "pt"})


def _write_adapter(model: Any, base: str, folder: Path) -> None:
    with no_progress_bars():
        model.save_pretrained(folder)
    config = json.loads((folder / ADAPTER_FILE).read_bytes())
    config["base_model_name_or_path"] = str(Path(base).resolve()) if Path(base).is_dir() else base
    if str(config["init_lora_weights"]).startswith(("pissa", "olora", "corda", "loftq", "lora_ga")):
        config["init_lora_weights"] = True  # These have changed the base, and would do so again.
    if isinstance(config.get("target_modules"), list):  # It was a set, in any order.
        config["target_modules"].sort()
    (folder / ADAPTER_FILE).write_text(json.dumps(config, indent=2), encoding="utf-8")


def _store(root: Path, name: str, write: Callable[[Path], object]) -> str:
    """Writes to `root/HASH/name`, so that only the same contents have the same folder."""
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=root) as scratch:
        written = Path(scratch, name)
        digest = hashlib.sha256()
        written.mkdir()
        write(written)
        files = sorted(path.relative_to(written) for path in written.rglob("*") if path.is_file())
        for path in files:
            with (written / path).open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        folder = root / digest.hexdigest()[:12] / name
        if not folder.exists():
            folder.parent.mkdir(exist_ok=True)
            written.rename(folder)
        elif any(filecmp.cmpfiles(written, folder, files, shallow=False)[1:]):  # Changed, or gone.
            raise UsageError(f"{folder} is not as ramet wrote it. Move it out of the way.")
    return str(folder.absolute())
