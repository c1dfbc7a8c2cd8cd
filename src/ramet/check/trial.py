"""For `ramet check`: a small step on the real model, scaled up to the run."""

import math
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TypeVar

from ramet.check.findings import Findings
from ramet.config.presets import resolve_algorithm
from ramet.data.splits import Datasets
from ramet.errors import UsageError
from ramet.launch.local import ModelSetup
from ramet.launch.memory import (
    Requirement,
    available_memory,
    disk_need,
    explain_out_of_memory,
    peak_memory,
)
from ramet.learner.learner import Learner
from ramet.metrics.console import Display, duration
from ramet.metrics.health import GAPS, MESSAGES
from ramet.metrics.rollouts import group_metrics
from ramet.models.device import GIGABYTE
from ramet.rewards.records import transcript
from ramet.rewards.referee import why_ungraded
from ramet.rollout.buffer import dead_group_test, has_equal_rewards
from ramet.rollout.worker import collect
from ramet.trainer.build import (
    build_buffer,
    build_sampler,
    build_sft_batches,
    prepare_model,
    start_workers,
)
from ramet.trainer.resume import ResumeState
from ramet.trainer.validate import ResolvedConfig
from ramet.types import MAIN_SET, Group, GroupRequest, Metrics, Stream, Verdict, by_task, group_by
from ramet.utils.signals import Interrupts

T = TypeVar("T")
CPU_ROLLOUTS = 128
"""The most responses to sample on a CPU. On a GPU it is rollout.max_rows, one full batch."""
FEW_GROUPS = 0.2
"""A share of groups with a signal below which most of the sampling is wasted."""


@dataclass(frozen=True, slots=True)
class Seconds:
    generating: float
    updating: float
    """Both for one response."""
    imitating: float
    """For one update of the warm start."""


