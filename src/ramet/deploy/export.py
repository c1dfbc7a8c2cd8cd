"""Writes any of a run's policies as a model that needs nothing but transformers."""

import logging
from pathlib import Path
from typing import Any

from ramet.config import Config
from ramet.config.load import load_config
from ramet.deploy.card import model_card
from ramet.distributed.checkpoint import load_tensors
from ramet.errors import UsageError
from ramet.launch.device import DTYPES
from ramet.launch.local import ModelSetup
from ramet.metrics.console import quietly
from ramet.models.loading import base_of, read_architecture, read_model_info
from ramet.models.lora import merge_adapter
from ramet.models.nf4 import round_base
from ramet.models.saving import load_stock_model, save_model
from ramet.runs.atomic import MODEL_WEIGHTS, add_dependant, dependants, is_foreign, writing_into
from ramet.runs.lineage import remember
from ramet.runs.policies import SavedPolicy
from ramet.trainer.validate import resolve_config
from ramet.types import ADAPTER_FILE

log = logging.getLogger(__name__)

MODEL_FILES = (
    ADAPTER_FILE,
    *MODEL_WEIGHTS,
    "pytorch_model*.bin",
    "config.json",
    "chat_template.j*",
    "*processor_config.json",
    "tokenizer.*",
)
"""transformers would load a stale one of these in place of what is exported, or along with it."""
CARD = "README.md"


def load_trained_model(saved: SavedPolicy) -> Any:
    """As transformers' own model, in fp32 on the CPU. It knows what it has been trained on."""
    model = _load(_with_tower(saved), saved.weights)
    remember(model, saved.run)
    return model


def _with_tower(saved: SavedPolicy) -> Config:
    return load_config(saved.config(), {"vision.tower": saved.tower()})


def _load(config: Config, checkpoint: Path | None) -> Any:
    trained = load_tensors(checkpoint, like=None) if checkpoint else None
    return load_stock_model(
        config.model, config.lora, trained, trusted=config.trust_remote_code, vision=config.vision
    )


def check_destination(out: Path, start: str) -> None:
    """Refuses a folder whose model a run or an adapter needs. This run began from `start`."""
    if out.resolve() in (Path(name).resolve() for name in (start, base_of(start)) if name):
        raise UsageError(
            f"{out} holds the model that the run starts from, which the trained one would replace. "
            "Choose another folder for the output."
        )
    if runs := dependants(out):
        raise UsageError(
            f"{runs[0]} started from the model in {out}, and needs it as it is. Choose another "
            "folder for the output, or delete that one."
        )


def check_dtype(dtype: str) -> None:
    if dtype not in DTYPES:
        raise UsageError(f"dtype is {dtype!r}, and should be one of: {', '.join(DTYPES)}.")


def export_policy(
    saved: SavedPolicy, out: Path, *, merge: bool, dtype: str, name: str = ""
) -> None:
    """An earlier export in `out` is replaced, once all the new files have been written.

    The model card calls the model `name`, or else by its folder.
    """
    check_dtype(dtype)
    check_destination(out, saved.run.trained_config().model)
    config = _with_tower(saved)
    usage = (saved.run.info() or {}).get("usage") or _usage(saved.run.config())
    info = read_model_info(
        config.model,
        trusted=config.trust_remote_code,
        tokenizer_name="auto" if saved.model else config.tokenizer,
        vision=config.vision,
    )
    model = _load(config, saved.weights)
    is_adapter = bool(getattr(model, "peft_config", None))
    merge |= info.is_wrapped  # transformers could not load its base as a language model.
    is_rounded = config.lora.quantize != "off"
    if is_adapter and merge:
        files = read_architecture(info.name, trusted=config.trust_remote_code)
        if is_rounded:
            in_4_bits = files.quantization.get("load_in_4bit")
            experts = config.lora.quantize_experts
            round_base(model, linear_layers=not in_4_bits, experts=bool(experts))
        model = merge_adapter(model)
    elif is_adapter and is_rounded:
        log.warning("The adapter was trained on a 4-bit base. Load that in nf4, or merge it.")
    elif is_adapter and Path(info.name).is_dir():
        log.warning("The adapter needs its base in %s. To load it elsewhere, merge it.", info.name)
    with writing_into(out, stale=MODEL_FILES) as scratch:
        save_model(model.to(DTYPES[dtype]), info.tokenizer, usage, scratch, info.processor)
        saved.write_lineage(scratch)
        card = model_card(saved, name or out.resolve().name, is_adapter=is_adapter and not merge)
        (scratch / CARD).write_text(card, encoding="utf-8", errors="backslashreplace")
        if is_foreign(out, CARD):
            (scratch / CARD).unlink()
            log.info("%s is yours or has been edited, so it is kept as it is.", out / CARD)
    if is_adapter and not merge:
        add_dependant(Path(info.name), out)


def _usage(config: Config) -> dict[str, Any]:
    """The chat template and generation settings, for a run.json that does not have them."""
    with quietly(), resolve_config(config, training=True) as resolved:
        return ModelSetup(
            config, resolved.mix, training=False, asked=resolved.all_problems()
        ).usage(resolved.data.train[:1])
