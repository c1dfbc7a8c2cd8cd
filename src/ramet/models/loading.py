"""Reads a model from the Hub or a folder."""

import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from safetensors import safe_open
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.hub import cached_file, cached_files

from ramet.config.run import SCRATCH, LoraConfig, VisionConfig
from ramet.errors import UsageError, first_line
from ramet.models.attention import use_onednn_in_tower
from ramet.models.conversion import converted, keep_stored_names
from ramet.models.experts import use_grouped_experts
from ramet.models.layers import has_other_media
from ramet.models.linear import use_cpu_layers
from ramet.models.lora import (
    adapter_parameters_per_rank,
    add_adapter,
    fuse_adapters,
    load_adapter,
    merged_weights,
    read_adapter,
)
from ramet.models.mixer_selection import select_mixer_kernels
from ramet.models.mixers import reference_kernels
from ramet.models.nf4 import keep_four_bit, quantize, quantize_experts
from ramet.models.policy import Policy
from ramet.models.processor import FILES, Processor, load_processor
from ramet.models.quantized import check_unscaled, dequantized, take_quantization
from ramet.models.router import watch_routers
from ramet.models.scratch import scratch_folder
from ramet.models.selection import select_kernels
from ramet.models.size import ModelSize, measure
from ramet.models.verify import enable_fast_path, random_tokens, same_logits
from ramet.models.verify_pictures import enable_pictures
from ramet.models.vision import Vision, tower_weights
from ramet.models.weights import BaseWeights, FileTensor, StoredWeight, assign, stand_in_weights
from ramet.types import ADAPTER_FILE

log = logging.getLogger(__name__)

TEXT_WEIGHTS = {r"^language_model\.": "", r"^model\.(?:language|text)_model\.": "model."}
"""Renames a language model's weights inside a wrapper to the names that they have alone."""
UNUSED_WEIGHTS = re.compile(
    r"^(model\.)?((high_res_)?(vision|visual|image|video|audio)\w*|\w*projector|connector|"
    r"aligner|merger|embed_vision|embed_audio)(\.|$)|(^|\.)(mtp\w*|v_head|pooler)\.|"
    r"\.(inv_freq|masked_bias|position_ids)$"
)
"""What files may hold beside a model: towers for other media, other heads and old buffers."""
INDEX = "model.safetensors.index.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
NO_LORA = LoraConfig(rank=0)
NO_VISION = VisionConfig(tower="off")


@dataclass(frozen=True)
class ModelInfo:
    """What can be known of a model without loading its weights."""

    name: str
    """If an adapter was named, this is its base."""
    tokenizer: Any
    end_tokens: frozenset[int]
    context: int | None
    vocabulary: int
    """The width of the output head, which can exceed the tokenizer's."""
    is_wrapped: bool = False
    processor: Processor | None = None
    """None if it is given no pictures."""

    @cached_property
    def bos(self) -> str:
        """The token that the tokenizer puts before any text, if it does."""
        token = self.tokenizer.bos_token_id
        starts = token is not None and self.tokenizer.encode("a")[0] == token
        return str(self.tokenizer.bos_token) if starts else ""


