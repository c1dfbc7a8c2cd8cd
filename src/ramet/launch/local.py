"""What each process of a run builds for itself: the policy, the engine and the learner."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor

from ramet.config.algorithm import SELF_TEACHERS
from ramet.config.presets import resolve_algorithm, resolved_settings
from ramet.curriculum.base import ShuffledSampler
from ramet.distributed.group import WorkerGroup
from ramet.evaluation.evaluator import Evaluator
from ramet.inference.base import Limits
from ramet.inference.build import build_engine, engine_name
from ramet.launch.process import rank_count
from ramet.launch.resources import total_memory
from ramet.launch.results import ResultReader, WorkerResult, capture_result
from ramet.learner.build import Assembly
from ramet.learner.learner import Learner
from ramet.learner.microbatch import MicroBatchRunner
from ramet.metrics.console import Display
from ramet.models.device import (
    GIGABYTE,
    on_own_device,
    resolve_device_config,
    trains_adapter,
    use_device,
)
from ramet.models.loading import (
    ModelInfo,
    check_same_vocabulary,
    load_policy,
    read_model_info,
    read_size,
    save_model,
)
from ramet.models.lora import adapter_settings
from ramet.models.policy import Policy
from ramet.models.verify import enable_compiling
from ramet.rollout.renderer import Renderer
from ramet.rollout.teacher_prompts import TeacherPrompts
from ramet.rollout.worker import LocalRolloutWorker, RolloutWorker, RolloutWorkers, collect
from ramet.runs import provenance
from ramet.trainer.validate import ResolvedConfig
from ramet.types import DEFAULT_FAMILY, MAIN_SET, Example, Group, GroupRequest, Stream

log = logging.getLogger(__name__)


REUSE_TOKENS = 128
"""With shorter responses, much of a pack is its prompt, and reuse saves little for its memory."""


class ModelSetup:
    """A plan on this machine. Making one checks it against the model, short of loading weights."""

    def __init__(
        self,
        plan: ResolvedConfig,
        display: Display,
        earlier: Mapping[str, Any] | None = None,
        index: int | None = None,
        *,
        training: bool = True,
    ) -> None:
        """`earlier` has the choices of the run's start, or of its first process.

        `index` is that of this process, if there are several on the machine.
        """
        self.plan = plan
        self.display = display
        config = plan.config if index is None else on_own_device(plan.config, index)
        card = self._card(config.model, "model")
        self.size = read_size(card, trusted=config.trust_remote_code)
        if training:
            own = config.rollout
            tokens = plan.steps * own.prompts * own.samples * own.max_tokens
        else:
            problems = sum(map(len, plan.data.sets.values()))
            tokens = problems * config.eval.samples * config.eval_sampling().max_tokens
        ranks = rank_count(config) if training else 1
        self.device_config = resolve_device_config(config, self.size, tokens, ranks, earlier)
        self.reuse_gb = self._reuse_gb(earlier or {}) if training else 0
        self.renderer = Renderer(plan.tasks, card)
        self._engine: str | None = None

    def load(self, device: torch.device | None = None) -> Policy:
        """On another device than the run's, the policy is only to be saved."""
        config, device_config = self.plan.config, self.device_config
        load = partial(
            load_policy,
            config.model,
            lora=config.lora,
            seed=config.seed,
            trusted=config.trust_remote_code,
        )
        if device is not None:
            return load(device)
        log.info(
            "Loading %s on %s, in %s.", config.model, device_config.name, device_config.precision
        )
        use_device(device_config.device)
        return load(device_config.device, kernels=device_config.kernels, dtype=device_config.dtype)

    def compile_update(self, policy: Policy) -> None:
        if self.device_config.compile and policy.fast:
            log.info("Compiling the update. Torch keeps the result for later runs.")
            if reason := enable_compiling(policy, self.device_config.dtype):
                log.warning("The update cannot be compiled (%s). It runs eagerly.", reason)

    def rollouts(
        self,
        policy: Policy,
        *,
        own_copy: bool = False,
        training: bool = True,
        updated_here: bool = False,
    ) -> dict[Stream, LocalRolloutWorker]:
        """In half precision a copy of the policy generates, as it does if that is to be sharded."""
        config, device_config = self.plan.config, self.device_config
        limits = Limits(
            device_config.max_rows, device_config.cache_bytes, device_config.pack_tokens
        )
        if updated_here:
            limits = replace(limits, kept_bytes=int(self.reuse_gb * GIGABYTE))
        if limits.kept_bytes and device_config.precision != "fp32":
            policy = policy.generating_copy(device_config.dtype)
        elif own_copy or device_config.precision != "fp32":
            policy = policy.frozen_copy(device_config.dtype)
        if device_config.compile and policy.fast:
            log.info("Compiling generation.")
        engine = build_engine(
            policy,
            limits,
            self.renderer.chat.decode,
            config.rollout.engine,
            compiles=device_config.compile,
        )
        self._engine = engine.name
        trained = LocalRolloutWorker(
            engine,
            self.renderer,
            self.plan.grader,
            config.rollout.sampling(),
            config.rollout.truncated,
            config.seed,
            on_tokens=self.display.count_tokens,
        )
        held_out = replace(trained, sampling=config.eval_sampling(), truncated="grade")
        if training and resolve_algorithm(config).distill_weight:
            trained.hints = self._hints()
        return {Stream.TRAIN: trained, Stream.EVAL: held_out}

    def _reuse_gb(self, earlier: Mapping[str, Any]) -> float:
        """What the setting `rollout.reuse_gb` comes to."""
        config, own = self.plan.config, self.plan.config.rollout
        one_cpu = self.device_config.device.type == "cpu" and rank_count(config) == 1
        if not one_cpu or trains_adapter(config, self.size):
            return 0
        if own.reuse_gb != "auto":
            return own.reuse_gb
        if "rollout.reuse_gb" in earlier:
            return float(earlier["rollout.reuse_gb"])
        return min(1.3, total_memory() / 16 / GIGABYTE) if own.max_tokens >= REUSE_TOKENS else 0

    def evaluator(self, rollouts: RolloutWorker) -> Evaluator:
        plan, config = self.plan, self.plan.config
        ks, failures = config.eval.ks(), config.task.max_failures
        return Evaluator(rollouts, plan.data, plan.eval_families, ks, failures, self.display)

    def check_training(self) -> Assembly:
        """Makes the checks that training needs, and returns what then makes the learner."""
        plan, config = self.plan, self.plan.config
        train, longest, setting = plan.data.train, config.rollout.max_tokens, "rollout.max_tokens"
        self.renderer.check_lengths(train, longest, setting, plan.families)
        if config.eval.every:
            self.check_eval_lengths()
        if resolve_algorithm(config).distill_weight and config.teacher.model not in SELF_TEACHERS:
            card = self._card(config.teacher.model, "teacher.model")
            check_same_vocabulary(self.renderer.chat.info, card)
            self.renderer.check_lengths(train, longest, setting, plan.families, card)
        return Assembly(config, plan.gated)

    def _hints(self) -> TeacherPrompts:
        teacher, card = self.plan.config.teacher, self.renderer.chat.info
        if teacher.model not in SELF_TEACHERS:
            card = self._card(teacher.model, "teacher.model")
        return TeacherPrompts(self.renderer, teacher, card.context)

    def _card(self, name: str, setting: str) -> ModelInfo:
        return read_model_info(name, setting, trusted=self.plan.config.trust_remote_code)

    def check_eval_lengths(self) -> None:
        config = self.plan.config
        setting = "rollout.max_tokens" if config.eval.max_tokens == "auto" else "eval.max_tokens"
        for name, problems in self.plan.data.sets.items():
            families = [DEFAULT_FAMILY, *(self.plan.eval_families if name == MAIN_SET else ())]
            self.renderer.check_lengths(
                problems, config.eval_sampling().max_tokens, setting, families
            )

    def warm_batches(self) -> list[list[Example]]:
        config, train = self.plan.config, self.plan.data.train
        order = ShuffledSampler(len(train), f"{config.seed}/{Stream.WARMSTART.value}")
        batches = [
            [self.renderer.reference(train[index]) for index in order.draw(config.warmstart.batch)]
            for _ in range(config.warmstart.steps)
        ]
        lengths = [len(example.completion) for batch in batches for example in batch]
        if lengths and median(lengths) > config.rollout.max_tokens:
            log.warning(
                "Most reference solutions are longer than the %d tokens that a response may have. "
                "Raise rollout.max_tokens.",
                config.rollout.max_tokens,
            )
        return batches

    def info(self, policy: Policy) -> dict[str, Any]:
        """The contents of run.json."""
        config, device_config, chat = self.plan.config, self.device_config, self.renderer.chat
        data = self.plan.data
        resolved = {
            "steps": self.plan.steps,
            **device_config.choices(),
            "rollout.engine": self._engine or engine_name(policy, config.rollout.engine),
            "rollout.max_rows": device_config.max_rows,
            "rollout.reuse_gb": self.reuse_gb,
            "task.name": data.train[0].task,
            "task.frame": chat.frame.name,
            "task.reply_prefix": self.renderer.prompt(data.train[0]).prefill,
            "rollout.cache_gb": device_config.cache_bytes and device_config.cache_bytes / GIGABYTE,
            **resolved_settings(config, self.plan.gated),
            **{f"lora.{name}": value for name, value in adapter_settings(policy.model).items()},
            "optim.pack_tokens": device_config.pack_tokens,
            "prompting.use": list(self.plan.families),
            "eval.k": config.eval.ks(),
            "eval.max_tokens": config.eval_sampling().max_tokens,
        }
        return {
            "versions": provenance.versions(),
            "hardware": provenance.hardware(device_config.name),
            "hashes": self.plan.hashes,
            "resolved": resolved,
            "fast_path": policy.fast,
            "problems": {"train": len(data.train)}
            | {f"eval/{name}".rstrip("/"): len(found) for name, found in data.sets.items()},
        }

    def export(self, policy: Policy, path: Path) -> None:
        config, chat = self.plan.config, self.renderer.chat
        save_model(
            policy,
            chat.info,
            self.renderer.standalone_template(self.plan.data.train[0]),
            path,
            eos_token_id=sorted(chat.end_tokens) or None,
            max_new_tokens=config.rollout.max_tokens,
            temperature=config.rollout.temperature,
            top_p=config.rollout.top_p,
            top_k=config.rollout.top_k,
        )


