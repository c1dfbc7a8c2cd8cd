"""Whether a run fits a GPU that is not here, from the settings and the model's config alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ramet.check.golds import Findings
from ramet.config import Config
from ramet.config.algorithm import SELF_TEACHERS
from ramet.config.load import load_config
from ramet.config.presets import resolve_algorithm
from ramet.launch.gpus import GIGABYTES, WITHOUT_BF16, Card
from ramet.launch.memory import activation_bytes, trains_adapter, weight_memory
from ramet.launch.process import rollout_gpus
from ramet.models.device import GIGABYTE
from ramet.models.loading import ModelSize, read_size

OVERHEAD = 1.5 * GIGABYTE
"""CUDA's context, its libraries' workspaces and a slice of the logits."""
PROMPT_TOKENS = 256
"""The length that is assumed for a prompt, unless rollout.max_prompt_tokens bounds it."""
MOST_GPUS = 8


@dataclass(frozen=True, slots=True)
class Estimate:
    """The least memory, in bytes, that a run needs on each GPU."""

    weights: float
    """With the gradients and moments."""
    update: float
    generation: float
    """Without the KV cache, which takes what is left."""
    response: float
    """The cache of one response and its prompt."""

    @property
    def peak(self) -> float:
        return max(self.update, self.generation + self.response)


@dataclass(frozen=True, slots=True)
class Planner:
    """Estimates for one model and its teacher, under any settings and on any card."""

    size: ModelSize
    teacher_parameters: int

    @classmethod
    def of(cls, config: Config) -> "Planner":
        trusted, name = config.trust_remote_code, config.teacher.model
        other = resolve_algorithm(config).distill_weight and name not in SELF_TEACHERS
        teacher = read_size(name, trusted=trusted).parameters if other else 0
        return cls(read_size(config.model, trusted=trusted), teacher)

    def estimate(self, config: Config, card: Card) -> Estimate:
        size, rollout, ranks = self.size, config.rollout, config.cluster.workers
        computed = 4 if _precision(config, card) == "fp32" else 2
        memory = weight_memory(config, size, computed, ranks)
        held = OVERHEAD + memory.resident + computed * self.teacher_parameters / ranks
        sequence = (rollout.max_prompt_tokens or PROMPT_TOKENS) + rollout.max_tokens
        pack = config.optim.pack_tokens
        # One rank makes its packs smaller until they fit, and several cannot.
        tokens = sequence if pack == "auto" or ranks == 1 else max(sequence, pack)
        checkpointing = config.optim.activation_checkpointing
        update = held + memory.gradients + tokens * activation_bytes(size, computed, checkpointing)
        generation = held + memory.sleeping
        response = 2 * size.layers * size.key_size * computed * sequence
        if config.cluster.mode == "async":
            generation = OVERHEAD + memory.rollout_worker / rollout.tensor_parallel
            response //= rollout.tensor_parallel
        if rollout.cache_gb != "auto" and rollout.engine == "vllm":  # It takes all of that at once.
            generation += max(0, rollout.cache_gb * GIGABYTE - response)
        return Estimate(held - OVERHEAD + memory.gradients, update, generation, response)

    def fits(self, config: Config, card: Card) -> bool:
        return self.estimate(config, card).peak <= card.gigabytes * GIGABYTE

    def problem(self, config: Config, card: Card) -> str | None:
        """Why the run does not fit, and what would make it."""
        if self.fits(config, card):
            return None
        fixes = [
            " ".join(f"--{key} {str(value).lower()}" for key, value in changes.items())
            for changes in islice(self._changes_that_fit(config, card), 3)
        ]
        fixes += self._hardware_that_fits(config, card)
        needed = self.estimate(config, card).peak / GIGABYTE
        advice = f"It would fit with {'; or with '.join(fixes)}." if fixes else ""
        return (
            f"The run needs {needed:.1f} GB on each GPU, and {card.name} has {card.gigabytes}. "
            f"{advice or 'Choose a smaller model, or an adapter on more or larger GPUs.'}"
        )

    def _changes_that_fit(self, config: Config, card: Card) -> Iterator[dict[str, Any]]:
        """For each way to train, the fewest settings that do not change what is learned."""
        free: list[dict[str, Any]] = []
        if not config.optim.activation_checkpointing:
            free.append({"optim.activation_checkpointing": True})
        if _precision(config, card) == "fp32":
            free.append({"precision": "fp16" if card.name in WITHOUT_BF16 else "bf16"})
        if config.rollout.engine == "vllm" and config.rollout.tensor_parallel == 1:
            free.append({"rollout.engine": "auto"})
        adapter = {} if trains_adapter(config, self.size) else {"lora.rank": 16}
        ways: list[dict[str, Any]] = [{}]
        if adapter and config.cluster.workers == 1 and config.optim.states == "fp32":
            ways.append({"optim.states": "8bit"})
        if adapter:
            ways.append(adapter)
        if config.lora.quantize == "off":
            ways.append(adapter | {"lora.quantize": "nf4"})
        for way in ways:
            for extra in ({}, *free, {key: own[key] for own in free for key in own}):
                if self.fits(load_config(config, way | extra), card):
                    yield way | extra
                    if not way or way is adapter:  # Nothing more drastic is needed.
                        return
                    break

    def _hardware_that_fits(self, config: Config, card: Card) -> list[str]:
        others = rollout_gpus(config)
        counts = [
            f"--gpu {card.name}:{ranks + others}"
            for ranks in range(config.cluster.workers + 1, MOST_GPUS - others + 1)
            if config.optim.states == "fp32"
            and self.fits(load_config(config, {"cluster.workers": ranks}), card)
        ]
        count = config.cluster.workers + others
        larger = [
            f"--gpu {name}:{count}".removesuffix(":1")
            for name, gigabytes in GIGABYTES.items()
            if gigabytes > card.gigabytes and self.fits(config, Card(name, gigabytes))
        ]
        return counts[:1] + larger[:1]


def plan_run(config: Config, card: Card) -> Findings:
    planner, findings = Planner.of(config), Findings()
    estimate, rollout = planner.estimate(config, card), config.rollout
    room = int(0.7 * max(0.0, card.gigabytes * GIGABYTE - estimate.generation) / estimate.response)
    tokens = (rollout.max_prompt_tokens or PROMPT_TOKENS, rollout.max_tokens)
    findings.figures = {
        "Model": f"{config.model}, {planner.size.parameters / 1e9:.2f} billion parameters",
        "GPUs": f"{config.cluster.workers + rollout_gpus(config)} x {card.name}, computing in "
        f"{_precision(config, card)}",
        "Memory": f"about {estimate.peak / GIGABYTE:.1f} GB of {card.gigabytes} GB on each GPU",
        "Weights": f"{estimate.weights / GIGABYTE:.1f} GB, with gradients and moments",
        "Update": f"{estimate.update / GIGABYTE:.1f} GB for a prompt of {tokens[0]:,} tokens and "
        f"a response of {tokens[1]:,}",
        "Generation": f"{estimate.generation / GIGABYTE:.1f} GB, which leaves a cache for about "
        f"{room:,} such responses at a time",
    }
    if problem := planner.problem(config, card):
        findings.add(problem, fatal=True)
    return findings


def _precision(config: Config, card: Card) -> str:
    if config.precision != "auto":
        return config.precision
    return "fp32" if card.name in WITHOUT_BF16 else "bf16"