@dataclass(frozen=True, slots=True)
class Architecture:
    """How a model is built from its files. Every weight that ramet reads of one comes from here."""

    name: str
    trusted: bool
    config: Any
    """It describes the model as it is built, which is never quantised."""
    quantization: Mapping[str, Any]
    wrapper: Any = None
    """The config of a model that also reads images, if the files hold it inside one."""
    auto_class: Any = AutoModelForCausalLM
    adapter: str = ""
    """The saved adapter that was named, if one was. All else here describes its base."""

    @property
    def is_wrapped(self) -> bool:
        return self.wrapper is not None

    @property
    def is_whole(self) -> bool:
        """Whether it is built with its vision tower, so that it can read pictures."""
        return self.auto_class is AutoModelForMultimodalLM

    @property
    def has_other_media(self) -> bool:
        return self.is_wrapped or has_other_media(self.config)

    def empty_model(self) -> Any:
        """Its weights are on the meta device. Its buffers, such as the rotary angles, are real."""
        with init_empty_weights(include_buffers=False):
            model = self.auto_class.from_config(
                self.config, dtype=torch.float32, trust_remote_code=self.trusted
            )
        model.tie_weights()
        model.name_or_path = model.config.name_or_path = self.name  # An adapter saves it.
        return model

    def save_config(self, folder: str) -> None:
        """That of the model as it is built, which may be only a part of what its files hold."""
        model = self.empty_model()
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder)

    def open(self) -> tuple[Any, Mapping[str, StoredWeight]]:
        """The empty model, and all that its safetensors files hold, dequantised but not read."""
        model = self.empty_model()
        stored = self._stored()
        if self.quantization:
            return model, dequantized(self.name, stored, self.quantization, model)
        return model, stored

    def _stored(self) -> dict[str, FileTensor]:
        files = ["model.safetensors"] if _has_file(self.name, "model.safetensors") else []
        if not files and _has_file(self.name, INDEX):
            index = json.loads(Path(cached_file(self.name, INDEX) or "").read_bytes())
            files = sorted(set(index["weight_map"].values()))
        stored = {}
        for path in (files and cached_files(self.name, files)) or ():
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118 (it is no dict)
                    header = file.get_slice(key)
                    name = _unwrapped(key) if self.is_wrapped else key
                    stored[name] = FileTensor(path, key, (*header.get_shape(),), header.get_dtype())
        if not self.quantization:
            check_unscaled(self.name, stored)
        return stored

    def load(self, dtype: torch.dtype, lora: LoraConfig = NO_LORA) -> Any:
        """Reads the model and any adapter through transformers, which converts the weights."""
        model, report = read_pretrained(self._from_pretrained, self.name, dtype=dtype)
        if self.is_wrapped:
            model._weight_conversions = None  # Or it would be saved under the wrapper's names.
        unused = (key for key in report["unexpected_keys"] if key != "lm_head.weight")
        faults = {
            "lacks {} of its weights": report["missing_keys"],
            "has {} weights of the wrong shape": [key for key, *_ in report["mismatched_keys"]],
            "has {} tensors that its model would not use": [
                key for key in unused if not _is_extra(model, key)
            ],
        }
        for fault, keys in faults.items():
            if keys:
                raise UsageError(
                    f"{self.name} {fault.format(len(keys))}, such as {min(keys)}. Choose a "
                    "complete model, whose config.json describes its weights."
                )
        if self.adapter:
            return read_pretrained(partial(load_adapter, model, lora), self.adapter)
        return model

    def _from_pretrained(self, name: str, **options: Any) -> Any:
        options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
        options["key_mapping"] = TEXT_WEIGHTS if self.is_wrapped else None
        if not self.quantization:
            self._stored()  # transformers would cast a weight of any type.
            return self.auto_class.from_pretrained(
                name, config=self.config, trust_remote_code=self.trusted, **options
            )
        empty, weights = self.open()
        model, report = empty.from_pretrained(
            None, config=empty.config, state_dict=weights, **options
        )
        model.name_or_path = model.config.name_or_path = name
        with suppress(OSError):  # A model need not have a generation config.
            model.generation_config = GenerationConfig.from_pretrained(name)
        return model, report


