"""What each process of a run builds for itself: the policy, the engine and the learner."""

import logging
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ramet.config import Config
from ramet.config.algorithm import SELF_TEACHERS
from ramet.config.presets import resolve_algorithm
from ramet.distributed.group import WorkerGroup
from ramet.errors import UsageError
from ramet.inference.base import Limits
from ramet.inference.build import build_engine
from ramet.launch.device import on_own_device, resolve_device_config
from ramet.launch.process import rank_count
from ramet.learner.build import build_learner
from ramet.learner.microbatch import MicroBatchRunner
from ramet.models.device import GIGABYTE, use_device
from ramet.models.loading import load_policy, read_model_info, read_size, save_model
from ramet.models.policy import Policy
from ramet.models.verify import enable_compiling
from ramet.rewards.grader import Grader
from ramet.rollout.renderer import Renderer
from ramet.rollout.teacher_prompts import TeacherPrompts
from ramet.rollout.worker import LocalRolloutWorker, RolloutWorker, collect
from ramet.types import Group, GroupRequest, Problem, Stream

log = logging.getLogger(__name__)

COLLECTIVE = ("step", "sft_step", "full_weights", "full_state_dict", "restore", "start_from")
"""The learner's methods in which every rank takes part."""


class ModelSetup:
    """A run's model on this machine, short of its weights: its tokenizer, size and device."""

    def __init__(
        self,
        config: Config,
        grader: Grader,
        earlier: Mapping[str, Any] | None = None,
        local_rank: int | None = None,
        *,
        tokens: int = 0,
        training: bool = True,
    ) -> None:
        """`earlier` and `tokens` are for `resolve_device_config`. `local_rank` chooses a GPU."""
        self.config, self._grader = config, grader
        trusted = config.trust_remote_code
        self.info = self.teacher_info = read_model_info(config.model, trusted=trusted)
        self.size = read_size(self.info, trusted=trusted)
        placed = config if local_rank is None else on_own_device(config, local_rank)
        ranks = rank_count(config.cluster) if training else 1
        self.device_config = resolve_device_config(placed, self.size, tokens, ranks, earlier)
        self.renderer = Renderer(grader.tasks, self.info)
        self.distills = training and bool(resolve_algorithm(config).distill_weight)
        if self.distills and (name := config.teacher.model) not in SELF_TEACHERS:
            self.teacher_info = read_model_info(name, "teacher.model", trusted=trusted)
        self.on_tokens: Callable[[int], None] = lambda count: None

    def load_policy(self) -> Policy:
        config, own = self.config, self.device_config
        log.info("Loading %s on %s, in %s.", config.model, own.name, own.precision)
        use_device(own.device)
        return self.load_on(own.device, kernels=own.kernels, dtype=own.dtype)

    def load_on(self, device: torch.device, **options: Any) -> Policy:
        config, trusted = self.config, self.config.trust_remote_code
        return load_policy(
            config.model, device, config.lora, config.seed, trusted=trusted, **options
        )

    def build_rollouts(
        self, policy: Policy, *, own_copy: bool = False, reuse_gb: float = 0
    ) -> dict[Stream, LocalRolloutWorker]:
        """The workers for training and for evaluation, which share one engine.

        In half precision a copy of the policy generates. One to be sharded needs it too.
        """
        config, own, rollout = self.config, self.device_config, self.config.rollout
        limits = Limits(own.max_rows, own.cache_bytes, own.pack_tokens, int(reuse_gb * GIGABYTE))
        if reuse_gb and own.precision != "fp32":
            policy = policy.generating_copy(own.dtype)
        elif own_copy or own.precision != "fp32":
            policy = policy.frozen_copy(own.dtype)
        if own.compile and policy.fast:
            log.info("Compiling generation.")
        decode = self.renderer.chat.decode
        engine = build_engine(policy, limits, decode, rollout.engine, compiles=own.compile)
        train = LocalRolloutWorker(
            engine, self.renderer, self._grader, rollout.sampling(), rollout.truncated, config.seed
        )
        train.on_tokens = self.on_tokens
        held_out = replace(train, sampling=config.eval_sampling(), truncated="grade")
        if self.distills:
            train.hints = TeacherPrompts(self.renderer, config.teacher, self.teacher_info.context)
        return {Stream.TRAIN: train, Stream.EVAL: held_out}


@dataclass(slots=True)
class WorkerResult:
    """Groups from another process, with the warnings and any mistake that came up there."""

    groups: list[Group] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    mistake: UsageError | None = None


