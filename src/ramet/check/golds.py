"""The findings of `ramet check`, and its test that the grader accepts only right answers."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field

from ramet.rewards.grader import GradeRequest
from ramet.trainer.validate import ResolvedConfig
from ramet.types import Completion, Problem, Rollout

WIDTH = 100
GRADED, GRADED_BY_USERS_CODE = 2000, 64
"""The most gold answers to grade. A user's reward may be slow, or cost money."""
NO_ANSWER = "I do not know."


@dataclass(slots=True)
class Findings:
    """What `ramet check` has found: a prompt, figures by name, and problems."""

    prompt: str = ""
    figures: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    doomed: bool = False

    def add(self, problem: str, *, fatal: bool = False) -> None:
        """`problem` ends with its fix. A fatal one would make the run fail, or learn nothing."""
        self.problems.append(f"{'Problem' if fatal else 'Warning'}: {problem}")
        self.doomed |= fatal

    def text(self) -> str:
        shown = textwrap.indent(self.prompt, "  | ", lambda _: True)
        width = max(map(len, self.figures))
        lines = [f"{name:<{width}}  {figure}" for name, figure in self.figures.items()]
        problems = [textwrap.fill(p, WIDTH, subsequent_indent="  ") for p in self.problems]
        parts = [f"A prompt, as the model reads it:\n{shown}", "\n".join(lines)]
        return "\n\n".join([*parts, "\n".join(problems) or "No problem was found."])


def check_golds(resolved: ResolvedConfig, findings: Findings) -> None:
    every = [
        *resolved.data.train,
        *(p for problems in resolved.data.sets.values() for p in problems),
    ]
    own = resolved.config.task.reward or not resolved.tasks[every[0].task].traits.built_in
    count = min(len(every), GRADED_BY_USERS_CODE if own else GRADED)
    spread = [every[i * len(every) // count] for i in range(count)]
    solved = [(p, text) for p in spread if (text := resolved.tasks[p.task].solution(p.row))]
    wrong = [(p, text, r) for (p, text), r in _graded(resolved, solved) if not r.verdict.correct]
    findings.figures["Gold answers"] = (
        f"{len(solved) - len(wrong)} of {len(solved)} are graded correct"
        if solved
        else "not graded: the task gives no reference solutions"
    )
    if wrong:
        problem, text, rollout = wrong[0]
        findings.add(
            f"{len(wrong)} reference solutions are not graded correct. That of {problem.id} ends "
            f"{text[-80:]!r}. {rollout.failure or rollout.verdict.feedback or ''} Fix the rows "
            "or the reward, unless the reward just wants answers in another form."
        )
    blank = _graded(resolved, [(problem, NO_ANSWER) for problem in spread[:8]])
    if all(rollout.verdict.correct for _, rollout in blank):
        findings.add(
            f"{NO_ANSWER!r} is graded correct for every problem, so pass@k will mean nothing. "
            "Return `correct` from the reward, or raise task.threshold."
        )


def _graded(
    resolved: ResolvedConfig, pairs: Sequence[tuple[Problem, str]]
) -> list[tuple[tuple[Problem, str], Rollout]]:
    completion = Completion((0,), (0.0,), 0.0, False)
    started = [
        resolved.grader.start(GradeRequest(problem, completion, text)) for problem, text in pairs
    ]
    rollouts = [resolved.grader.finish([pending], "grade")[0] for pending in started]
    return list(zip(pairs, rollouts, strict=True))
