"""Searches what a model wrote in each step of a run."""

import gc
import heapq
import math
import multiprocessing
import os
import re
import signal
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ramet.report.written import written_texts
from ramet.runs.folder import RunFolder
from ramet.types import Row

ROLLOUTS_PER_PROCESS = 50_000
"""Fewer are searched in less time than a process takes to start."""
MOST_PROCESSES = 8


@dataclass(frozen=True, slots=True)
class Query:
    """`task`, `problem` and `wrong` choose the responses that are searched and counted."""

    pattern: re.Pattern[str] | None = None
    """Without one, every response matches."""
    top: int = 0
    task: str | None = None
    problem: str | None = None
    wrong: bool = False

    def admits(self, row: Row) -> bool:
        return (
            self.task in (None, row.get("task"))
            and self.problem in (None, row["problem"])
            and (not self.wrong or row["correct"] is False)
        )

    def matches(self, row: Row) -> bool:
        return self.pattern is None or any(map(self.pattern.search, written_texts(row)))


class Tally(NamedTuple):
    """Some responses, and the rewards of those that have one."""

    responses: int
    num_rewards: int
    total_reward: float

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Tally":
        rewards = [row["reward"] for row in rows if row["reward"] is not None]
        return cls(len(rows), len(rewards), math.fsum(rewards))

    @classmethod
    def sum(cls, tallies: Iterable["Tally"]) -> "Tally":
        responses, num_rewards, totals = zip(*tallies, strict=True)
        return cls(sum(responses), sum(num_rewards), math.fsum(totals))

    @property
    def mean_reward(self) -> float | None:
        return self.total_reward / self.num_rewards if self.num_rewards else None


class Hit(NamedTuple):
    step: int
    row: Row


@dataclass(frozen=True, slots=True)
class StepCount:
    step: int
    matching: Tally
    others: Tally


@dataclass(slots=True)
class Findings:
    counts: list[StepCount]
    """For each step that has a response that the query admits."""
    first: Hit | None
    """The earliest step's first match."""
    best: list[Hit]
    """The matches with the highest rewards. Of equal ones, a later step's come first."""
    tasks: set[str]
    problems: set[str]
    """Like `tasks`, all that were seen, whether or not the query admits them."""


def search_run(run: RunFolder, steps: Sequence[int], query: Query) -> Findings:
    """`steps` are in their order. One without training rollouts stands for its evaluation."""
    findings = Findings([], None, [], set(), set())
    for of_step in _search_steps(run, steps, query):
        findings.counts += of_step.counts
        findings.first = findings.first or of_step.first
        findings.best = heapq.nlargest(query.top, of_step.best + findings.best, key=_reward)
        findings.tasks |= of_step.tasks
        findings.problems |= of_step.problems
    return findings


def _search_steps(run: RunFolder, steps: Sequence[int], query: Query) -> Iterator[Findings]:
    search = partial(_search_step, run, query)
    num_rollouts = len(steps) * len(_rollouts(run, steps[-1])) if steps else 0
    processes = min(num_rollouts // ROLLOUTS_PER_PROCESS, os.cpu_count() or 1, MOST_PROCESSES)
    if processes < 2:
        yield from map(search, steps)
        return
    with multiprocessing.Pool(processes, _prepare_process) as pool:
        yield from pool.imap(search, steps, chunksize=8)


def _prepare_process() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for its parent, which then ends it.
    gc.freeze()  # Or a quarter of its time goes to searching the imported modules for garbage.


def _search_step(run: RunFolder, query: Query, step: int) -> Findings:
    rows = _rollouts(run, step)
    matching: list[Row] = []
    others: list[Row] = []
    for row in filter(query.admits, rows):
        (matching if query.matches(row) else others).append(row)
    rewarded = (Hit(step, row) for row in matching if row["reward"] is not None)
    return Findings(
        [StepCount(step, Tally.of(matching), Tally.of(others))] if matching or others else [],
        Hit(step, matching[0]) if matching else None,
        heapq.nlargest(query.top, rewarded, key=_reward),
        {row.get("task", "") for row in rows},
        {row["problem"] for row in rows},
    )


def _rollouts(run: RunFolder, step: int) -> Sequence[Row]:
    return run.rollouts(f"train-{step}") or run.rollouts_of_tasks(f"eval-{step}")


def _reward(hit: Hit) -> float:
    return float(hit.row["reward"])
