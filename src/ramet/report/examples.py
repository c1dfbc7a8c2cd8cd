"""Responses to the same problems, before and after RL."""

from dataclasses import dataclass
from typing import Any

from ramet.report.stored import Arms, StoredRun

Asked = tuple[str, str]
"""A problem's id and its prompt. Two runs can give one id to different problems."""
PROBLEMS = 64
CHARACTERS = 3_000_000
"""For all the texts together. A text over its share is shown with its middle left out."""


@dataclass(frozen=True, slots=True)
class Response:
    label: str
    text: str
    correct: bool


@dataclass(frozen=True, slots=True)
class Example:
    problem: str
    prompt: str
    responses: list[Response]
    changes: str
    """Words to filter by: gained, lost, right or wrong, for each arm."""


def examples(arms: Arms) -> list[Example]:
    """The first response to each of the first problems, under each arm's first seed."""
    stages: dict[Asked, list[tuple[str, dict[str, Any]]]] = {}
    changes: dict[Asked, set[str]] = {}
    for label, (run, *_) in arms.items():
        steps = run.evaluations
        if not steps:
            continue
        before, after = _firsts(run, steps[0]), _firsts(run, steps[-1])
        for problem in (problem for problem in before if problem in after):
            first, last, shown = before[problem], after[problem], stages.setdefault(problem, [])
            name = f"{label}, " * (len(arms) > 1)
            if not shown or first["response"] != shown[0][1]["response"]:
                shown.append((f"{name * bool(shown)}step {steps[0]}", first))
            shown += [(f"{name}step {steps[-1]}", last)] * (len(steps) > 1)
            kinds = (("wrong", "gained"), ("lost", "right"))
            changes.setdefault(problem, set()).add(kinds[first["correct"]][last["correct"]])
    room = CHARACTERS // max(1, sum(len(shown) + 1 for shown in stages.values())) // 2
    return [
        Example(
            problem[0],
            _within(problem[1], room),
            [Response(name, _within(row["response"], room), row["correct"]) for name, row in shown],
            " ".join(sorted(changes[problem])),
        )
        for problem, shown in stages.items()
    ]


def _firsts(run: StoredRun, step: int) -> dict[Asked, dict[str, Any]]:
    found: dict[Asked, dict[str, Any]] = {}
    for row in run.folder.rollouts(f"eval-{step}"):
        if row["group"] < PROBLEMS:
            found.setdefault((row["problem"], row["prompt"]), row)
    return found


def _within(text: str, room: int) -> str:
    if len(text) <= room:
        return text
    return f"{text[: room // 2]}\n[{len(text) - room:,} characters left out]\n{text[-room // 2 :]}"
