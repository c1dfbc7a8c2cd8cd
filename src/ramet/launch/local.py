"""A run's model on this machine, and the policy, engine and rollout workers made from it."""

import gc
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from heapq import nlargest
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

import torch

from ramet.config import Config
from ramet.config.algorithm import SELF_TEACHERS
from ramet.config.engines import ENGINES
from ramet.config.load import load_config
from ramet.config.presets import resolve_algorithm, resolve_teacher
from ramet.distributed.checkpoint import load_tensors
from ramet.errors import EngineError, UsageError, naming_task
from ramet.inference.base import ExternalModel, Generator
from ramet.inference.build import (
    Probe,
    build_engine,
    check_external,
    open_external,
    probe_mismatch,
    sample_probe,
)
from ramet.inference.vllm import explaining_failure
from ramet.launch.device import DeviceConfig, resolve_device_config
from ramet.launch.process import rank_count, torchrun_env
from ramet.launch.tower import most_pictured, read_model
from ramet.learner.microbatch import MicroBatchRunner
from ramet.models.device import use_device
from ramet.models.loading import build_policy, read_model_info, read_size
from ramet.models.policy import Policy
from ramet.models.size import ModelSize
from ramet.models.vision import Vision
from ramet.rollout.agents import agent_class
from ramet.rollout.chat_format import choose_frame
from ramet.rollout.demonstrations import Demonstrations
from ramet.rollout.mix import Mix
from ramet.rollout.renderer import Renderer
from ramet.rollout.teacher_prompts import TeacherPrompts
from ramet.rollout.worker import LocalRolloutWorker
from ramet.types import DEFAULT_FAMILY, Group, Problem, Prompt, Stream, distinct

log = logging.getLogger(__name__)

T = TypeVar("T")
ROUTER_LOSS = "algorithm.router_loss"