def read_model_info(
    name: str,
    setting: str = "model",
    *,
    trusted: bool = False,
    tokenizer_name: str = "auto",
    vision: VisionConfig = NO_VISION,
) -> ModelInfo:
    name = locate(name)
    if Path(name, "run.json").is_file():
        raise UsageError(f"{name} is a run folder. Its model is {Path(name, 'model')}.")
    if _is_missing_folder(name):
        raise UsageError(f"{setting} is {name!r}, but there is no such folder.")
    if Path(name, "..", "run.json").is_file() and not any(Path(name).glob("*.safetensors")):
        raise UsageError(
            f"{name} has no safetensors file, and nothing else is read from a run folder. Run its "
            "train command again, which writes the model anew."
        )
    architecture = read_architecture(name, trusted=trusted, whole=vision.is_on())
    base = architecture.name
    # An adapter may bring a tokenizer, with the template that it was trained in.
    source = name if base == name or _has_file(name, "tokenizer_config.json") else base
    source = source if tokenizer_name == "auto" else tokenizer_name
    tokenizer = read_pretrained(AutoTokenizer.from_pretrained, source, trust_remote_code=trusted)
    if not tokenizer.encode("1 + 2", add_special_tokens=False):
        raise UsageError(f"{name} has no tokenizer files. Save the tokenizer beside the model.")
    text = architecture.config.get_text_config()
    if tokenizer_name != "auto" and len(tokenizer) > text.vocab_size:
        raise UsageError(
            f"The tokenizer has {len(tokenizer)} tokens, and {name} only {text.vocab_size}. Give "
            "the model's own tokenizer, or call the model's resize_token_embeddings first."
        )
    ends = [tokenizer.eos_token_id, getattr(text, "eos_token_id", None)]
    for folder in {name, base}:
        with suppress(OSError):  # A model need not have a generation config.
            ends.append(GenerationConfig.from_pretrained(folder).eos_token_id)
    tokens = [token for end in ends for token in (end if isinstance(end, list) else [end])]
    end_tokens = frozenset(token for token in tokens if token is not None)
    info = ModelInfo(
        base, tokenizer, end_tokens, _context(text), text.vocab_size, architecture.is_wrapped
    )
    if not vision.is_on():
        return info
    owners = [owner for owner in (source, name, base) if processor_files(owner)]
    if not owners:
        raise UsageError(f"{name} has no processor for pictures. Save that beside the model.")
    options = {"config": architecture.config, "arguments": vision.processor_args}
    processor = read_pretrained(load_processor, owners[0], trusted=trusted, **options)
    if owners[0] == source or not tokenizer.chat_template:  # Its template may alone show pictures.
        tokenizer.chat_template = processor.stock.chat_template or tokenizer.chat_template
    tokenizer.init_kwargs |= processor.arguments  # A saved processor has some from its tokenizer.
    return replace(info, processor=processor)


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


def locate(name: str) -> str:
    """What transformers can load: the name itself, or the folder of a model from scratch."""
    if not name.startswith(SCRATCH):
        return name
    with no_progress_bars():
        return str(scratch_folder(name))


def base_of(name: str) -> str:
    """The model that `name` is an adapter of, or else `name` itself."""
    if not _has_file(name, ADAPTER_FILE):
        return name
    base = str(read_pretrained(read_adapter, name).base_model_name_or_path)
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


def read_architecture(name: str, *, trusted: bool, whole: bool = False) -> Architecture:
    """Describes a causal language model, which may be part of one that also reads images.

    With `whole` it is all of that one. So it is if its adapter or its language model needs that.
    """
    named = locate(name)
    name = base_of(named)
    config = read_pretrained(AutoConfig.from_pretrained, name, trust_remote_code=trusted)
    plain = Architecture(name, trusted, config, take_quantization(name, config))
    plain = plain if name == named else replace(plain, adapter=named)
    causal: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    text = getattr(config, "text_config", None)
    with_images: Any = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if text is not None and type(config) in with_images and not config.is_encoder_decoder:
        is_adapted_whole = bool(plain.adapter) and _adapts_whole(plain.adapter)
        if whole and plain.adapter and not is_adapted_whole:
            raise UsageError(
                f"{named} is an adapter of the language model alone, so it cannot be given "
                f"pictures. Start from {name}."
            )
        is_causal_class = (
            type(config) in causal and causal[type(config)] is with_images[type(config)]
        )
        has_no_part = type(config) not in causal and type(text) not in causal
        if whole or has_no_part or (is_adapted_whole and not is_causal_class):
            return replace(plain, auto_class=AutoModelForMultimodalLM)
    if whole:
        raise UsageError(
            f"{name} reads only text. Choose a model that reads pictures, such as "
            "HuggingFaceTB/SmolVLM-256M-Instruct."
        )
    if type(config) in causal or (
        trusted and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    ):
        return plain
    if type(text) not in causal or text is None:
        raise UsageError(f"{name} is a {config.model_type} model. Choose a causal language model.")
    text.tie_word_embeddings = getattr(config, "tie_word_embeddings", text.tie_word_embeddings)
    text.architectures = [causal[type(text)].__name__]
    return replace(plain, config=text, wrapper=config)


def processor_files(name: str) -> list[str]:
    return [cached_file(name, file) or "" for file in FILES if _has_file(name, file)]


