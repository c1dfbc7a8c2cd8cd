"""`ramet show`: one group of a run's responses, with their rewards and advantages."""

import textwrap
from collections.abc import Iterator, Set

from ramet.errors import UsageError, suggestion
from ramet.metrics.rollouts import SavedGroup, is_graded, split_groups
from ramet.rewards.records import shown_response
from ramet.runs.folder import RunFolder
from ramet.types import Row

LISTED = 12
"""The most other problems of the step that are named."""


def describe_group(
    run: RunFolder, step: int | None, problem: str | None, *, wrong: bool, task: str | None = None
) -> str:
    """The newest group that fits. Of a step's groups, one whose rewards differ comes first."""
    problems: set[str] = set()
    tasks: set[str] = set()
    for title, groups in _files(run, step):
        tasks.update(group[0].get("task", "") for group in groups)
        chosen = [group for group in groups if task in (None, group[0].get("task"))]
        problems.update(group[0]["problem"] for group in chosen)
        fitting = [
            group
            for group in chosen
            if problem in (None, group[0]["problem"])
            and (not wrong or any(row["correct"] is False for row in group))
        ]
        if fitting:
            shown = max(fitting, key=lambda group: any(row["advantage"] for row in group))
            title += f", task {shown[0].get('task')}" if len(tasks) > 1 else ""
            blocks = [*_describe(title, shown, wrong=wrong)]
            if others := [group[0]["problem"] for group in fitting if group is not shown]:
                blocks.append(f"Others for --problem include: {', '.join(others[:LISTED])}.")
            return "\n\n".join(blocks)
    check_choice(run, step, task, problem, tasks, problems)
    chosen_response = f"response to {problem}" if problem else "response"
    return f"{place(run, step)} has no {chosen_response} that is marked wrong."


def check_choice(
    run: RunFolder,
    step: int | None,
    task: str | None,
    problem: str | None,
    tasks: Set[str],
    problems: Set[str],
) -> None:
    """`tasks` and `problems` are those of the responses that were looked at."""
    where = place(run, step)
    if not tasks:
        steps = run.rollout_steps("train")
        raise UsageError(f"{where} has no responses. The run is at step {max(steps, default=0)}.")
    if task is not None and task not in tasks:
        raise UsageError(f"{where} has no task {task!r}. It has: {', '.join(sorted(tasks))}.")
    if problem is not None and problem not in problems:
        raise UsageError(f"{where} has no problem {problem!r}.{suggestion(problem, problems)}")


def place(run: RunFolder, step: int | None) -> str:
    return f"{run.path}" if step is None else f"Step {step} of {run.path}"


def describe_problem(row: Row) -> str:
    gold = row.get("ground_truth")
    return f"problem {row['problem']}" + ("" if gold is None else f", answer {gold}")


def describe_response(row: Row) -> str:
    """Its verdict, its text and what the grader said of it."""
    graded = row["rewards"] or row["timed_out"] or "failure" in row
    verdict = describe_verdict(row) if graded else f"{row['tokens']} tokens"
    remark = row.get("failure") or row["feedback"]
    remark = f"\n{textwrap.indent(remark, '  ')}" if remark else ""
    return f"{verdict}\n{quoted(shown_response(row))}{remark}"


def describe_verdict(row: Row) -> str:
    parts = {True: ["correct"], False: ["wrong"], None: []}[row["correct"]]
    parts = [*(parts if is_graded(row) else ["not graded"]), f"reward {_number(row['reward'])}"]
    if len(row["rewards"]) > 1:
        named = ", ".join(f"{name} {_number(value)}" for name, value in row["rewards"].items())
        parts[-1] += f" ({named})"
    if row["advantage"] is not None:
        parts.append(f"advantage {row['advantage']:+z.2f}")
    if "turns" in row:
        parts.append(f"{row['turns']} turns")
        for kind in ("rewards", "advantages"):
            if values := row.get(f"turn_{kind}"):
                parts.append(f"{kind} by turn ({', '.join(map(_number, values))})")
    parts.append(f"{row['tokens']} tokens")
    parts += [name.replace("_", " ") for name in ("truncated", "timed_out", "masked") if row[name]]
    return ", ".join(parts)


def _files(run: RunFolder, step: int | None) -> Iterator[tuple[str, list[SavedGroup]]]:
    """Training steps from the newest, and then evaluations."""
    for kind, title, read in (
        ("train", "Step", run.rollouts),
        ("eval", "The evaluation at step", run.rollouts_of_tasks),
    ):
        for number in reversed(run.rollout_steps(kind)):
            if step in (None, number):
                yield f"{title} {number}", split_groups(read(f"{kind}-{number}"))


def _describe(title: str, group: SavedGroup, *, wrong: bool) -> Iterator[str]:
    yield f"{title}, {describe_problem(group[0])}"
    yield quoted(group[0]["prompt"])
    for number, row in enumerate(group, 1):
        if not wrong or row["correct"] is False:
            yield f"{number}. {describe_response(row)}"


def quoted(text: str) -> str:
    return textwrap.indent(text or "\n", "  | ", lambda _: True).rstrip("\n")


def _number(value: float | None) -> str:
    return "missing" if value is None else f"{value:.3g}"
