"""Builds the parts of a run in this process."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch

from ramet import loop
from ramet.config.algorithm import SELF_TEACHERS
from ramet.errors import UsageError
from ramet.evaluation import Evaluator
from ramet.learner.assembly import Assembly
from ramet.learner.checkpoint import Checkpoints, replacing
from ramet.learner.passes import Passes
from ramet.model.device import GIGABYTE, place
from ramet.model.files import check_same_vocabulary, load_policy, read_card, save_model
from ramet.model.lora import adapter_settings
from ramet.model.policy import Policy
from ramet.presets import algorithm_of, resolved_settings
from ramet.records import DEFAULT_FAMILY, MAIN_SET, Example, Stream
from ramet.report import provenance
from ramet.report.console import Display, duration
from ramet.report.folder import RunFolder, lone_evaluation
from ramet.report.result import Result
from ramet.rollout.dialogue import Dialogue
from ramet.rollout.engine import Engine, Limits
from ramet.rollout.hints import Hints
from ramet.rollout.rollouts import LocalRollouts
from ramet.run import Run
from ramet.runtime.plan import Plan
from ramet.sampling.drawer import Drawer
from ramet.sampling.order import Shuffled

log = logging.getLogger(__name__)


class Machine:
    """A plan on this machine. Making one checks it against the model, short of loading weights."""

    def __init__(self, plan: Plan, display: Display) -> None:
        self.plan = plan
        self.display = display
        self.placement = place(plan.config)
        self.dialogue = Dialogue(plan.tasks, read_card(plan.config.model))

    def load(self) -> tuple[Policy, LocalRollouts, Evaluator]:
        config, placement = self.plan.config, self.placement
        log.info("Loading %s on %s, in %s.", config.model, placement.name, placement.precision)
        policy = load_policy(config.model, placement.device, config.lora, config.seed)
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
            held_out, self.plan.data, self.plan.eval_families, config.eval.ks(), self.display
        )
        return policy, rollouts, evaluator

    def hints(self) -> Hints:
        plan, card = self.plan, self.dialogue.chat.card
        teacher, longest = plan.config.teacher, plan.config.rollout.max_tokens
        if teacher.model not in SELF_TEACHERS:
            student, card = card, read_card(teacher.model, "teacher.model")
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
        with replacing(path) as partial:
            save_model(
                policy,
                chat.card,
                self.dialogue.standalone_template(self.plan.data.train[0]),
                partial,
                eos_token_id=sorted(chat.end_tokens) or None,
                max_new_tokens=config.rollout.max_tokens,
                temperature=config.rollout.temperature,
                top_p=config.rollout.top_p,
                top_k=config.rollout.top_k,
            )


@contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UsageError(
            "The device is out of memory. Lower optim.pack_tokens, rollout.cache_gb or "
            "rollout.max_rows, none of which changes what is learned, or choose a smaller model."
        ) from error


@_explaining_memory()
def train(plan: Plan, folder: RunFolder, display: Display) -> Result:
    start, config = time.monotonic(), plan.config
    sampler = Drawer(config, plan.data.train, plan.families)
    machine = Machine(plan, display)
    longest = config.rollout.max_tokens
    machine.dialogue.check_lengths(plan.data.train, longest, "rollout.max_tokens", plan.families)
    if config.eval.every:
        machine.check_eval_lengths()
    checkpoints = Checkpoints(folder.checkpoints, config.checkpoint.keep)
    warm_batches = [] if checkpoints.steps() else machine.warm_batches()
    hints = machine.hints() if algorithm_of(config).distill_weight else None
    assembly = Assembly(config, plan.gated)
    policy, rollouts, evaluator = machine.load()
    rollouts.hints = hints or rollouts.hints
    passes = Passes(machine.placement.pack_tokens, machine.placement.precision == "bf16")
    learner = assembly.learner(policy, passes, plan.steps)
    info = machine.info(policy)
    run = Run(config, plan.steps, folder, checkpoints, learner, sampler, evaluator, display, info)
    with folder.locked():
        log.info("The run folder is %s.", folder.path)
        loop.train(run, sampler, rollouts, learner, warm_batches)
        machine.export(policy, folder.model)
        log.info(
            "Done in %s. The model is in %s.", duration(time.monotonic() - start), folder.model
        )
        return run.finish()


@_explaining_memory()
def evaluate(plan: Plan, out: Path | None, display: Display) -> Result:
    machine = Machine(plan, display)
    machine.check_eval_lengths()
    policy, _, evaluator = machine.load()
    folder = None if out is None else RunFolder(out)
    stage = evaluator("model", policy.weights(), folder, "eval-0")
    return lone_evaluation(plan.config, stage, folder)
