"""The model that `GRPOTrainer` is given, its adapter, and the weights that a run leaves it with."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

from ramet.config.run import VisionConfig
from ramet.deploy.export import load_trained_model
from ramet.errors import UsageError
from ramet.models.layers import has_other_media
from ramet.models.loading import NO_LORA, NO_VISION, base_of, locate, read_architecture
from ramet.models.lora import as_peft_model, default_targets
from ramet.models.saving import has_frozen_tower, load_into, load_stock_model
from ramet.runs.folder import RunFolder
from ramet.runs.lineage import remember
from ramet.runs.policies import SavedPolicy, find_policy
from ramet.trl.config import GRPOConfig, init_kwargs, trusts_model

_UNDERSTOOD = ("r", "lora_alpha", "target_modules", "lora_dropout")
_DESCRIPTIVE = (
    "task_type",
    "base_model_name_or_path",
    "revision",
    "inference_mode",
    "fan_in_fan_out",
)


class TrainerModel:
    """A model that is given by name stays a name until a script asks for it."""

    def __init__(
        self,
        model: Any,
        args: GRPOConfig,
        peft_config: Any,
        quantization: Any,
        *,
        has_pictures: Callable[[], bool],
    ) -> None:
        if peft_config is not None and type(peft_config).__name__ != "LoraConfig":
            raise UsageError(f"peft_config is a {type(peft_config).__name__}. ramet has only LoRA.")
        self._given: Any = os.fspath(model) if isinstance(model, str | os.PathLike) else model
        self.name: str = self._given if self._is_name() else model.name_or_path
        self._seed, self._trusted = args.seed, trusts_model(args)
        self._peft_config = peft_config
        # The data is looked at only for such a model. For any other, the run refuses the row.
        is_shown = self._reads_pictures() and has_pictures()
        self.vision = VisionConfig(tower="trained") if is_shown else NO_VISION
        """As in TRL, the tower is trained unless the script has frozen it."""
        self._is_wrapped = False
        """Whether peft has added the adapter here. Otherwise a run adds it, by `_lora`."""
        self._run: RunFolder | None = None
        self._trained: Any = None
        self._settings = _quantization(quantization or init_kwargs(args).get("quantization_config"))
        adapter = peft_config or getattr(model, "peft_config", {}).get("default")
        if not args.disable_dropout:
            self._settings["lora.dropout"] = float(getattr(adapter, "lora_dropout", 0))
        text_config = self._config().get_text_config()
        self._lora: dict[str, Any] = {}
        if peft_config is not None and _fits_settings(peft_config):
            self._lora = _lora_settings(peft_config, text_config.model_type)
        elif peft_config is not None:
            self.get()
            if not self._is_wrapped:
                raise UsageError("The model has an adapter already. Leave out peft_config.")

    def get(self) -> Any:
        """The model as an object, with its adapter. Before a run, it is what will be trained."""
        if self._is_name() and (saved := self.saved()):
            if self._trained is None:
                self._trained = load_trained_model(saved)
                if self._peft_config is not None:  # A script expects peft's methods.
                    self._trained = load_into(self._load(), self._trained).eval()
            return self._trained
        if self._is_name():
            self._given = self._load()
        needs_adapter = self._peft_config is not None and not hasattr(self._given, "peft_config")
        # Without pictures, a run may adapt and save only the language model of one that reads them.
        is_left_to_run = self._lora and self._reads_pictures() and not self.vision.is_on()
        if needs_adapter and not is_left_to_run and self._run is None:
            self._given = as_peft_model(self._given, self._peft_config, self._seed)
            self._is_wrapped = True
        return self._given

    def saved(self) -> SavedPolicy | None:
        """What the last run has left."""
        return find_policy(self._run) if self._run else None

    def settings(self, resumed: RunFolder | None = None) -> dict[str, Any]:
        """`model` and [lora]. As in TRL, a second run goes on from the first's weights."""
        model, has_adapter = self._given, self._is_wrapped
        if resumed and not self._is_name():  # An earlier `train` may have changed the object.
            config = resumed.config()
            model, has_adapter = config.model, config.lora.rank == "auto"
        elif saved := self.saved():
            model = saved.model or self.get()
        if self.vision.is_on():
            is_frozen = not self._is_name() and has_frozen_tower(self._given)
            self._settings["vision.tower"] = "frozen" if is_frozen else "trained"
        return {"model": model} | self._settings | ({} if has_adapter else self._lora)

    def take_weights(self, run: RunFolder) -> None:
        """As in TRL, a model that was given in memory ends up trained, after an interrupt too."""
        try:
            saved = find_policy(run)
        except UsageError:  # The run has failed before its first checkpoint.
            return
        self._run, self._trained = run, None
        if not self._is_name():
            self._given = load_into(self._given, load_trained_model(saved))
            remember(self._given, run)

    def _is_name(self) -> bool:
        return isinstance(self._given, str)

    def _load(self) -> Any:
        return load_stock_model(self.name, NO_LORA, None, trusted=self._trusted, vision=self.vision)

    def _reads_pictures(self) -> bool:
        if self._is_name():
            return read_architecture(self.name, trusted=self._trusted).has_other_media
        return has_other_media(self._given.config)

    def _config(self) -> Any:
        if self._is_name():
            return read_architecture(base_of(locate(self.name)), trusted=self._trusted).config
        return self._given.config


def _quantization(given: Any) -> dict[str, Any]:
    """The settings for any `BitsAndBytesConfig`."""
    if given is None:
        return {}
    is_nf4 = getattr(given, "load_in_4bit", False) and given.bnb_4bit_quant_type == "nf4"
    if not is_nf4 or given.llm_int8_skip_modules:
        raise UsageError(
            "ramet quantises only with load_in_4bit=True and bnb_4bit_quant_type='nf4', and skips "
            "no layer. Load the model yourself with this quantization_config, and give that."
        )
    return {"lora.quantize": "nf4"}


def _fits_settings(peft_config: Any) -> bool:
    """Whether [lora] can say all that a `peft.LoraConfig` does."""
    usual, targets = type(peft_config)(), peft_config.target_modules
    others = {field.name for field in dataclasses.fields(usual)} - {*_UNDERSTOOD, *_DESCRIPTIVE}
    is_pattern = isinstance(targets, str) and targets != "all-linear"
    return not is_pattern and all(getattr(peft_config, n) == getattr(usual, n) for n in others)


def _lora_settings(peft_config: Any, model_type: str) -> dict[str, Any]:
    targets = peft_config.target_modules or default_targets(model_type)
    return {
        "lora.rank": peft_config.r,
        "lora.alpha": peft_config.lora_alpha,
        "lora.targets": [] if targets == "all-linear" else sorted(targets),
    }
