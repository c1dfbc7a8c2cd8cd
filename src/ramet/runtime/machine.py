"""Builds the parts of a run in this process."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch

from ramet.config.algorithm import SELF_TEACHERS
from ramet.evaluation import Evaluator
from ramet.learner.assembly import Assembly
from ramet.learner.learner import Learner
from ramet.learner.passes import Passes
from ramet.model.device import GIGABYTE, place
from ramet.model.files import ModelCard, check_same_vocabulary, load_policy, read_card, save_model
from ramet.model.lora import adapter_settings
from ramet.model.policy import Policy
from ramet.presets import algorithm_of, resolved_settings
from ramet.records import DEFAULT_FAMILY, MAIN_SET, Example, Stream
from ramet.report import provenance
from ramet.report.console import Display
from ramet.rollout.dialogue import Dialogue
from ramet.rollout.engine import Engine, Limits
from ramet.rollout.hints import Hints
from ramet.rollout.rollouts import LocalRollouts
from ramet.runtime.plan import Plan
from ramet.sampling.order import Shuffled

log = logging.getLogger(__name__)


class Machine:
    """A plan on this machine. Making one checks it against the model, short of loading weights."""

    def __init__(self, plan: Plan, display: Display, kernels: str | None = None) -> None:
        self.plan = plan
        self.display = display
        self.placement = place(plan.config, kernels)
        self.dialogue = Dialogue(plan.tasks, self._card(plan.config.model, "model"))

    def load(self) -> tuple[Policy, LocalRollouts, Evaluator]:
        config, placement = self.plan.config, self.placement
        log.info("Loading %s on %s, in %s.", config.model, placement.name, placement.precision)
        policy = load_policy(
            config.model,
            placement.device,
            config.lora,
            config.seed,
            trusted=config.trust_remote_code,
            kernels=placement.kernels,
        )
        generating = policy.frozen_copy(torch.bfloat16) if placement.precision == "bf16" else policy
        limits = Limits(config.rollout.max_rows, placement.cache_bytes, placement.pack_tokens)
        rollouts = LocalRollouts(
            Engine(generating, limits, self.display.count_tokens),
            self.dialogue,
            self.plan.grader,
            config.rollout.sampling(),
            config.rollout.truncated,
            config.seed,
        )
        held_out = replace(rollouts, sampling=config.eval_sampling(), truncated="grade")
        evaluator = Evaluator(
            held_out,
            self.plan.data,
            self.plan.eval_families,
            config.eval.ks(),
            config.task.max_failures,
            self.display,
        )
        return policy, rollouts, evaluator

    def training_loader(self) -> Callable[[], tuple[Learner, LocalRollouts, Evaluator]]:
        """Makes the checks that training needs, and returns what then loads the weights."""
        plan, config, placement = self.plan, self.plan.config, self.placement
        longest = config.rollout.max_tokens
        self.dialogue.check_lengths(plan.data.train, longest, "rollout.max_tokens", plan.families)
        if config.eval.every:
            self.check_eval_lengths()
        hints = self._hints() if algorithm_of(config).distill_weight else None
        assembly = Assembly(config, plan.gated)

        def load() -> tuple[Learner, LocalRollouts, Evaluator]:
            policy, rollouts, evaluator = self.load()
            rollouts.hints = hints or rollouts.hints
            passes = Passes(placement.pack_tokens, placement.precision == "bf16")
            return assembly.learner(policy, passes, plan.steps), rollouts, evaluator

        return load

    def _card(self, name: str, setting: str) -> ModelCard:
        return read_card(name, setting, trusted=self.plan.config.trust_remote_code)

    def _hints(self) -> Hints:
        plan, card = self.plan, self.dialogue.chat.card
        teacher, longest = plan.config.teacher, plan.config.rollout.max_tokens
        if teacher.model not in SELF_TEACHERS:
            student, card = card, self._card(teacher.model, "teacher.model")
            check_same_vocabulary(student, card)
            self.dialogue.check_lengths(
                plan.data.train, longest, "rollout.max_tokens", plan.families, card
            )
        return Hints(self.dialogue, teacher, card.context)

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
            "device": str(placement.device),
            "precision": placement.precision,
            "kernels": placement.kernels,
            "task.name": data.train[0].task,
            "task.frame": chat.frame.name,
            "task.reply_prefix": self.dialogue.prompt(data.train[0]).prefill,
            "rollout.cache_gb": placement.cache_bytes / GIGABYTE,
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
