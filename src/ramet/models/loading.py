"""Reads a model from the Hub or a folder, and writes one that stock transformers can use."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils.hub import cached_file

from ramet.config.run import LoraConfig
from ramet.errors import UsageError, first_line
from ramet.kernels.selection import select_kernels
from ramet.models.linear import use_cpu_layers
from ramet.models.lora import ADAPTER_FILE, add_adapter, load_adapter, read_adapter
from ramet.models.policy import Policy
from ramet.models.verify import enable_fast_path

log = logging.getLogger(__name__)

TEXT_WEIGHTS = {r"^language_model\.": "", r"^model\.language_model\.": "model."}
NO_LORA = LoraConfig(rank=0)


@dataclass(frozen=True)
class ModelInfo:
    """What can be known of a model without loading its weights."""

    name: str
    tokenizer: Any
    end_tokens: frozenset[int]
    context: int | None
    vocabulary: int
    """The width of the output head, which can exceed the tokenizer's."""
    is_adapter: bool = False
    """Whether an adapter was named. `name` is then that of its base."""

    @cached_property
    def bos(self) -> str:
        """The token that the tokenizer puts before any text, if it does."""
        token = self.tokenizer.bos_token_id
        starts = token is not None and self.tokenizer.encode("a")[0] == token
        return str(self.tokenizer.bos_token) if starts else ""


@dataclass(frozen=True, slots=True)
class ModelSize:
    parameters: int
    width: int
    vocabulary: int
    is_adapter: bool = False


def read_model_info(name: str, setting: str = "model", *, trusted: bool = False) -> ModelInfo:
    if Path(name, "run.json").is_file():
        raise UsageError(f"{name} is a run folder. Its model is {Path(name, 'model')}.")
    if _is_missing_folder(name):
        raise UsageError(f"{setting} is {name!r}, but there is no such folder.")
    if Path(name, "..", "run.json").is_file() and not any(Path(name).glob("*.safetensors")):
        raise UsageError(
            f"{name} has no safetensors file, and nothing else is read from a run folder. Run its "
            "train command again, which writes the model anew."
        )
    base = base_of(name)
    config, _ = _read_config(base, trusted=trusted)
    # An adapter may bring a tokenizer, with the template that it was trained in.
    own = base == name or _has_file(name, "tokenizer_config.json")
    tokenizer = _read(
        AutoTokenizer.from_pretrained, name if own else base, trust_remote_code=trusted
    )
    if not tokenizer.encode("1 + 2", add_special_tokens=False):
        raise UsageError(f"{name} has no tokenizer files. Save the tokenizer beside the model.")
    text = config.get_text_config()
    ends = [tokenizer.eos_token_id, getattr(text, "eos_token_id", None)]
    for source in {name, base}:
        with suppress(OSError):  # A model need not have a generation config.
            ends.append(GenerationConfig.from_pretrained(source).eos_token_id)
    tokens = [token for end in ends for token in (end if isinstance(end, list) else [end])]
    end_tokens = frozenset(token for token in tokens if token is not None)
    return ModelInfo(base, tokenizer, end_tokens, _context(text), text.vocab_size, base != name)


def check_same_vocabulary(student: ModelInfo, teacher: ModelInfo) -> None:
    """A teacher may have more tokens at the end, as larger models of a family often do."""
    ours, theirs = student.tokenizer.get_vocab(), teacher.tokenizer.get_vocab()
    other = min(ours.items() - theirs.items(), key=lambda item: item[1], default=None)
    if other is None and teacher.vocabulary >= student.vocabulary:
        return
    detail = f"it scores {teacher.vocabulary} tokens, and the student {student.vocabulary}"
    raise UsageError(
        f"The teacher {teacher.name} has another vocabulary than {student.name}: "
        f"{f'its token {other[1]} is not {other[0]!r}' if other else detail}. It must score the "
        "student's own tokens, so set teacher.model to a model of the same family, or to ema."
    )


def base_of(name: str) -> str:
    """The model that `name` is an adapter of, or else `name` itself."""
    if not _has_file(name, ADAPTER_FILE):
        return name
    base = str(_read(read_adapter, name).base_model_name_or_path)
    if _is_missing_folder(base):
        raise UsageError(
            f"{name} is an adapter of {base}, which is not there. Put the right folder in its "
            f"{ADAPTER_FILE}, as base_model_name_or_path."
        )
    return base


def model_files(name: str, *, weights: bool) -> list[Path]:
    """The configuration of a model that has been loaded and, if asked for, its weights."""
    config = Path(cached_file(name, "config.json") or name)
    patterns = ("model*.safetensors", "pytorch_model*.bin") if weights else ()
    return [config, *next(filter(None, (sorted(config.parent.glob(p)) for p in patterns)), [])]


