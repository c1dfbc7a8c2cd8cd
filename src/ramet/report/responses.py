"""Every evaluation problem with its responses, as the data that the page searches and shows."""

from bisect import bisect
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

from ramet.metrics.rollouts import is_graded, split_groups
from ramet.metrics.summary import distinctive_lines
from ramet.report.stored import Arms
from ramet.rewards.records import shown_response
from ramet.types import Row, group_by

CHARACTERS = 3_000_000
"""For all the questions together, and again for the gold answers and for the responses."""


def list_problems(arms: Arms) -> list[dict[str, Any]]:
    """Each arm's first response to each problem, in its first seed's first and last evaluation."""
    subsets = dict.fromkeys(subset for run, *_ in arms.values() for subset in run.sets)
    problems = [problem for subset in subsets for problem in _of_set(arms, subset)]
    _shorten(problems, "text")
    _shorten(problems, "gold")
    _shorten([response for problem in problems for response in problem["responses"]], "text")
    return problems


def _of_set(arms: Arms, subset: str) -> Iterator[dict[str, Any]]:
    """Only the first problem has its whole prompt."""
    saved: list[Row] = [
        {**row, "arm": label, "step": step, "verdict": _verdict(row, run.sets.get(subset, ""))}
        for label, (run, *_) in arms.items()
        for step in run.evaluations[:1] + run.evaluations[1:][-1:]
        for row, *_ in split_groups(run.folder.rollouts(f"eval-{step}", subset))
    ]
    has_keys = all("key" in row for row in saved)
    by_problem = group_by(saved, lambda r: r["key"] if has_keys else (r["problem"], r["prompt"]))
    questions = distinctive_lines({row["prompt"]: row["prompt"] for row in saved})
    prefix = f"{subset}/" if subset else ""  # The ids of a mix have it already.
    for number, copies in enumerate(by_problem.values()):
        rows = [row for row, *_ in group_by(copies, itemgetter("arm", "step")).values()]
        by_arm = group_by(rows, itemgetter("arm"))
        yield {
            "id": prefix + rows[0]["problem"].removeprefix(prefix),
            "text": questions[rows[0]["prompt"]].strip() or rows[0]["prompt"],
            **({"pictures": pictures} if (pictures := pictures_in(rows)) else {}),
            "prompt": "" if number else rows[0]["prompt"],
            "gold": "" if (gold := rows[0].get("ground_truth")) is None else str(gold),
            "outcomes": {arm: _outcome(*stages) for arm, stages in by_arm.items()},
            "responses": [
                {key: row[key] for key in ("arm", "step", "verdict")}
                | {"text": shown_response(row)}
                for row in rows
            ],
        }


def pictures_in(rows: Sequence[Row]) -> list[str]:
    """Each once, in the order in which they were shown."""
    return [*dict.fromkeys(name for row in rows for name in row.get("pictures", ()))]


def _verdict(row: Row, metric: str) -> str:
    if "pass@" in metric:
        return {True: "right", False: "wrong", None: "not graded"}[row["correct"]]
    return f"reward {row['reward']:.4g}" if is_graded(row) else "not graded"


def _outcome(*stages: Row) -> str:
    """What the page's filter offers."""
    if "not graded" in (verdicts := [row["verdict"] for row in stages]):
        return "not graded"
    if verdicts[0] in ("right", "wrong"):
        return ", then ".join(verdicts)
    change = stages[-1]["reward"] - stages[0]["reward"]
    return "reward rose" if change > 0 else "reward fell" if change < 0 else "no change"


def _shorten(entries: Sequence[dict[str, Any]], field: str) -> None:
    """Leaves out the middles of the longest texts, as far as is needed for all to fit."""
    lengths = [len(entry[field]) for entry in entries]
    half = bisect(range(CHARACTERS), CHARACTERS, key=lambda n: sum(min(2 * n, m) for m in lengths))
    for entry in entries:
        entry[field] = min(entry[field], without_middle(entry[field], half), key=len)


def without_middle(text: str, half: int) -> str:
    """`half` is the number of characters that are kept at each end."""
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
