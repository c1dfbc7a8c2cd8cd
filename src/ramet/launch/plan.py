"""The memory that a run needs on a device, calculated from its settings and its model's config."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from ramet.config import Config
from ramet.config.algorithm import SELF_TEACHERS
from ramet.config.engines import ENGINES
from ramet.config.load import load_config
from ramet.config.presets import resolve_algorithm
from ramet.errors import UsageError
from ramet.inference.base import Limits
from ramet.launch.gpus import WITHOUT_BF16, Card
from ramet.launch.memory import FP32_BYTES, OPTIMIZER_BYTES, adapter_rank
from ramet.models.device import CACHE_SHARE, GIGABYTE
from ramet.models.loading import read_size
from ramet.models.nf4 import NF4_BYTES
from ramet.models.size import ModelSize
from ramet.types import GroupSampling

log = logging.getLogger(__name__)

CPU = "the CPU"
"""The name of the card that stands for a process's share of the main memory."""
TOWER_LAYER_WIDTHS = 16
"""About how many times its width a layer of a vision tower holds for each patch."""
FULLEST = 0.9
"""The share of the memory above which activation checkpointing is turned on."""


def count_teacher_parameters(config: Config) -> int:
    """The size of a teacher that is another model, or 0 if there is none."""
    name = config.teacher.model
    if not resolve_algorithm(config).distill_weight or name in SELF_TEACHERS:
        return 0
    return read_size(name, trusted=config.trust_remote_code, whole=config.vision.is_on()).parameters