def _read_config(name: str, *, trusted: bool) -> tuple[Any, bool]:
    """With whether it is only the language model of one that also reads images, as Mistral 3."""
    config = _read(AutoConfig.from_pretrained, name, trust_remote_code=trusted)
    causal, text = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, getattr(config, "text_config", None)
    if type(config) in causal or (
        trusted and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    ):
        return config, False
    if type(text) not in causal or text is None:
        raise UsageError(f"{name} is a {config.model_type} model. Choose a causal language model.")
    text.tie_word_embeddings = getattr(config, "tie_word_embeddings", text.tie_word_embeddings)
    return text, True


def _has_file(name: str, file: str) -> bool:
    with suppress(OSError, ValueError):  # What cannot be reached is reported as it is loaded.
        return cached_file(name, file) is not None
    return False


def _is_missing_folder(name: str) -> bool:
    return not Path(name).is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1)


def _context(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    context: int | None = getattr(config, "max_position_embeddings", None)
    if rope.get("rope_type") == "longrope":
        # Past this length LongRoPE changes every position's angles, in all rows of the batch.
        context = rope.get("original_max_position_embeddings", context)
    return context if context and context > 0 else None


def load_policy(
    name: str,
    device: torch.device,
    lora: LoraConfig = NO_LORA,
    seed: int = 0,
    *,
    trusted: bool = False,
    kernels: str = "blas",
    dtype: torch.dtype = torch.float32,
) -> Policy:
    """A model that computes in `dtype`, which is also the type of an adapter's frozen base.

    Trained weights are fp32 whatever they were stored in: in bf16, most of a small update is lost.
    """
    base = base_of(name)
    if base == name and lora.rank in ("auto", 0) and (lora.alpha != "auto" or lora.targets):
        raise UsageError("The adapter has no rank, so all weights would be trained. Set lora.rank.")
    config, text_only = _read_config(base, trusted=trusted)
    model, report = _read(
        AutoModelForCausalLM.from_pretrained,
        base,
        dtype=torch.float32,
        trust_remote_code=trusted,
        output_loading_info=True,
        **({"config": config, "key_mapping": TEXT_WEIGHTS} if text_only else {}),
    )
    if text_only:
        log.info("%s also reads images. Only its language model is used, and saved.", base)
        model._weight_conversions = []  # Or it would be saved under the names that it came with.
    if missing := sorted(report["missing_keys"]):
        raise UsageError(
            f"{base} lacks {len(missing)} of its weights, such as {missing[0]}, which would start "
            "at random. Choose a complete causal language model."
        )
    if base != name:
        model = _read(partial(load_adapter, model, lora), name)
    elif lora.rank not in ("auto", 0):
        add_adapter(model, lora, seed)
    policy = Policy(model.to(device))
    if reason := enable_fast_path(policy):
        log.warning(
            "The fast path cannot serve this model: %s. Falling back to stock generation and "
            "unshared rows, which is slower.",
            reason,
        )
    policy.kernels = select_kernels(kernels, policy.attention, device, dtype)
    use_cpu_layers(model, onednn=policy.kernels.onednn)
    for weight in model.parameters():
        if not weight.requires_grad:
            weight.data = weight.data.to(dtype)
    return policy


def read_size(info: ModelInfo, *, trusted: bool) -> ModelSize:
    """From the configuration alone, without memory for any weight."""
    config, _ = _read_config(info.name, trusted=trusted)
    auto: Any = AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(config, trust_remote_code=trusted)
    width = model.get_input_embeddings().weight.shape[1]
    return ModelSize(model.num_parameters(), width, info.vocabulary, info.is_adapter)


def save_model(policy: Policy, info: ModelInfo, template: str, path: Path, **sampling: Any) -> None:
    """`template` and `sampling` replace the chat template and generation config it came with."""
    generation: Any = GenerationConfig
    tokenizer = info.tokenizer
    policy.model.generation_config = generation(
        do_sample=True,
        bos_token_id=tokenizer.bos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        **sampling,
    )
    original, tokenizer.chat_template = tokenizer.chat_template, template
    try:
        with _no_progress_bars():
            policy.model.save_pretrained(path)
        tokenizer.save_pretrained(path)
    finally:
        tokenizer.chat_template = original


def _read(load: Callable[..., Any], name: str, **options: Any) -> Any:
    try:
        with _no_progress_bars():
            return load(name, **options)
    except UsageError:
        raise
    except Exception as error:  # The Hub client, safetensors and tokenizers each have their own.
        fix = "model is a folder saved by transformers, or a Hugging Face Hub name within reach."
        if isinstance(error, ValueError) and options.get("trust_remote_code") is False:
            fix = "If it comes with Python code that you trust, set trust_remote_code to true."
        raise UsageError(
            f"The model {name!r} cannot be loaded ({first_line(error)}). {fix}"
        ) from error


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    """Hides the bars for reading and writing weights. Those for downloads are the Hub client's."""
    hub_logging: Any = transformers.utils.logging
    previous = hub_logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        hub_logging.set_tqdm_hook(previous)