class ModelSetup:
    """A run's model on this machine, short of its weights: its tokenizer, size and device."""

    def __init__(
        self,
        config: Config,
        mix: Mix,
        earlier: Mapping[str, Any] | None = None,
        local_rank: int | None = None,
        *,
        tokens: int = 0,
        training: bool = True,
        problems: Sequence[Problem] = (),
        asked: Iterable[Problem] | None = None,
    ) -> None:
        """`local_rank` chooses a GPU. `earlier`, `tokens` and the lengths of the training
        `problems` are for `resolve_device_config`. `asked` is all the problems, if known."""
        self._mix, self._training = mix, training
        trusted = config.trust_remote_code
        config, self.info = read_model(config, asked, earlier)
        self.teacher_info = self.info
        self.size = read_size(
            config.model, trusted=trusted, targets=config.lora.targets, whole=config.vision.is_on()
        )
        self.renderers: dict[str, Renderer] = {}
        for name, task in mix.items():
            with naming_task(name):
                agent_class(task.config)
                self.renderers[name] = Renderer(task.kinds, self.info, task.environments.tools)
        chats = [renderer.chat for renderer in self.renderers.values()]
        self.decode = chats[0].decode
        self.end_tokens = frozenset[int]().union(*(chat.end_tokens for chat in chats))
        self.demonstrations = Demonstrations(mix, self.renderers, config.rollout, config.seed)
        self.add_hints: Callable[[Group], Group] = lambda group: group
        if training and resolve_algorithm(config).distill_weight:
            if (name := config.teacher.model) not in SELF_TEACHERS:
                self.teacher_info = read_model_info(
                    name, "teacher.model", trusted=trusted, vision=config.vision
                )
            teacher = resolve_teacher(config)
            self.add_hints = TeacherPrompts(self.renderers, teacher, self.teacher_info.context)
        self._device = config.device
        if local_rank is not None and config.device != "cpu" and torch.cuda.is_available():
            self._device = f"cuda:{local_rank}"
        ranks = rank_count(config.cluster) if training else 1
        # Only the longest rows are tokenised, since there may be a million.
        longest = nlargest(8, distinct(problems), key=lambda problem: len(str(problem.row)))
        pixels = 0
        if self.info.processor:
            largest, pixels = most_pictured(problems, self.info.processor)
            longest += largest
        self._has_pictures = pixels > 0
        prompt = max((len(self.prompt(problem).token_ids) for problem in longest), default=0)
        self._resolve: Callable[[Config], DeviceConfig] = lambda placed: resolve_device_config(
            placed,
            self.size,
            tokens,
            ranks,
            earlier,
            training=training,
            prompt_tokens=prompt,
            prompt_pixels=pixels,
        )
        self._earlier_engine = (earlier or {}).get("rollout.engine")
        self._built: Policy | None = None
        self._fit(_with_router_loss(config, self.size, earlier or {}) if training else config)
        self.on_tokens: Callable[[int], None] = lambda count: None

    def _fit(self, config: Config) -> None:
        """Works out all that depends on the device or on the engine."""
        self.config = config
        fitted = self._resolve(config.model_copy(update={"device": self._device}))
        self.device_config, self.limits = fitted, fitted.memory.limits
        self.has_external_engine = ENGINES[config.rollout.engine].is_external
        if self.has_external_engine:
            trusted = config.trust_remote_code
            split = config.rollout.tensor_parallel if self._training else 1
            self._external_model = ExternalModel(
                self.info.name,
                trusted,
                fitted.device,
                fitted.dtype,
                fitted.compile,
                split,
                self.info.processor,
            )
            check_external(self._external_model, self.size.num_heads)

    @contextmanager
    def with_best_engine(
        self, start: Callable[[], AbstractContextManager[T]], policy: Policy | None = None
    ) -> Iterator[T]:
        """Enters what `start` gives, with rollout.engine settled in `config`.

        If `auto` comes to vLLM, and that cannot serve the model, it starts again without it.
        """
        with ExitStack() as stack:
            is_trial = self.config.rollout.engine == "auto" and self._choose_engine(policy)
            try:
                started: T | None = stack.enter_context(start())
            except EngineError as error:
                if not is_trial:
                    raise
                if torchrun_env():  # Its other ranks have ended, and cannot be started again.
                    fix = "Set rollout.engine to transformers."
                    raise EngineError(error.args[0], fix) from error
                self._fall_back(error.args[0])
                started = None
            if started is None:
                gc.collect()  # Outside the handler, whose traceback keeps the first models alive.
                started = stack.enter_context(start())
            yield started

    def _choose_engine(self, policy: Policy | None) -> bool:
        """Returns whether it has chosen vLLM. A resumed run has the engine that it began with."""
        name = self._earlier_engine
        if name is None and find_spec(ENGINES["vllm"].package):
            if policy is None:
                policy = self._built = self.build_policy()
            name = "native" if policy.fast else "vllm"
        try:
            if name in ("transformers", "vllm"):
                self._fit(load_config(self.config, {"rollout.engine": name}))
        except EngineError as error:
            self._fall_back(error.args[0])
        if self.has_external_engine and self._training and not self.device_config.memory.fits():
            self._fall_back("There is no room for vLLM's own copy of the weights")
        return self.has_external_engine

    def _fall_back(self, reason: str) -> None:
        """To the native engine if that can serve the model, as in a run that began with vLLM."""
        log.warning("%s. Going on without vLLM.", reason)
        self._fit(load_config(self.config, {"rollout.engine": "auto"}))

    def prompt(self, problem: Problem, family: str = DEFAULT_FAMILY) -> Prompt:
        return self.renderers[problem.task].prompt(problem, family)

    def check_lengths(self, problems: Sequence[Problem], *limits: Any) -> None:
        """`Renderer.check_lengths`, for each task's problems."""
        for task, members in groupby(problems, lambda problem: problem.task):
            self.renderers[task].check_lengths([*members], *limits)

    def build_policy(self) -> Policy:
        """The policy on the meta device, without its weights."""
        if self._built is not None:
            policy, self._built = self._built, None
            return policy
        config, fitted = self.config, self.device_config
        log.info("Loading %s on %s, in %s.", config.model, fitted.name, fitted.precision)
        use_device(fitted.device)
        policy = build_policy(
            config.model,
            fitted.device,
            config.lora,
            seed=config.seed,
            trusted=config.trust_remote_code,
            kernels=fitted.kernels,
            dtype=fitted.dtype,
            vision=Vision.of(self.info.processor, config.vision),
        )
        if policy.vision and policy.vision.refusal and self._has_pictures:
            raise UsageError(policy.vision.refusal)
        return policy

    def load_for_generation(self, checkpoint: Path | None = None) -> Policy:
        """The policy in the compute type alone, with a checkpoint's weights if one is given."""
        policy = self.build_policy().frozen_copy(self.device_config.dtype).materialize()
        if checkpoint is not None:
            policy.load(load_tensors(checkpoint, like=None))
        return policy

    def usage(self, problems: Sequence[Problem]) -> dict[str, Any]:
        """The chat template and generation settings that make a saved model act as in training.

        There is a problem for each task. If their templates differ, none is the model's default.
        """
        rollout = self.config.rollout
        generation = rollout.model_dump(include={"temperature", "top_p", "top_k"})
        if rollout.min_p:
            generation["min_p"] = rollout.min_p
        generation["max_new_tokens"] = rollout.max_tokens
        generation["eos_token_id"] = sorted(self.end_tokens) or None
        templates = {self.renderers[p.task].standalone_template(p) for p in problems}
        if len(templates) > 1:
            templates = {choose_frame(self.info, self.config.task.frame, {}).standalone("", "")}
        return {"chat_template": templates.pop(), "generation": generation}

    def build_engine(self, policy: Policy) -> Generator:
        """The native engine or that of transformers, which generates with this very policy."""
        compiles = self.device_config.compile
        if compiles and policy.fast:
            log.info("Compiling generation.")
        setting = self.config.rollout.engine
        return build_engine(policy, self.limits, self.decode, setting, compiles=compiles)

    def open_external(self, policy: Policy | None) -> AbstractContextManager[Generator]:
        return open_external(policy, self._external_model, self.limits, self.decode)

    def open_engine(self, policy: Policy) -> AbstractContextManager[Generator]:
        """The engine that the settings choose, for a policy that is not being trained."""
        return self.with_best_engine(partial(self._open_engine, policy), policy)

    @contextmanager
    def _open_engine(self, policy: Policy) -> Iterator[Generator]:
        if not self.has_external_engine:
            yield self.build_engine(policy)
            return
        runner = MicroBatchRunner(self.limits.pack_tokens, self.device_config.dtype)
        with self.open_external(policy) as engine:
            self.check_probe(self.probe(engine), policy, runner)
            yield engine

    def probe(self, engine: Generator) -> Probe:
        with explaining_failure(self.info.name):
            temperature = self.config.rollout.temperature
            probe = sample_probe(engine, self.info.vocabulary, temperature, self.info.processor)
        engine.sleep()
        return probe

    def check_probe(self, probe: Probe, policy: Policy, runner: MicroBatchRunner) -> None:
        """Refuses an engine whose model is not the policy, as when it has missed a weight."""
        if policy.both_ways != "never" and policy.device.type == "cpu":  # Rounding can hide this.
            raise EngineError(
                f"On a CPU, vLLM does not let a picture's tokens see its later ones, as those of "
                f"{self.info.name} must",
                "Choose another rollout.engine.",
            )
        examples, temperature = [example for example, _ in probe], self.config.rollout.temperature
        expected = runner.logprobs(policy, examples, temperature)
        if mismatch := probe_mismatch(probe, expected, runner.dtype):
            raise EngineError(
                f"{self.config.rollout.engine} cannot serve {self.info.name}: {mismatch}, so it "
                "runs another model",
                "Choose another rollout.engine.",
            )

    def build_rollouts(self, engine: Generator) -> dict[Stream, LocalRolloutWorker]:
        """The workers for training and for evaluation, which share the engine."""
        config, rollout = self.config, self.config.rollout
        train = LocalRolloutWorker(
            engine, self._mix, self.renderers, rollout.sampling(), rollout.truncated, config.seed
        )
        train = replace(train, limits=rollout, on_tokens=self.on_tokens)
        truncated = "grade" if rollout.truncated == "grade" else "auto"
        held_out = replace(train, sampling=config.eval_sampling(), truncated=truncated)
        return {Stream.TRAIN: train, Stream.EVAL: held_out}


def _with_router_loss(config: Config, size: ModelSize, earlier: Mapping[str, Any]) -> Config:
    """A run that began before there was a router loss goes on without one."""
    weight = config.algorithm.router_loss
    if weight == "auto":
        is_resumed = "steps" in earlier
        weight = earlier.get(ROUTER_LOSS, 0.0) if is_resumed else size.router_loss or 0.0
    if weight and size.router_loss is None:
        raise UsageError(
            f"{ROUTER_LOSS} is {weight:g}, and {config.model} has no routers that report their "
            "logits. Leave it out, as well as router_aux_loss_coef under ramet.trl."
        )
    return load_config(config, {ROUTER_LOSS: weight})