@dataclass
class MemoryPlan:
    """The least memory that each process of a run needs, and the batches that fit in the rest.

    Generating and updating take turns, so the peak is the larger of the two:

        weight_bytes     = resident_bytes + gradient_bytes
        update_bytes     = overhead + weight_bytes + the activations of a pack
        generation_bytes = overhead + resident_bytes + external_engine_bytes, and then a KV cache
    """

    config: Config
    card: Card
    size: ModelSize
    precision: str
    """fp32, bf16 or fp16."""
    ranks: int
    teacher_parameters: int
    prompt_tokens: int
    training: bool = True
    prompt_pixels: int = 0
    """The most that the vision tower reads for one prompt."""

    def __post_init__(self) -> None:
        rollout = self.config.rollout
        self._engine = ENGINES[rollout.engine]
        self._is_cpu = self.card.name == CPU
        self._card_bytes = self.card.gigabytes * GIGABYTE
        self._dtype_bytes = FP32_BYTES if self.precision == "fp32" else 2
        self._sequence_tokens = self.prompt_tokens + rollout.max_tokens
        # Python itself; or CUDA's context, its libraries' workspaces and a slice of the logits.
        self._overhead_bytes = (1 if self._is_cpu else 1.5) * GIGABYTE
        self._count_models()
        self._count_update()
        cache_bytes = self._cache_bytes(self._sequence_tokens)
        if rollout.cache_gb != "auto" and self._engine.is_external:
            cache_bytes = max(cache_bytes, rollout.cache_gb * GIGABYTE)
        self.peak_bytes: float = max(self.update_bytes, self.generation_bytes + cache_bytes)

    def _cache_bytes(self, num_tokens: int) -> float:
        """What one sequence keeps: its keys and values, and a hybrid's recurrent state."""
        element_bytes = FP32_BYTES if self._is_cpu else self._dtype_bytes
        element_bytes = 1 if self.config.rollout.kv_cache_dtype == "fp8" else element_bytes
        kv_bytes = self.size.kv_elements(num_tokens) * element_bytes
        state_bytes = self.size.state_elements * FP32_BYTES
        return (kv_bytes + state_bytes) / self.config.rollout.tensor_parallel

    def _count_models(self) -> None:
        config, size, dtype_bytes = self.config, self.size, self._dtype_bytes
        algorithm = resolve_algorithm(config)
        rank = adapter_rank(config, size)
        num_trained = rank * size.adapter_parameters_per_rank if rank else size.parameters
        is_quantized = rank and (config.lora.quantize == "nf4" or size.in_4_bits)
        num_quantized = size.linear_parameters if is_quantized else 0
        if rank and config.lora.quantize == "nf4" and config.lora.quantize_experts:
            num_quantized += size.expert_parameters
        num_frozen = size.parameters - num_quantized if rank else 0
        if not rank and config.vision.tower == "frozen":
            num_trained, num_frozen = num_trained - size.tower_parameters, size.tower_parameters

        # The critic, the reference and an averaged teacher each copy what the policy trains.
        has_critic = algorithm.advantage_row.baseline == "critic"
        has_reference = bool(algorithm.kl)
        has_ema = bool(algorithm.distill_weight) and config.teacher.model == "ema"
        trained_bytes = (1 + has_critic + has_reference + has_ema) * num_trained * FP32_BYTES
        optimizer_bytes = (1 + has_critic) * num_trained * OPTIMIZER_BYTES[config.optim.states]
        frozen_bytes = (num_frozen + self.teacher_parameters) * dtype_bytes
        quantized_bytes = num_quantized * NF4_BYTES
        learner_bytes = (trained_bytes + optimizer_bytes + frozen_bytes) / self.ranks
        learner_bytes += quantized_bytes  # No rank shards those.
        in_layers = size.linear_parameters + size.expert_parameters
        if self.ranks > 1:  # The embeddings, the head and two layers are whole during a pass.
            num_gathered = size.parameters - in_layers + 2 * in_layers / size.num_layers
            learner_bytes += num_gathered * dtype_bytes
        else:  # A layer's experts are converted or expanded together.
            learner_bytes += size.expert_parameters / size.num_layers * dtype_bytes

        # An engine has the policy whole. Beside the learner, it shares what the learner has whole.
        if self._engine.is_external:
            engine_bytes: float = size.parameters * dtype_bytes
            shared_bytes = 0.0
        else:
            engine_bytes = (num_frozen + num_trained) * dtype_bytes + quantized_bytes
            num_shared = num_frozen + (num_trained if self.precision == "fp32" else 0)
            shared_bytes = quantized_bytes + (num_shared * dtype_bytes if self.ranks == 1 else 0)
        colocated = config.cluster.mode == "sync"
        copy_bytes = engine_bytes - shared_bytes if colocated else 0
        self.external_engine_bytes = copy_bytes if self._engine.is_external else 0
        """The copy of an external engine beside the learner, which it frees while it sleeps."""
        self.resident_bytes: float = learner_bytes + copy_bytes - self.external_engine_bytes
        self.gradient_bytes = num_trained * FP32_BYTES / self.ranks
        self.weight_bytes = self.resident_bytes + self.gradient_bytes
        if self._is_cpu and self.ranks == 1 and not self._engine.is_external:
            self.weight_bytes -= copy_bytes  # It is freed during the update.
        self._offloaded_bytes = 0.0
        """What the native engine moves to main memory if its cache is short."""
        if colocated and not self._engine.is_external and config.rollout.engine != "transformers":
            shares_weights = self.precision == "fp32" and self.ranks == 1
            staying_bytes = num_trained * FP32_BYTES if shares_weights else 0
            self._offloaded_bytes = (trained_bytes + optimizer_bytes - staying_bytes) / self.ranks
        held_bytes = learner_bytes + copy_bytes if colocated else engine_bytes
        self.generation_bytes = self._overhead_bytes + held_bytes / config.rollout.tensor_parallel

    def _count_update(self) -> None:
        size = self.size
        optim = self.config.optim
        num_tokens = self._sequence_tokens
        # One rank makes its packs smaller until they fit, and several cannot.
        if optim.pack_tokens != "auto" and self.ranks > 1:
            num_tokens = max(num_tokens, optim.pack_tokens)
        held_bytes = self._overhead_bytes + self.weight_bytes
        # Each expert that a token goes to also has its own input and output.
        token_elements = 1.5 * size.active_parameters / size.hidden_size
        token_elements += 2 * size.expert_calls * size.hidden_size
        num_patches = self.prompt_pixels / size.patch_pixels
        if self.config.vision.tower == "trained":  # Each patch is a token of the tower's.
            patch_elements = 1.5 * size.tower_parameters / size.tower_width
            token_elements += num_patches * patch_elements / self._sequence_tokens
        else:  # It keeps nothing, so one layer's are all that there is.
            held_bytes += num_patches * TOWER_LAYER_WIDTHS * size.tower_width * self._dtype_bytes
        token_bytes = token_elements * self._dtype_bytes
        is_tight = held_bytes + num_tokens * token_bytes > FULLEST * self._card_bytes
        setting = optim.activation_checkpointing
        self.checkpointing: bool = is_tight if setting == "auto" else setting
        if self.checkpointing:  # One layer's activations, and the input of every layer.
            input_bytes = size.num_layers * size.hidden_size * FP32_BYTES
            token_bytes = token_bytes / size.num_layers + input_bytes
        self._activation_bytes_per_token = token_bytes
        self.update_bytes: float = held_bytes + num_tokens * token_bytes

    @property
    def limits(self) -> Limits:
        """What rollout.max_rows, rollout.cache_gb and optim.pack_tokens come to."""
        rollout, pack_tokens = self.config.rollout, self.config.optim.pack_tokens
        # Every pack computes its prompt again, so it should hold several responses.
        cpu_pack_tokens = min(max(768, 5 * rollout.max_tokens), 2048)
        # It also reads all the experts' weights, of which each of its tokens uses only some.
        cpu_pack_tokens *= min(self.size.parameters // self.size.active_parameters, 4)
        auto = Limits(256, 2 * GIGABYTE, cpu_pack_tokens)
        auto = auto if self._is_cpu else self._gpu_limits()
        return Limits(
            auto.max_rows if rollout.max_rows == "auto" else rollout.max_rows,
            auto.cache_bytes if rollout.cache_gb == "auto" else int(rollout.cache_gb * GIGABYTE),
            auto.pack_tokens if pack_tokens == "auto" else pack_tokens,
            rollout.kv_cache_dtype == "fp8",
        )

    def _gpu_limits(self) -> Limits:
        # Sampling holds about six copies of the logits, and may take a tenth of the card.
        max_rows = 0.1 * self._card_bytes / (6 * self.size.vocab_size * FP32_BYTES)
        free_bytes = self._card_bytes - self.weight_bytes
        pack_tokens = 0.6 * free_bytes / self._activation_bytes_per_token
        cache_bytes = None
        if engine_bytes := self.external_engine_bytes:  # It is fixed before the moments exist.
            held_bytes = engine_bytes + (self.resident_bytes if self.training else engine_bytes)
            cache_bytes = int(max(0.6 * (self._card_bytes - held_bytes), 0.25 * GIGABYTE))
        return Limits(
            _power_of_two(max_rows, 64, 1024), cache_bytes, _power_of_two(pack_tokens, 512, 16384)
        )

    def num_cached_responses(self) -> int:
        """How many of the longest responses, each with its prompt, a GPU's cache has room for."""
        free_bytes = self._card_bytes - self.generation_bytes + self._offloaded_bytes
        cache_bytes = CACHE_SHARE * max(0.0, free_bytes)
        return int(cache_bytes / self._cache_bytes(self._sequence_tokens))

    def written_cache_bytes(self, prompts: int, sampling: GroupSampling) -> float:
        """How much of the cache a full batch of the longest responses writes to.

        A group shares its prompt. A cache without a budget takes what is free, and counts as 0.
        """
        num_responses = min(prompts * sampling.samples, self.limits.max_rows)
        num_tokens = sampling.max_tokens + self.prompt_tokens // sampling.samples
        return min(num_responses * self._cache_bytes(num_tokens), self.limits.cache_bytes or 0)

    def process_bytes(self) -> float:
        """About how much a process on a CPU takes with its full packs and batches."""
        rollout = self.config.rollout
        pack_bytes = self.limits.pack_tokens * self._activation_bytes_per_token
        cache_bytes = self.written_cache_bytes(rollout.prompts, rollout.sampling())
        feature_bytes = self.config.vision.cache_gb * GIGABYTE if self.config.vision.is_on() else 0
        return self.update_bytes + pack_bytes + cache_bytes + feature_bytes

    def fits(self) -> bool:
        return self.peak_bytes <= self._card_bytes

    def problem(self, other_fixes: Sequence[str] = ()) -> str | None:
        """Why the run does not fit, and what would make it."""
        if self.fits():
            return None
        fixes = [
            " ".join(f"--{key} {str(value).lower()}" for key, value in changes.items())
            for changes in islice(self._changes_that_fit(), 3)
        ]
        advice = "Lower rollout.max_tokens, or choose a smaller model or more or larger GPUs."
        if fixes := [*fixes, *other_fixes]:
            advice = f"It would fit with {'; or with '.join(fixes)}."
        where = "for each process" if self._is_cpu else "on each GPU"
        return (
            f"The run needs {self.peak_bytes / GIGABYTE:.1f} GB {where}, and {self.card.name} has "
            f"{self.card.gigabytes:g}. {advice}"
        )

    def enforce(self) -> None:
        """Refuses a run that cannot fit, and says if it fits only by activation checkpointing."""
        if problem := self.problem():
            raise UsageError(problem)
        if self.checkpointing and self.config.optim.activation_checkpointing == "auto":
            log.info(
                f"Activation checkpointing is on, since {self._sequence_tokens:,} tokens of prompt "
                f"and response would leave too little of {self.card.gigabytes:g} GB without it."
            )

    def _changes_that_fit(self) -> Iterator[dict[str, Any]]:
        """For each way to train, the fewest settings that do not change what is learned."""
        config = self.config
        free: list[dict[str, Any]] = []
        if config.optim.activation_checkpointing is False:
            free.append({"optim.activation_checkpointing": True})
        if self.precision == "fp32":
            free.append({"precision": "fp16" if self.card.name in WITHOUT_BF16 else "bf16"})
        if self._engine.is_external and config.rollout.tensor_parallel == 1:
            free.append({"rollout.engine": "auto"})
        all_free = {key: value for change in free for key, value in change.items()}
        adapter = {} if adapter_rank(config, self.size) else {"lora.rank": 16}
        ways: list[dict[str, Any]] = [{}]
        if adapter and self.ranks == 1 and config.optim.states == "fp32":
            ways.append({"optim.states": "8bit"})
        if adapter:
            ways.append(adapter)
        if config.lora.quantize == "off":
            ways.append(adapter | {"lora.quantize": "nf4"})
        for way in ways:
            for changes in (way | extra for extra in ({}, *free, all_free)):
                precision = changes.get("precision", self.precision)
                if replace(self, config=load_config(config, changes), precision=precision).fits():
                    yield changes
                    if not way or way is adapter:  # Nothing more drastic is needed.
                        return
                    break


def _power_of_two(most: float, lowest: int, highest: int) -> int:
    """The largest power of two up to `most`, within the bounds."""
    return 1 << int(math.log2(min(max(most, lowest), highest)))
