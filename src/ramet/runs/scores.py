"""Each problem's score in saved evaluations, in a form that can be paired across runs."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from ramet.config.judge import JUDGE
from ramet.config.load import every_value, task_key
from ramet.metrics.rollouts import is_graded, problem_scores, split_groups, temperature_name
from ramet.runs.folder import RunFolder
from ramet.tasks.registry import GRADED
from ramet.types import GREEDY, ONLY_TASK, Row

Scores = dict[Hashable, float | None]
"""By problem. None stands for a problem that has no graded response."""


def split_metric(metric: str) -> tuple[str, str]:
    """eval/SET/pass@1 as its set and its score. That of the main set is named ""."""
    subset, _, score = metric.removeprefix("eval/").rpartition("/")
    return subset, score


def join_metric(subset: str, score: str) -> str:
    return f"eval/{subset}/{score}" if subset else f"eval/{score}"


def has_correctness(folders: Iterable[RunFolder], subset: str) -> bool:
    """Whether every evaluation of this set has told right from wrong."""
    reward, pass_at = join_metric(subset, "reward"), join_metric(subset, "pass@")
    rows = (row for folder in folders for row in folder.metrics() if reward in row)
    return all(any(name.startswith(pass_at) for name in row) for row in rows)


def read_scores(
    evaluations: Sequence[tuple[RunFolder, int]],
    metric: str,
    *,
    same_ids: bool = False,
    temperature: float | None = None,
) -> tuple[list[Scores], list[Scores]]:
    """The scores of each run at its step, and the same with ungraded responses counted as wrong.

    To leave those out flatters a model whose wrong answers break the grader. A problem has one name
    in all the runs. `same_ids` says that their ids are known to stand for the same rows, as in a
    study, whose arms may put one row to the model in different words. `temperature` is one of
    the further ones, at which the first and the last evaluation sample too.
    """
    subset, score = split_metric(metric)
    if score == "greedy":
        score, temperature = "pass@1", GREEDY
    below = "" if temperature is None else temperature_name(temperature)
    saved = [_saved_rows(folder, f"eval-{step}", subset, below) for folder, step in evaluations]
    has_keys = all("key" in row for rows in saved for row in rows)
    column = "problem" if same_ids else "key" if has_keys else "prompt"
    worst = min([0.0, *(row["reward"] or 0.0 for rows in saved for row in rows)])
    wrong = {"correct": False, "reward": worst, "failure": None, "timed_out": False}
    lenient, harsh = [], []
    for rows, (folder, _) in zip(saved, evaluations, strict=True):
        first_k = score != "reward" and folder.trained_config().eval.subsets == "first"
        lenient.append(_by_content(rows, column, score, first_k=first_k))
        marked = [row if is_graded(row) else row | wrong for row in rows]
        is_same = marked == rows
        harsh.append(
            lenient[-1] if is_same else _by_content(marked, column, score, first_k=first_k)
        )
    return lenient, harsh


def _saved_rows(folder: RunFolder, file: str, subset: str, below: str) -> list[dict[str, Any]]:
    """The responses to a data source's problems are among those of the main set."""
    config = folder.trained_config()
    if not subset or subset in config.tasks or subset in config.eval.sets:
        return folder.rollouts(file, f"{subset}/{below}".strip("/"))
    return [row for row in folder.rollouts(file, below) if row.get("task") == subset]


def _by_content(rows: Sequence[Row], column: str, score: str, *, first_k: bool) -> Scores:
    kind, _, k = ("max@1" if score == "reward" else score).partition("@")
    by_id = problem_scores(split_groups(rows), kind, int(k), first_k=first_k)
    contents = {row["problem"]: repr((row[column], row.get("ground_truth"))) for row in rows}
    scores: Scores = {}
    # The problems of an environment can all look alike, so look-alikes are numbered.
    alike: Counter[str] = Counter()
    for problem, content in contents.items():
        alike[content] += 1
        scores[content, alike[content]] = by_id.get(problem)
    return scores


def grading_keys(settings: Mapping[str, Any], metric: str, *more: str) -> list[str]:
    """Which of a run's `every_value` decide a response's score, with `more` of its task's."""
    subset, score = split_metric(metric)
    keys = ["task.name", "task.options", "task.reward", "task.environment", "task.agent"]
    is_reward = score.startswith(("max@", "reward"))
    keys += ["task.weights"] if is_reward else ["task.correct", "task.threshold"]
    if subset in settings["eval.sets"] and subset in GRADED:  # It has its own grader.
        keys = []
    keys += ["eval.signature"] if "clusters@" in score else []
    task = subset if f"tasks.{subset}.weight" in settings else ONLY_TASK
    is_judged = keys and JUDGE in settings.get(task_key(task, "task.reward"), ())
    judged_by = [f"judge.{key}" for key in ("model", "mode", "rubric", "scale") if is_judged]
    return [task_key(task, key) for key in (*keys, *more)] + judged_by


def grading_differences(folders: Sequence[RunFolder], metric: str) -> list[str]:
    """The grading settings that differ among the runs. Code is compared by its contents."""
    settings = [every_value(folder.trained_config()) for folder in folders]
    infos = [folder.grading_info() for folder in folders]
    differing = []
    for key in dict.fromkeys(key for each in settings for key in grading_keys(each, metric)):
        values = [each.get(key) for each in settings]
        if all(key in info.get("hashes", {}) for info in infos):
            hashes = (info["hashes"][key] for info in infos)
            values = [*zip(map(_without_files, values), hashes, strict=True)]
        elif key.endswith(".name") and all(key in info.get("resolved", {}) for info in infos):
            values = [info["resolved"][key] for info in infos]  # What auto has come to.
        differing += [key] if any(value != values[0] for value in values) else []
    return differing


def _without_files(specs: Any) -> list[str]:
    return [spec.rpartition(":")[2] for spec in ([specs] if isinstance(specs, str) else specs)]