@explain_out_of_memory()
def run_trial(run: ResumeState, display: Display, findings: Findings) -> None:
    resolved, config = run.resolved, run.resolved.config
    setup = prepare_model(resolved, display)
    sft_batches = build_sft_batches(resolved, setup)
    if not _plan_fits(setup, findings):
        return
    rows = CPU_ROLLOUTS if setup.device_config.device.type == "cpu" else setup.limits.max_rows
    num_groups = min(config.rollout.prompts, max(2, rows // config.rollout.samples))
    sampler = build_sampler(resolved)
    requests = [replace(drawn, progress=(0, resolved.steps)) for drawn in sampler.draw(num_groups)]
    with start_workers(resolved, setup, Interrupts(), actors=False) as rank:
        learner, buffer = rank.learner, build_buffer(resolved, setup, rank, sampler)
        with display.phase("Sampling"):
            groups, generating = _timed(lambda: collect(buffer.worker, requests))
            groups = buffer.settle(groups + collect(buffer.worker, _top_up(resolved, requests)))
        with display.phase("Updating"):
            metrics = learner.step(1, groups).metrics
            seconds = _time_updates(learner, setup, groups[:num_groups], generating, sft_batches)
    if metrics.get("train/logprob_gap", 0.0) > GAPS[setup.device_config.precision]:
        findings.add(MESSAGES["gap"])
    tasks = by_task(groups)
    signals = {name: _signal(name, members, metrics) for name, members in tasks.items()}
    for name, members in tasks.items():
        _judge_samples(resolved, members, signals, findings.of_task(name))
    _report_memory(setup, resolved.data, findings)
    _report_time(run, groups[:num_groups], seconds, findings)
    disk = disk_need(config, learner, run.folder.path)
    findings.figures["Disk"] = f"{disk}, at most"
    if run.start is None and (lack := disk.problem()):
        findings.add(lack, fatal=True)


def _top_up(resolved: ResolvedConfig, step: Sequence[GroupRequest]) -> list[GroupRequest]:
    """Each trained task of a mix is judged on as many groups as it would be alone."""
    problems, generator = [], random.Random(resolved.config.seed)
    for name, members in group_by(resolved.data.train, lambda problem: problem.task).items():
        problems += generator.choices(members, k=sum(r.problem.task != name for r in step))
    numbered = enumerate(problems, len(step))
    return [GroupRequest(p, Stream.TRAIN, n, progress=step[0].progress) for n, p in numbered]


def _plan_fits(setup: ModelSetup, findings: Findings) -> bool:
    """Calculated first: on a CPU, trying would have the process killed without a word."""
    plan, free = setup.device_config.memory, available_memory(setup.device_config.device)
    need = Requirement("free memory", plan.weight_bytes, free, "End other programs that hold some.")
    if lack := plan.problem() or need.problem():
        peak_gb = plan.peak_bytes / GIGABYTE
        findings.figures["Memory"] = f"about {peak_gb:.1f} GB, so nothing was sampled"
        findings.add(lack, fatal=True)
    return lack is None


def _judge_samples(
    resolved: ResolvedConfig,
    groups: Sequence[Group],
    signals: Mapping[str, float],
    findings: Findings,
) -> None:
    """The groups are one task's, and `signals` are those of all the tasks."""
    config, signal = resolved.config, signals[findings.task]
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    findings.prompt = groups[0].prompt.text
    findings.transcript = transcript(rollouts[0].trajectory.messages or ())
    if resolve_algorithm(config).supervised:
        findings.figures["A solution"] = f"{rollouts[0].response!r:.200}"
        return
    means = group_metrics(groups)
    correct = means.get("correct", 0.0)
    score = (
        f"{correct:.0%} correct" if "correct" in means else f"reward {means.get('reward', 0):.2f}"
    )
    when = ", before the warm start" if config.warmstart.steps else ""
    findings.figures |= {
        "Sampled": f"{len(groups)} groups of {len(groups[0].rollouts)}{when}: {score}, "
        f"{means.get('length', 0):.0f} tokens a response",
        "Truncated": f"{means['truncated']:.0%} of the responses",
        "Learning signal": f"{signal:.0%} of the groups",
    }
    if means.get("tool_calls") == 0 and not config.warmstart.steps:
        findings.add("No episode calls a tool. Ask for that in the prompt, or add a warm start.")
    referee = resolved.mix[findings.task].referee
    try:
        referee.check_failures(groups)
    except UsageError as error:
        findings.add(str(error), fatal=True)
        return
    if ungraded := [rollout for rollout in rollouts if not rollout.is_graded()]:
        findings.add(
            f"{len(ungraded)} of the {len(rollouts)} responses could not be graded, and scores "
            f"leave them out. {why_ungraded(ungraded[0])}"
        )
    verdicts = [*findings.rejected, *(rollout.verdict for rollout in rollouts)]
    scores = {verdict.rewards.get(referee.deciding_reward() or "") for verdict in verdicts}
    if findings.rejected and not correct and len(scores) == 1:
        findings.add(
            "Neither a gold answer in any usual form nor a sampled response is graded correct, so "
            "correctness cannot be learned. Look for a fault in the reward.",
            fatal=True,
        )
    if config.warmstart.steps:  # It is there to change both figures.
        return
    if means["truncated"] > 0.5:
        findings.add(MESSAGES["truncated"])
    if signal < FEW_GROUPS:
        fix = "Try easier problems, a stronger model, more rollout.samples or warmstart.steps."
        fix = "Choose harder problems." if correct > 0.9 else fix
        what = "Few groups have" if signal else "No group has"
        is_fatal = not any(signals.values())  # A mix learns for as long as one of its tasks does.
        findings.add(f"{what} one response better than another. {fix}", fatal=is_fatal)


def _signal(task: str, groups: Sequence[Group], metrics: Metrics) -> float:
    """The share of a task's groups that a step with these metrics has learned from."""
    if "train/value" not in metrics:
        return 1 - metrics[f"train/{task}/dead_groups" if task else "train/dead_groups"]
    # A critic compares a response with all the others.
    rollouts = tuple(rollout for group in groups for rollout in group.rollouts)
    return float(not has_equal_rewards(replace(groups[0], rollouts=rollouts)))


def _time_updates(
    learner: Learner,
    setup: ModelSetup,
    groups: Sequence[Group],
    generating: float,
    sft_batches: Sequence[Sequence[Group]],
) -> Seconds:
    """Every rollout is given something to teach, so the time is that of a step at its longest."""
    live = [setup.add_hints(_with_signal(group)) for group in groups]
    # A small step makes sure of the optimiser's moments, which every later one has beside it.
    learner.step(1, [replace(live[0], rollouts=live[0].rollouts[:2])])
    _, updating = _timed(lambda: learner.step(1, live))
    _, imitating = _timed(lambda: sft_batches and learner.sft_step(1, sft_batches[0]))
    responses = sum(len(group.rollouts) for group in groups)
    return Seconds(generating / responses, updating / responses, imitating)


def _with_signal(group: Group) -> Group:
    rollouts = []
    for i, rollout in enumerate(group.rollouts):
        reward = float((i + group.request.number) % 2 == 0)
        rewards = dict.fromkeys(rollout.verdict.rewards or ["score"], reward)
        verdict = Verdict(rewards, reward > 0, feedback=rollout.verdict.feedback)
        is_empty = not rollout.completion.token_ids
        rollouts.append(replace(rollout, verdict=verdict, reward=reward, masked=is_empty))
    return replace(group, rollouts=tuple(rollouts))


def _report_memory(setup: ModelSetup, data: Datasets, findings: Findings) -> None:
    """The trial's peak, or what generating a full batch of the longest responses could reach."""
    config, device_config = setup.config, setup.device_config
    device, plan = device_config.device, device_config.memory
    batches = [(config.rollout.prompts, config.rollout.sampling())]
    if config.eval.every:
        batches.append((max(map(len, data.sets.values())), config.eval_sampling()))
    cache = max(plan.written_cache_bytes(*batch) for batch in batches)
    # Gradients and activations are freed while generating, so the cache has at least that room.
    peak = peak_memory(device) + max(0.0, cache - plan.gradient_bytes)
    fix = "Lower optim.pack_tokens or rollout.cache_gb, or set optim.activation_checkpointing."
    need = Requirement("memory", peak, available_memory(device), fix)
    findings.figures["Memory"] = f"{need}, at the peak"
    if lack := need.problem():
        findings.add(lack, fatal=True)


def _report_time(
    run: ResumeState, groups: Sequence[Group], seconds: Seconds, findings: Findings
) -> None:
    resolved, config, start = run.resolved, run.resolved.config, run.start
    responses = config.rollout.prompts * len(groups[0].rollouts)
    algorithm = resolve_algorithm(config)
    dead = fmean(map(dead_group_test(algorithm), groups))
    rounds = sum(dead**i for i in range(algorithm.resample + 1))
    generating, updating = rounds * responses * seconds.generating, responses * seconds.updating
    last = resolved.steps
    if budget := config.rollout.token_budget:
        length = fmean(len(r.completion.token_ids) for group in groups for r in group.rollouts)
        last = min(last, math.ceil(budget / max(rounds * responses * length, 1)))
    steps = max(0, last - (start.step if start else 0))
    warm = 0 if start and start.in_rl else config.warmstart.steps - (start.number if start else 0)
    parts = {"steps": steps * (generating + updating), "the warm start": warm * seconds.imitating}
    if (every := config.eval.every) and not algorithm.supervised:
        sizes = {name: len(problems) for name, problems in resolved.data.sets.items()}
        in_families = sum(sizes.get(name, 0) for name in (MAIN_SET, *config.tasks))
        problems = sum(sizes.values()) + in_families * len({*resolved.eval_families} - {"default"})
        times = math.ceil(steps / every) + (start is None) + bool(warm)
        parts["evaluations"] = times * problems * config.eval.samples * seconds.generating
    shares = ", ".join(f"{name} {duration(part)}" for name, part in parts.items() if part)
    if every and "evaluations" not in parts:  # Nothing was generated to time them by.
        shares += "; evaluations not timed"
    findings.figures |= {
        "Time a step": f"{generating + updating:.1f} s: {generating:.1f} generating, and "
        f"{updating:.1f} updating if every group has a signal",
        "Time in all": f"{duration(sum(parts.values()))} ({shares or 'nothing is left to do'})",
    }


def _timed(work: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start