SHARED_METHODS = ("step", "imitate", "whole_weights", "whole_state", "restore", "start_from")
"""Those of the learner in which every rank takes part."""


class LearnerRank:
    def __init__(
        self,
        machine: ModelSetup,
        assembly: Assembly,
        workers: WorkerGroup,
        steps: int,
        *,
        generates: bool,
    ) -> None:
        self._machine, self._workers = machine, workers
        policy, device_config = machine.load(), machine.device_config
        self.local: dict[Stream, LocalRolloutWorker] = {}
        if generates:
            self.local = machine.rollouts(policy, own_copy=workers.size > 1, updated_here=True)
        machine.compile_update(policy)
        runner = MicroBatchRunner(device_config.pack_tokens, device_config.dtype, workers)
        self.learner: Learner = assembly.learner(policy, runner, steps)
        self.sources: RolloutWorkers = self.local
        self.seen_by_all = workers.collective(
            lambda path: all(workers.all_gather(Path.exists(path)))
        )
        if workers.size > 1:
            for name in SHARED_METHODS:
                setattr(self.learner, name, workers.collective(getattr(self.learner, name)))
            split = _RankRollouts(
                workers.collective(self._refresh), workers.collective(self._generate)
            )
            self.sources = dict.fromkeys(self.local, split)

    def export(self, path: Path) -> None:
        policy = self.learner.policy
        if self._workers.size > 1:
            policy = self._machine.load(torch.device("cpu"))
            policy.load(self.learner.full_weights())
        self._machine.export(policy, path)

    def _refresh(self) -> None:
        self.local[Stream.TRAIN].load(self.learner.weights())

    def _generate(self, requests: Sequence[GroupRequest]) -> list[WorkerResult]:
        own = requests[self._workers.rank :: self._workers.size]
        return self._workers.all_gather(
            capture_result(lambda: collect(self.local[requests[0].stream], own))
        )


@dataclass(slots=True)
class _RankRollouts:
    """Rollouts for which each rank generates and grades its share of the draws."""

    refresh: Callable[[], None]
    generate: Callable[[Sequence[GroupRequest]], list[WorkerResult]]
    _waiting: tuple[GroupRequest, ...] = ()
    _relay: ResultReader = field(default_factory=ResultReader)

    def load(self, weights: dict[str, Tensor]) -> None:
        self.refresh()  # These are one rank's shards. Each rank has its own at hand.

    def submit(self, requests: Sequence[GroupRequest]) -> None:
        self._waiting += tuple(requests)

    def take(self) -> list[Group]:
        requests, self._waiting = self._waiting, ()
        return self._relay.groups(self.generate(requests))