def capture_result(work: Callable[[], list[Group]]) -> WorkerResult:
    """Does the work, and keeps its warnings and any `UsageError` for the process that asked."""
    result, logger, kept = WorkerResult(), logging.getLogger("ramet"), BufferingHandler(sys.maxsize)
    before = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [kept], False
    try:
        result.groups = work()
    except UsageError as error:
        result.mistake = error
    finally:
        logger.handlers, logger.propagate = before
    result.warnings = [line.getMessage() for line in kept.buffer if line.levelno >= logging.WARNING]
    return result


class ResultReader:
    """Unpacks results, and shows each warning once however many processes gave it."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def groups(self, replies: Iterable[WorkerResult]) -> list[Group]:
        groups = []
        for reply in replies:
            for warning in (text for text in reply.warnings if text not in self._given):
                self._given.add(warning)
                log.warning("%s", warning)
            if reply.mistake is not None:
                raise reply.mistake
            groups += reply.groups
        return groups


@dataclass(frozen=True, slots=True)
class WorkerInit:
    """What rank 0 has worked out, so that the other ranks need not read the data."""

    config: Config
    steps: int
    gated: tuple[str, ...]
    choices: dict[str, Any]
    generates: bool
    """False if Ray actors generate."""


class LearnerRank:
    """One rank's learner and rollout workers. On rank 0, their methods drive all the ranks."""

    def __init__(self, setup: ModelSetup, init: WorkerInit, workers: WorkerGroup) -> None:
        self._setup, self._workers = setup, workers
        policy, own = setup.load_policy(), setup.device_config
        self.local: dict[Stream, LocalRolloutWorker] = {}
        if init.generates:
            self.local = setup.build_rollouts(
                policy, own_copy=workers.size > 1, reuse_gb=own.reuse_gb
            )
        if own.compile and policy.fast:
            log.info("Compiling the update. Torch keeps the result for later runs.")
            if reason := enable_compiling(policy, own.dtype):
                log.warning("The update cannot be compiled (%s). It runs eagerly.", reason)
        runner = MicroBatchRunner(own.pack_tokens, own.dtype, workers)
        self.learner = build_learner(init.config, policy, runner, init.steps, init.gated)
        self.rollouts: Mapping[Stream, RolloutWorker] = self.local
        self.seen_by_all = workers.collective(lambda path: all(workers.all_gather(path.exists())))
        if workers.size > 1:
            for name in COLLECTIVE:
                setattr(self.learner, name, workers.collective(getattr(self.learner, name)))
            split = _RankRollouts(
                workers.collective(self._refresh), workers.collective(self._generate)
            )
            self.rollouts = dict.fromkeys(self.local, split)

    def export(self, problem: Problem, path: Path) -> None:
        """Saves the policy, with a chat template that makes prompts like this problem's."""
        setup, policy, rollout = self._setup, self.learner.policy, self._setup.config.rollout
        if self._workers.size > 1:
            policy = setup.load_on(torch.device("cpu"))
            policy.load(self.learner.full_weights())
        sampling = rollout.model_dump(include={"temperature", "top_p", "top_k"})
        sampling["max_new_tokens"] = rollout.max_tokens
        sampling["eos_token_id"] = sorted(setup.renderer.chat.end_tokens) or None
        save_model(
            policy, setup.info, setup.renderer.standalone_template(problem), path, **sampling
        )

    def _refresh(self) -> None:
        self.local[Stream.TRAIN].update_weights(self.learner.weights())

    def _generate(self, requests: Sequence[GroupRequest]) -> list[WorkerResult]:
        worker, own = (
            self.local[requests[0].stream],
            requests[self._workers.rank :: self._workers.size],
        )
        return self._workers.all_gather(capture_result(lambda: collect(worker, own)))


@dataclass(slots=True)
class _RankRollouts:
    """A `RolloutWorker` for which each rank generates and grades its share of the requests."""

    refresh: Callable[[], None]
    generate: Callable[[Sequence[GroupRequest]], list[WorkerResult]]
    _waiting: tuple[GroupRequest, ...] = ()
    _reader: ResultReader = field(default_factory=ResultReader)

    def update_weights(self, weights: dict[str, Tensor]) -> None:
        self.refresh()  # These are one rank's shards. Each rank has its own at hand.

    def submit(self, requests: Sequence[GroupRequest]) -> None:
        self._waiting += tuple(requests)

    def take(self) -> list[Group]:
        requests, self._waiting = self._waiting, ()
        return self._reader.groups(self.generate(requests))
