"""For `ramet check`: a test that each task's grader accepts right answers, and only those."""

from collections.abc import Callable, Sequence
from functools import partial

from ramet.check.findings import Findings
from ramet.execution.user_code import short_name
from ramet.rollout.mix import TaskSpec
from ramet.tasks.parsing import ANSWER_FORMS, asked_forms
from ramet.tasks.prompts import build_messages, reply_prefix
from ramet.tasks.registry import Tasks
from ramet.trainer.correctness import NO_ANSWER, made_up
from ramet.trainer.validate import ResolvedConfig
from ramet.types import Group, GroupRequest, Problem, Prompt, Rollout, Stream, distinct, group_by

GRADED, GRADED_BY_USERS_CODE, JUDGED = 2000, 64, 8
"""The most gold answers to grade. A user's reward may be slow, or cost money."""

Replies = Sequence[tuple[Problem, list[str]]]
Grade = Callable[[Replies], list[tuple[Rollout, ...]]]


def check_golds(resolved: ResolvedConfig) -> Findings:
    findings = Findings()
    for name, problems in resolved.problems_by_task().items():
        if name or not resolved.config.tasks:  # Beside a mix, eval.sets has only built-in graders.
            task = resolved.mix[name]
            grade = partial(_grade, task, resolved.steps)
            _check_task(task, grade, distinct(problems), findings.of_task(name))
    return findings


