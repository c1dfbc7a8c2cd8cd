"""For `ramet check`: whether the grader accepts the right answers, and only those."""

from collections.abc import Sequence

from ramet.grading.grader import Attempt
from ramet.records import Completion, Problem, Rollout
from ramet.report.findings import Findings
from ramet.runtime.plan import Plan

GRADED, GRADED_BY_USERS_CODE = 2000, 64
"""The most gold answers to grade. A user's reward may be slow, or cost money."""
NO_ANSWER = "I do not know."


def check_golds(plan: Plan, findings: Findings) -> None:
    every = [*plan.data.train, *(p for problems in plan.data.sets.values() for p in problems)]
    own = plan.config.task.reward or not plan.tasks[every[0].task].traits.built_in
    count = min(len(every), GRADED_BY_USERS_CODE if own else GRADED)
    spread = [every[i * len(every) // count] for i in range(count)]
    solved = [(p, text) for p in spread if (text := plan.tasks[p.task].solution(p.row))]
    wrong = [(p, text, r) for (p, text), r in _graded(plan, solved) if not r.verdict.correct]
    findings.figures["Gold answers"] = (
        f"{len(solved) - len(wrong)} of {len(solved)} are graded correct"
        if solved
        else "not graded: the task gives no reference solutions"
    )
    if wrong:
        problem, text, rollout = wrong[0]
        findings.add(
            f"{len(wrong)} reference solutions are not graded correct. That of {problem.id} ends "
            f"{text[-80:]!r}. {rollout.failure or rollout.verdict.feedback or ''} Mend the rows "
            "or the reward, unless the reward just wants answers in another form."
        )
    blank = _graded(plan, [(problem, NO_ANSWER) for problem in spread[:8]])
    if all(rollout.verdict.correct for _, rollout in blank):
        findings.add(
            f"{NO_ANSWER!r} is graded correct for every problem, so pass@k will mean nothing. "
            "Return `correct` from the reward, or raise task.threshold."
        )


def _graded(
    plan: Plan, pairs: Sequence[tuple[Problem, str]]
) -> list[tuple[tuple[Problem, str], Rollout]]:
    completion = Completion((0,), (0.0,), 0.0, False)
    started = [plan.grader.start(Attempt(problem, completion, text)) for problem, text in pairs]
    rollouts = [plan.grader.finish([pending], "grade")[0] for pending in started]
    return list(zip(pairs, rollouts, strict=True))