def _adapts_whole(adapter: str) -> bool:
    if not _has_file(adapter, ADAPTER_WEIGHTS):
        return False
    with safe_open(cached_file(adapter, ADAPTER_WEIGHTS) or "", "pt") as file:
        keys = file.keys()
    return any(re.search(r"\.(language|text)_model\.", key) for key in keys)


@torch.no_grad()
def _check_wrapper(architecture: Architecture, device: torch.device) -> None:
    """Refuses a language model that, on text, does not give the logits of the model around it."""
    model = architecture.empty_model().eval()
    whole = replace(architecture, config=architecture.wrapper, auto_class=AutoModelForMultimodalLM)
    wrapper = whole.empty_model().eval()
    tokens = torch.tensor([random_tokens(model.config.vocab_size, 8)], device=device)
    with (
        stand_in_weights(model, device, torch.float32),
        stand_in_weights(wrapper, device, torch.float32),
        reference_kernels(model),
    ):
        weights = dict(model.named_parameters(remove_duplicate=False))
        names = {name: _unwrapped(name) for name, _ in wrapper.named_parameters()}
        assign(wrapper, {name: weights[inner] for name, inner in names.items() if inner in weights})
        if not same_logits(model(input_ids=tokens).logits, wrapper(input_ids=tokens).logits):
            raise UsageError(
                f"{architecture.name} also reads images, and its language model alone, which is "
                "what ramet trains, gives other logits than it does. Choose a model for text."
            )


def _unwrapped(key: str) -> str:
    for pattern, replacement in TEXT_WEIGHTS.items():
        key = re.sub(pattern, replacement, key)
    return key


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
    name: str, device: torch.device, lora: LoraConfig = NO_LORA, **options: Any
) -> Policy:
    """`build_policy`, with all its weights read."""
    return build_policy(name, device, lora, **options).materialize()


def build_policy(
    name: str,
    device: torch.device,
    lora: LoraConfig = NO_LORA,
    *,
    seed: int = 0,
    trusted: bool = False,
    kernels: str = "blas",
    dtype: torch.dtype = torch.float32,
    vision: Vision | None = None,
) -> Policy:
    """A model on the meta device that computes in `dtype`, the type of an adapter's frozen base.

    Trained weights are fp32 whatever they were stored in: in bf16, most of a small update is lost.
    """
    architecture = read_architecture(name, trusted=trusted, whole=vision is not None)
    freezes_tower = architecture.is_whole and not (vision and vision.trains_tower)
    adds_adapter = not architecture.adapter and lora.rank not in ("auto", 0)
    has_adapter = adds_adapter or (architecture.adapter and lora.rank != 0)
    has_options = lora.alpha != "auto" or lora.targets or lora.dropout
    if has_options and not (architecture.adapter or adds_adapter):
        raise UsageError("The adapter has no rank, so all weights would be trained. Set lora.rank.")
    if architecture.is_wrapped:
        log.info("Only the language model of %s is used, and saved (see vision.tower).", name)
        read_pretrained(lambda _: _check_wrapper(architecture, device), architecture.name)
    model, in_files = read_pretrained(lambda _: architecture.open(), architecture.name)
    stored = None if architecture.adapter else match_stored(model, in_files)
    if stored is not None:
        for key, buffer in stored_buffers(model).items():
            buffer.copy_(stored[key][...])
        if architecture.is_whole:  # vLLM knows some towers only by those.
            keep_stored_names(model, in_files)
    else:
        model = architecture.load(dtype if has_adapter else torch.float32, lora)
        stored = {key: weight.detach() for key, weight in model.named_parameters()}
    with stand_in_weights(model, device, dtype) as renamed:
        if adds_adapter:
            add_adapter(model, lora, seed, skips_tower=freezes_tower)
        if freezes_tower and not has_adapter:
            freeze_tower(model)
        fuse_adapters(model)
        policy = Policy(model)
        if vision:  # A saved adapter decides for itself.
            vision.trains_tower = any(weight.requires_grad for weight in tower_weights(model))
        policy.vision = vision
        with reference_kernels(model):
            use_grouped_experts(model)
        watch_routers(model)
        if vision and device.type == "cpu" and kernels == "onednn":
            use_onednn_in_tower(model)
        reason = enable_fast_path(policy)
        if vision:
            reason = enable_pictures(policy, vision) or reason
        if reason:
            log.warning(
                "The fast path cannot serve this model: %s. Falling back to stock generation, or "
                "vLLM where that is installed, and to unshared rows, which is slower.",
                reason,
            )
        policy.kernels = select_kernels(kernels, policy.attention, device, dtype)
        policy.mixers = policy.mixers and select_mixer_kernels(policy.mixers, device, dtype)
        use_cpu_layers(model, onednn=policy.kernels.onednn)
    policy.base = BaseWeights({now: stored[before] for now, before in renamed.items()}, device)
    if not has_adapter:
        frozen = (name for name, weight in model.named_parameters() if not weight.requires_grad)
        policy.frozen = BaseWeights({name: stored[name] for name in frozen}, torch.device("cpu"))
    has_four_bit = keep_four_bit(model, in_files, device, dtype)
    if lora.quantize == "nf4" and not has_four_bit:
        quantize(model, policy.base, dtype)
    if lora.quantize == "nf4" and lora.quantize_experts:
        quantize_experts(model, policy.base, dtype)
    return policy


