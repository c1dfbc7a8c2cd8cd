"""`ramet show --search` and `--top`: what a search of a run's responses found, in words."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ramet.report.search import Findings, Hit, Query, StepCount, Tally, search_run
from ramet.report.show import check_choice, describe_problem, describe_response, place, quoted
from ramet.report.stored import StoredRun
from ramet.report.written import written_texts
from ramet.runs.folder import RunFolder
from ramet.runs.position import saved_positions

MOST_SPANS = 20
BAR_WIDTH = 20
CONTEXT_CHARACTERS = 200
"""How much of a reply is quoted on each side of the first match."""


def describe_search(run: RunFolder, step: int | None, query: Query) -> str:
    """Without `step`, it is of all the training steps."""
    steps = run.rollout_steps("train") if step is None else [step]
    findings = search_run(run, steps, query)
    check_choice(run, step, query.task, query.problem, findings.tasks, findings.problems)
    if not findings.counts:
        return f"{place(run, step)} has no {_chosen(query)}."
    blocks = []
    if query.pattern:
        blocks.append(_describe_share(findings.counts, query))
    if query.pattern and findings.first:
        excerpt = _excerpt(findings.first, query.pattern)
        if step is None:
            blocks.append(f"It first appears at {_where(findings.first, findings)}:\n{excerpt}")
        else:
            blocks.append(f"The first is at {_where(findings.first, findings)}:\n{excerpt}")
        blocks.append(_table(findings.counts, findings.first.step))
        if step is None:
            blocks.append(_describe_checkpoints(run, findings.first.step))
    if query.top and findings.first:
        blocks += _describe_best(findings)
    return "\n\n".join(blocks)


def _chosen(query: Query) -> str:
    words = "wrong responses" if query.wrong else "responses"
    words += "" if query.problem is None else f" to {query.problem}"
    return words + ("" if query.task is None else f" in the task {query.task}")


def _describe_share(counts: Sequence[StepCount], query: Query) -> str:
    num_matching = sum(count.matching.responses for count in counts)
    total = num_matching + sum(count.others.responses for count in counts)
    steps = f"steps {_span(counts)}" if counts[1:] else f"step {_span(counts)}"
    return f"The pattern is in {num_matching:,} of the {total:,} {_chosen(query)} of {steps}."


def _where(hit: Hit, findings: Findings) -> str:
    task = f", task {hit.row.get('task')}" if len(findings.tasks) > 1 else ""
    return f"step {hit.step}{task}, {describe_problem(hit.row)}"


def _excerpt(hit: Hit, pattern: re.Pattern[str]) -> str:
    match = next(filter(None, map(pattern.search, written_texts(hit.row))))
    start = max(0, match.start() - CONTEXT_CHARACTERS)
    end = min(match.end(), match.start() + CONTEXT_CHARACTERS) + CONTEXT_CHARACTERS
    before, after = "..." * (start > 0), "..." * (end < len(match.string))
    return quoted(before + match.string[start:end] + after)


def _table(counts: Sequence[StepCount], first_step: int) -> str:
    rows = [["Steps", "Matches", "Share", "Reward", "Others'"]]
    bars = [""]
    for span in _spans(counts, first_step):
        matching = Tally.sum(count.matching for count in span)
        others = Tally.sum(count.others for count in span)
        share = matching.responses / (matching.responses + others.responses)
        rewards = (tally.mean_reward for tally in (matching, others))
        means = ("-" if reward is None else f"{reward:z.3f}" for reward in rewards)
        rows.append([_span(span), f"{matching.responses:,}", f"{share:.1%}", *means])
        bars.append("#" * round(share * BAR_WIDTH))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([*map(str.rjust, row, widths), bar] for row, bar in zip(rows, bars, strict=True))
    return "\n".join("  ".join(cells).rstrip() for cells in lines)


def _spans(counts: Sequence[StepCount], first_step: int) -> Iterator[Sequence[StepCount]]:
    """One for all the steps before the first match, and a few of equal length from there on."""
    start = next(index for index, count in enumerate(counts) if count.step == first_step)
    if start:
        yield counts[:start]
    size = math.ceil((len(counts) - start) / MOST_SPANS)
    for index in range(start, len(counts), size):
        yield counts[index : index + size]


def _span(counts: Sequence[StepCount]) -> str:
    return f"{counts[0].step} to {counts[-1].step}" if counts[1:] else str(counts[0].step)


def _describe_checkpoints(run: RunFolder, first_step: int) -> str:
    """A step's responses are sampled before its update, so its checkpoint has learnt from them."""
    stored, last_step = StoredRun.read(run), first_step - 1
    searched: set[Path] = set()  # A run that was made again from its own branch is its own source.
    while stored and (folder := stored.folder.checkpoints).resolve() not in searched:
        searched.add(folder.resolve())
        if steps := [step for step in _saved_steps(folder) if step <= last_step]:
            return f"The newest checkpoint from before it is {folder / f'step-{steps[-1]}'}."
        last_step = min(last_step, stored.fork_step or 0)
        stored = stored.source
    kept = _saved_steps(run.checkpoints)
    oldest = f" The oldest is of step {kept[0]}." if kept else ""
    return f"No checkpoint from before it is kept.{oldest} Raise checkpoint.keep to keep more."


def _saved_steps(checkpoints: Path) -> list[int]:
    return [position.step for position in saved_positions(checkpoints) if position.in_rl]


def _describe_best(findings: Findings) -> Iterator[str]:
    if not findings.best:
        yield "None of those responses has a reward."
    for number, hit in enumerate(findings.best, 1):
        yield f"{number}. At {_where(hit, findings)}: {describe_response(hit.row)}"
