"""Writes any of a run's policies as a model that needs nothing but transformers."""

import logging
import tempfile
from pathlib import Path
from typing import Any

from ramet.deploy.card import model_card
from ramet.distributed.checkpoint import load_tensors
from ramet.errors import UsageError
from ramet.launch.device import DTYPES
from ramet.launch.local import ModelSetup
from ramet.models.loading import read_model_info
from ramet.models.lora import merge_adapter
from ramet.models.saving import load_stock_model, save_model
from ramet.runs.policies import SavedPolicy
from ramet.trainer.validate import quietly, resolve_config

log = logging.getLogger(__name__)

MODEL_FILES = (
    "adapter_config.json",
    "adapter_model.safetensors",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
)


def load_trained_model(saved: SavedPolicy) -> Any:
    """As transformers' own model, in fp32 on the CPU."""
    config = saved.config()
    trained = load_tensors(saved.weights, like=None) if saved.weights else None
    return load_stock_model(config.model, config.lora, trained, trusted=config.trust_remote_code)


def export_policy(saved: SavedPolicy, out: Path, *, merge: bool, dtype: str) -> None:
    """A model that is in `out` already is replaced, once all the new files have been written."""
    if dtype not in DTYPES:
        raise UsageError(f"dtype is {dtype!r}, and should be one of: {', '.join(DTYPES)}.")
    config, usage = saved.config(), _usage(saved)
    info = read_model_info(
        config.model,
        trusted=config.trust_remote_code,
        tokenizer_name="auto" if saved.model else config.tokenizer,
    )
    model = load_trained_model(saved)
    is_adapter = bool(getattr(model, "peft_config", None))
    if is_adapter and merge:
        model = merge_adapter(model)
    elif is_adapter and Path(info.name).is_dir():
        log.warning("The adapter needs its base in %s. To load it elsewhere, merge it.", info.name)
    if config.lora.quantize != "off":
        log.warning("The export has the original base, and the run's scores are on a 4-bit one.")
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as scratch:
        save_model(model.to(DTYPES[dtype]), info.tokenizer, usage, Path(scratch))
        card = model_card(saved, out.resolve().name, is_adapter=is_adapter and not merge)
        if _may_replace(out / "README.md"):
            Path(scratch, "README.md").write_text(card, encoding="utf-8", errors="backslashreplace")
        else:
            log.warning("%s is not a model card of ramet's, and is kept.", out / "README.md")
        for pattern in MODEL_FILES:  # transformers would load a stale one in place of the new.
            for file in out.glob(pattern):
                file.unlink()
        for file in list(Path(scratch).iterdir()):
            file.replace(out / file.name)


def _may_replace(card: Path) -> bool:
    return not card.exists() or b"\ntags: [ramet," in card.read_bytes()


def _usage(saved: SavedPolicy) -> dict[str, Any]:
    """The chat template and generation settings. An older run.json does not have them."""
    usage: dict[str, Any] | None = (saved.run.info() or {}).get("usage")
    if usage is not None:
        return usage
    with quietly(), resolve_config(saved.run.config(), training=True) as resolved:
        config = resolved.config.model_copy(update={"device": "cpu", "precision": "fp32"})
        return ModelSetup(config, resolved.grader, training=False).usage(resolved.data.train[0])