def freeze_tower(model: Any) -> None:
    for weight in tower_weights(model):
        weight.requires_grad_(False)


def match_stored(model: Any, files: Mapping[str, StoredWeight]) -> dict[str, StoredWeight] | None:
    """The model's weights and stored buffers by name, if the files hold those and no others.

    It is None for a tied head that is stored too, since that might differ.
    """
    tensors = dict(model.named_parameters()) | stored_buffers(model)
    needed = {key: tensor.shape for key, tensor in tensors.items()}
    every = (converted(model, files) or {}).items()
    stored = {key: weight for key, weight in every if key in needed or not _is_extra(model, key)}
    return stored if needed == {key: weight.shape for key, weight in stored.items()} else None


def stored_buffers(model: Any) -> dict[str, Tensor]:
    """Those that a model's files hold, such as the bias with which a router chooses."""
    stored = model.state_dict()
    return {key: buffer for key, buffer in model.named_buffers() if key in stored}


def _is_extra(model: Any, key: str) -> bool:
    # Some files go on, after the last layer, with layers that predict further tokens.
    text = model.config.get_text_config()
    ahead = range(getattr(text, "num_nextn_predict_layers", None) or 0)
    mtp_layers = tuple(f"model.layers.{text.num_hidden_layers + i}." for i in ahead)
    return bool(UNUSED_WEIGHTS.search(key)) or key.startswith(mtp_layers)


def read_size(
    name: str, *, trusted: bool, targets: Sequence[str] = (), whole: bool = False
) -> ModelSize:
    """Reads the configuration alone, and takes no memory for any weight.

    `targets` are the layers that a new adapter would be on, if not all.
    """
    architecture = read_architecture(name, trusted=trusted, whole=whole)
    with torch.device("meta"):
        model = architecture.empty_model()
    size = replace(measure(model), in_4_bits=bool(architecture.quantization.get("load_in_4bit")))
    if architecture.adapter:
        size = replace(size, adapter_rank=read_adapter(architecture.adapter).r)
    if size.expert_parameters:  # Whether peft adapts the experts changes the count many times.
        per_rank = adapter_parameters_per_rank(model, architecture.adapter, targets)
        size = replace(size, adapter_parameters_per_rank=per_rank)
    return size


def checkpoint_weights(policy: Policy, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Every weight, whole, as a model's files have it. All the ranks must iterate together."""
    model = policy.model
    for name, weight in merged_weights(model):
        yield from revert_weight_conversion(model, {name: weight.to(dtype)}).items()
    buffers = {key.replace(".base_layer", ""): b for key, b in stored_buffers(model).items()}
    yield from revert_weight_conversion(model, buffers).items()


def read_pretrained(load: Callable[..., Any], name: str, **options: Any) -> Any:
    """Calls one of the loaders of transformers or peft, and explains its failure."""
    try:
        with no_progress_bars():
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
def no_progress_bars() -> Iterator[None]:
    """Hides the bars for reading and writing weights. Those for downloads are the Hub client's."""
    hub_logging: Any = transformers.utils.logging
    previous = hub_logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        hub_logging.set_tqdm_hook(previous)