def _check_task(task: TaskSpec, grade: Grade, every: Sequence[Problem], findings: Findings) -> None:
    """Grades a right reply, in the form that the prompt asks for, and a wrong one."""
    tasks, reward = task.kinds, task.grader.reward
    if not every[0].graded:
        findings.figures["Graded by"] = "nothing, as this algorithm needs no reward"
        return
    if environment := task.config.opener():  # Only an episode can be graded.
        names = [environment, *map(short_name, task.config.reward)]
        findings.figures["Graded by"] = ", ".join(names)
        return
    is_users = reward or not tasks[every[0].kind].traits.built_in
    most = JUDGED if task.config.is_judged() else GRADED_BY_USERS_CODE if is_users else GRADED
    count = min(len(every), most)
    spread = [every[i * len(every) // count] for i in range(count)]
    unread = _unreadable(tasks, spread)
    replies = [(p, tasks[p.kind].solution(p.row)) for p in spread]
    solved = [(problem, text) for problem, text in replies if text]
    groups = grade([(p, [text, NO_ANSWER]) for p, text in solved])
    tried = groups or grade([(problem, [NO_ANSWER]) for problem in spread[:8]])
    blank = [group[-1] for group in tried]
    wrong = [
        (*pair, rollout)
        for pair, (rollout, _) in zip(solved, groups, strict=True)
        if not rollout.verdict.correct and task.referee.rule()
    ]
    findings.figures |= _describe_grading(task, spread[0])
    findings.figures["Gold answers"] = "not graded: the task gives no reference solutions"
    if solved and task.referee.rule() is None:
        findings.figures["Gold answers"] = f"the first scores {_scores(groups[0][0])}"
    elif solved:
        passed = {id(p) for p, _ in solved} - {id(p) for p, *_ in wrong} - {id(p) for p in unread}
        findings.figures["Gold answers"] = f"{len(passed)} of {len(solved)} are graded correct"
        findings.figures["A gold answer"] = f"scores {_scores(groups[0][0])}"
    findings.figures["A wrong answer"] = f"scores {_scores(blank[0])}"
    if unread:
        findings.add(
            f"{len(unread)} gold answers cannot be read, such as that of {unread[0].id}. Only a "
            "response with the very same text matches one. Rewrite them in plain LaTeX."
        )
    if wrong:
        problem, text, rollout = wrong[0]
        findings.add(
            f"{len(wrong)} reference solutions are not graded correct. That of {problem.id} ends "
            f"{text[-80:]!r}. {rollout.failure or rollout.verdict.feedback or ''} Fix the rows "
            "or the reward, unless the reward just wants answers in another form."
        )
    if len(wrong) == len(solved) > 0:
        _try_other_forms(tasks, grade, [problem for problem, _ in solved[:8]], findings)
    elif not is_users:
        _check_instruction(tasks, solved, findings)
    if all(rollout.verdict.correct for rollout in blank):
        findings.add(
            f"{NO_ANSWER!r} is graded correct for every problem, so pass@k will mean nothing. "
            "Return `correct` from the reward, or set task.correct or task.threshold."
        )


def _describe_grading(task: TaskSpec, problem: Problem) -> dict[str, str]:
    if (reward := task.grader.reward) is None:
        return {"Graded by": task.grader.name(problem)}
    forms = [f"{short_name(spec)}, given {form.description}" for spec, form in reward.forms.items()]
    forms += [f"the judge {reward.judge.config.model}"] if reward.judge else []
    rule = task.referee.rule() or "nothing says, so there is no pass@k (see task.correct)"
    return {"Graded by": "; ".join(forms), "Correct if": rule}


def _unreadable(tasks: Tasks, problems: Sequence[Problem]) -> list[Problem]:
    """A few at a time, since a task parses only a sample of many."""
    unread = []
    for kind, members in group_by(problems, lambda problem: problem.kind).items():
        for some in (members[start : start + 50] for start in range(0, len(members), 50)):
            unread += [some[i] for i in tasks[kind].unreadable([problem.row for problem in some])]
    return unread


def _try_other_forms(
    tasks: Tasks, grade: Grade, problems: list[Problem], findings: Findings
) -> None:
    golds = [tasks[problem.kind].gold(problem.row) for problem in problems]
    replies = [[form.write(gold) for form in ANSWER_FORMS] for gold in golds]
    groups = grade(list(zip(problems, replies, strict=True)))
    taken = [
        form for i, form in enumerate(ANSWER_FORMS) if any(g[i].verdict.correct for g in groups)
    ]
    if taken:
        findings.add(
            f"The reward takes a gold answer as {taken[0].write('...')}. Ask for it in task.prompt."
        )
    else:
        findings.rejected = [rollout.verdict for group in groups for rollout in group]


def _check_instruction(
    tasks: Tasks, solved: Sequence[tuple[Problem, str]], findings: Findings
) -> None:
    """A model can only write the form that its prompt asks for."""
    for problem, solution in solved:
        task = tasks[problem.kind]
        texts = [message["content"] for message in build_messages(task, problem)]
        forms = asked_forms("\n".join([*texts, reply_prefix(task)]))
        readers = [form for form in ANSWER_FORMS if form.read(solution)]
        if readers and not any(form in forms for form in readers):
            findings.add(
                f"The prompt of {problem.id} does not ask for an answer in a form that its grader "
                f"reads, such as {solution[-40:]!r}. Ask for that in task.prompt or task.system."
            )
            return


def _scores(rollout: Rollout) -> str:
    rewards = rollout.verdict.rewards.items()
    named = (f"{name} {'none' if value is None else f'{value:g}'}" for name, value in rewards)
    outcome = {True: ": correct", False: ": wrong", None: ""}[rollout.verdict.correct]
    return (", ".join(named) or "nothing") + outcome


def _grade(task: TaskSpec, steps: int, groups: Replies) -> list[tuple[Rollout, ...]]:
    if not groups:
        return []
    requests = [
        [made_up(p, text, steps, as_episode=bool(task.config.tools)) for text in texts]
        for p, texts in groups
    ]
    graded = [
        Group(GroupRequest(problem, Stream.EVAL, 0), Prompt("", ()), rollouts)
        for (problem, _), rollouts in zip(groups, task.grader.grade_all(requests), strict=True)
    ]
    return [group.rollouts for group in task.referee.settle(graded, made_up=True)]
