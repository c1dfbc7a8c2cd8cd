"""report.html: one file that needs no network, in which every text is escaped."""

import logging
import os
import secrets
import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

from ramet.errors import first_line
from ramet.metrics.callbacks import Callback, Event
from ramet.metrics.summary import distinctive_lines
from ramet.report.plots import ReportSection, Table, colour, export, to_svg
from ramet.report.sections import build_sections
from ramet.report.stored import Arms, StoredRun, describe_results, describe_settings
from ramet.rewards.records import shown_response
from ramet.runs.atomic import write_atomic
from ramet.runs.folder import RunFolder

log = logging.getLogger(__name__)

MAX_WARNINGS = 50
PROBLEMS = 64
CHARACTERS = 3_000_000
"""For all the texts together. A text over its share is shown with its middle left out."""
QUICK_SECONDS = 0.5
MAX_SHARE = 0.02
"""A report that is not quick takes at most this share of the time, however long the run grows."""


def write_report(
    path: Path,
    title: str,
    arms: Arms,
    comparison: ReportSection | None = None,
    metric: str = "",
    formats: Collection[str] = (),
) -> None:
    """Writes the page and, in each of `formats`, its charts and tables as files beside it."""
    shown = [comparison or describe_results(arms)]
    shown += [describe_settings(arms), *build_sections(arms, metric)] if arms else []
    runs = [
        (f"{label}/{run.folder.path.name}" if comparison else label, run)
        for label, own in arms.items()
        for run in own
    ]
    states = [
        [name, run.progress, str(run.info.get("hardware", {}).get("device", ""))]
        for name, run in runs
    ]
    links = [_link(path, run.folder.report) for _, run in runs]
    seeds = {runs[0].folder.path.name for runs in arms.values()} if comparison else ()
    page = _template().render(
        title=title,
        unfinished=[f"{name} is {run.progress}." for name, run in runs if not run.info["finished"]],
        sections=[
            *shown,
            ReportSection(
                "Runs", tables=[Table("Runs", ["Run", "State", "Device"], states, links=links)]
            ),
        ],
        warnings=_warnings([(name, run.warnings()) for name, run in runs]),
        examples=examples(arms),
        arms=list(arms),
        seeds=", ".join(sorted(seeds)),
        nonce=secrets.token_hex(12),
        draw=to_svg,
        colour=colour,
    )
    # A model can write half of a surrogate pair, which no encoding holds.
    write_atomic(path, page.encode("utf-8", "backslashreplace").decode("utf-8"))
    if formats:
        export(shown, path.with_suffix(""), formats)


def _link(page: Path, target: Path) -> str:
    other = target.is_file() and target.resolve() != page.resolve()
    return "./" + quote(os.fsencode(os.path.relpath(target, page.parent))) if other else ""


def _warnings(by_run: Sequence[tuple[str, list[str]]]) -> list[str]:
    counts = Counter(text for _, texts in by_run for text in dict.fromkeys(texts))
    firsts = {text: name for name, texts in reversed(by_run) for text in texts}
    found = [
        text if len(by_run) == 1 else f"{text} ({firsts[text] if n == 1 else f'{n} runs'})"
        for text, n in counts.items()
    ]
    more = len(found) - MAX_WARNINGS
    return [*found[:MAX_WARNINGS], f"And {more} more, in train.log."] if more > 0 else found


@cache
def _template() -> jinja2.Template:
    text = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(
        text
    )


ProblemKey = tuple[str, str]
"""A problem's id and its prompt. Two runs can give one id to different problems."""


@dataclass(frozen=True, slots=True)
class Response:
    label: str
    text: str
    correct: bool


@dataclass(frozen=True, slots=True)
class ProblemExample:
    problem: str
    question: str
    """The prompt without the lines that all the prompts have."""
    prompt: str
    responses: list[Response]
    changes: str
    """Words to filter by: gained, lost, right or wrong, each after the number of an arm."""


def examples(arms: Arms) -> list[ProblemExample]:
    """The first response to each of the first problems, under each arm's first seed."""
    stages: dict[ProblemKey, list[tuple[str, dict[str, Any]]]] = {}
    changes: dict[ProblemKey, set[str]] = {}
    for number, (label, (run, *_)) in enumerate(arms.items()):
        steps = run.evaluations
        if not steps:
            continue
        before, after = _firsts(run, steps[0]), _firsts(run, steps[-1])
        for problem in (problem for problem in before if problem in after):
            first, last, shown = before[problem], after[problem], stages.setdefault(problem, [])
            name = f"{label}, " if len(arms) > 1 else ""
            if not shown or shown_response(first) != shown_response(shown[0][1]):
                shown.append((f"{name if shown or len(steps) == 1 else ''}step {steps[0]}", first))
            if len(steps) > 1:
                shown.append((f"{name}step {steps[-1]}", last))
            kinds = (("wrong", "gained"), ("lost", "right"))
            change = kinds[first["correct"]][last["correct"]]
            changes.setdefault(problem, set()).add(f"{number}-{change}")
    questions = distinctive_lines({prompt: prompt for _, prompt in stages})
    room = CHARACTERS // max(1, sum(len(shown) + 2 for shown in stages.values())) // 2
    return [
        ProblemExample(
            problem[0],
            _within(questions[problem[1]].strip() or problem[1], room),
            _within(problem[1], room),
            [
                Response(name, _within(shown_response(row), room), row["correct"])
                for name, row in shown
            ],
            " ".join(sorted(changes[problem])),
        )
        for problem, shown in stages.items()
    ]


def _firsts(run: StoredRun, step: int) -> dict[ProblemKey, dict[str, Any]]:
    found: dict[ProblemKey, dict[str, Any]] = {}
    for row in run.folder.rollouts(f"eval-{step}"):
        if row["group"] < PROBLEMS:
            found.setdefault((row["problem"], row["prompt"]), row)
    return found


def _within(text: str, room: int) -> str:
    if len(text) <= room:
        return text
    return f"{text[: room // 2]}\n[{len(text) - room:,} characters left out]\n{text[-room // 2 :]}"


class LiveReport(Callback):
    """Rewrites a run's report as the run proceeds."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._next = 0.0

    def on_log(self, event: Event) -> None:
        if event.rollouts and event.step < event.steps and time.monotonic() >= self._next:
            self._write()

    def on_train_end(self, event: Event) -> None:
        self._write()

    def _write(self) -> None:
        start = time.monotonic()
        try:
            if run := StoredRun.read(self._folder):
                write_report(self._folder.report, run.name, {run.name: [run]})
        except Exception as error:  # The run matters more than its picture.
            log.warning("%s could not be written (%s).", self._folder.report, first_line(error))
        taken = time.monotonic() - start
        self._next = start + taken / MAX_SHARE if taken > QUICK_SECONDS else 0.0
