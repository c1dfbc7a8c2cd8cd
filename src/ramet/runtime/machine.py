"""Builds the parts of a run in this process."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from ramet.config.algorithm import SELF_TEACHERS
from ramet.evaluation import Evaluator
from ramet.inference.base import Limits
from ramet.inference.build import build_engine, engine_name
from ramet.learner.assembly import Assembly
from ramet.model.device import GIGABYTE, on_own_device, place, trains_adapter, use_device
from ramet.model.files import (
    ModelCard,
    check_same_vocabulary,
    load_policy,
    read_card,
    read_size,
    save_model,
)
from ramet.model.lora import adapter_settings
from ramet.model.policy import Policy
from ramet.model.probe import enable_compiling
from ramet.presets import algorithm_of, resolved_settings
from ramet.records import DEFAULT_FAMILY, MAIN_SET, Example, Stream
from ramet.report import provenance
from ramet.report.console import Display
from ramet.rollout.dialogue import Dialogue
from ramet.rollout.hints import Hints
from ramet.rollout.rollouts import LocalRollouts, Rollouts
from ramet.runtime.launcher import rank_count
from ramet.runtime.plan import Plan
from ramet.runtime.resources import total_memory
from ramet.sampling.order import Shuffled

log = logging.getLogger(__name__)

REUSE_TOKENS = 128
"""With shorter responses, much of a pack is its prompt, and reuse saves little for its memory."""


class Machine:
    """A plan on this machine. Making one checks it against the model, short of loading weights."""

    def __init__(
        self,
        plan: Plan,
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
        self.placement = place(config, self.size, tokens, ranks, earlier)
        self.reuse_gb = self._reuse_gb(earlier or {}) if training else 0
        self.dialogue = Dialogue(plan.tasks, card)
        self._engine: str | None = None

    def load(self, device: torch.device | None = None) -> Policy:
        """On another device than the run's, the policy is only to be saved."""
        config, placement = self.plan.config, self.placement
        load = partial(
            load_policy,
            config.model,
            lora=config.lora,
            seed=config.seed,
            trusted=config.trust_remote_code,
        )
        if device is not None:
            return load(device)
        log.info("Loading %s on %s, in %s.", config.model, placement.name, placement.precision)
        use_device(placement.device)
        return load(placement.device, kernels=placement.kernels, dtype=placement.dtype)

    def compile_update(self, policy: Policy) -> None:
        if self.placement.compile and policy.fast:
            log.info("Compiling the update. Torch keeps the result for later runs.")
            if reason := enable_compiling(policy, self.placement.dtype):
                log.warning("The update cannot be compiled (%s). It runs eagerly.", reason)

    def rollouts(
        self,
        policy: Policy,
        *,
        own_copy: bool = False,
        training: bool = True,
        updated_here: bool = False,
    ) -> dict[Stream, LocalRollouts]:
        """In half precision a copy of the policy generates, as it does if that is to be sharded."""
        config, placement = self.plan.config, self.placement
        limits = Limits(placement.max_rows, placement.cache_bytes, placement.pack_tokens)
        if updated_here:
            limits = replace(limits, kept_bytes=int(self.reuse_gb * GIGABYTE))
        if limits.kept_bytes and placement.precision != "fp32":
            policy = policy.generating_copy(placement.dtype)
        elif own_copy or placement.precision != "fp32":
            policy = policy.frozen_copy(placement.dtype)
        if placement.compile and policy.fast:
            log.info("Compiling generation.")
        engine = build_engine(
            policy,
            limits,
            self.dialogue.chat.decode,
            config.rollout.engine,
            compiles=placement.compile,
        )
        self._engine = engine.name
        trained = LocalRollouts(
            engine,
            self.dialogue,
            self.plan.grader,
            config.rollout.sampling(),
            config.rollout.truncated,
            config.seed,
            on_tokens=self.display.count_tokens,
        )
        held_out = replace(trained, sampling=config.eval_sampling(), truncated="grade")
        if training and algorithm_of(config).distill_weight:
            trained.hints = self._hints()
        return {Stream.TRAIN: trained, Stream.EVAL: held_out}

    def _reuse_gb(self, earlier: Mapping[str, Any]) -> float:
        """What the setting `rollout.reuse_gb` comes to."""
        config, own = self.plan.config, self.plan.config.rollout
        one_cpu = self.placement.device.type == "cpu" and rank_count(config) == 1
        if not one_cpu or trains_adapter(config, self.size):
            return 0
        if own.reuse_gb != "auto":
            return own.reuse_gb
        if "rollout.reuse_gb" in earlier:
            return float(earlier["rollout.reuse_gb"])
        return min(1.3, total_memory() / 16 / GIGABYTE) if own.max_tokens >= REUSE_TOKENS else 0

    def evaluator(self, rollouts: Rollouts) -> Evaluator:
        plan, config = self.plan, self.plan.config
        ks, failures = config.eval.ks(), config.task.max_failures
        return Evaluator(rollouts, plan.data, plan.eval_families, ks, failures, self.display)

    def check_training(self) -> Assembly:
        """Makes the checks that training needs, and returns what then makes the learner."""
        plan, config = self.plan, self.plan.config
        train, longest, setting = plan.data.train, config.rollout.max_tokens, "rollout.max_tokens"
        self.dialogue.check_lengths(train, longest, setting, plan.families)
        if config.eval.every:
            self.check_eval_lengths()
        if algorithm_of(config).distill_weight and config.teacher.model not in SELF_TEACHERS:
            card = self._card(config.teacher.model, "teacher.model")
            check_same_vocabulary(self.dialogue.chat.card, card)
            self.dialogue.check_lengths(train, longest, setting, plan.families, card)
        return Assembly(config, plan.gated)

    def _hints(self) -> Hints:
        teacher, card = self.plan.config.teacher, self.dialogue.chat.card
        if teacher.model not in SELF_TEACHERS:
            card = self._card(teacher.model, "teacher.model")
        return Hints(self.dialogue, teacher, card.context)

    def _card(self, name: str, setting: str) -> ModelCard:
        return read_card(name, setting, trusted=self.plan.config.trust_remote_code)

    def check_eval_lengths(self) -> None:
        config = self.plan.config
        setting = "rollout.max_tokens" if config.eval.max_tokens == "auto" else "eval.max_tokens"
        for name, problems in self.plan.data.sets.items():
            families = [DEFAULT_FAMILY, *(self.plan.eval_families if name == MAIN_SET else ())]
            self.dialogue.check_lengths(
                problems, config.eval_sampling().max_tokens, setting, families
            )

    def warm_batches(self) -> list[list[Example]]:
        config, train = self.plan.config, self.plan.data.train
        order = Shuffled(len(train), f"{config.seed}/{Stream.WARMSTART.value}")
        batches = [
            [self.dialogue.reference(train[index]) for index in order.draw(config.warmstart.batch)]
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
        config, placement, chat = self.plan.config, self.placement, self.dialogue.chat
        data = self.plan.data
        resolved = {
            "steps": self.plan.steps,
            **placement.choices(),
            "rollout.engine": self._engine or engine_name(policy, config.rollout.engine),
            "rollout.max_rows": placement.max_rows,
            "rollout.reuse_gb": self.reuse_gb,
            "task.name": data.train[0].task,
            "task.frame": chat.frame.name,
            "task.reply_prefix": self.dialogue.prompt(data.train[0]).prefill,
            "rollout.cache_gb": placement.cache_bytes and placement.cache_bytes / GIGABYTE,
            **resolved_settings(config, self.plan.gated),
            **{f"lora.{name}": value for name, value in adapter_settings(policy.model).items()},
            "optim.pack_tokens": placement.pack_tokens,
            "prompting.use": list(self.plan.families),
            "eval.k": config.eval.ks(),
            "eval.max_tokens": config.eval_sampling().max_tokens,
        }
        return {
            "versions": provenance.versions(),
            "hardware": provenance.hardware(placement.name),
            "hashes": self.plan.hashes,
            "resolved": resolved,
            "fast_path": policy.fast,
            "problems": {"train": len(data.train)}
            | {f"eval/{name}".rstrip("/"): len(found) for name, found in data.sets.items()},
        }

    def export(self, policy: Policy, path: Path) -> None:
        config, chat = self.plan.config, self.dialogue.chat
        save_model(
            policy,
            chat.card,
            self.dialogue.standalone_template(self.plan.data.train[0]),
            path,
            eos_token_id=sorted(chat.end_tokens) or None,
            max_new_tokens=config.rollout.max_tokens,
            temperature=config.rollout.temperature,
            top_p=config.rollout.top_p,
            top_k=config.rollout.top_k,
        )
