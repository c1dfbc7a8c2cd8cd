"""`ramet grade`, `ramet data` and the evaluation of saved responses, which need no model."""

import logging
from collections.abc import Generator
from pathlib import Path
from typing import Any

from ramet.config import Config
from ramet.config.load import flatten
from ramet.data.responses import ResponseFiles
from ramet.data.splits import Splitter
from ramet.data.verl import write_verl
from ramet.errors import UsageError
from ramet.evaluation.saved import graded, read_responses, saved_groups
from ramet.metrics.rollouts import eval_metrics
from ramet.runs.folder import RunFolder, check_free, rollout_rows, save_evaluation, verdict_row
from ramet.tasks.base import Task
from ramet.tasks.prompts import build_messages
from ramet.trainer.validate import check_category_column, open_tasks
from ramet.types import MAIN_SET, SAVED, Problem, Result, Stage

log = logging.getLogger(__name__)

READ_WITH_RESPONSES = frozenset(
    {
        "out",
        "eval.responses",
        "eval.k",
        "eval.signature",
        "curriculum.category",
        "rollout.max_tokens",
    }
)


def grade(config: Config, location: str) -> Generator[dict[str, Any], None, None]:
    """A verdict for each saved response, in order. All rows are checked before the first."""
    with open_tasks(config) as tasks:
        files = ResponseFiles(location, "ramet grade TASK FILE", config.task.columns)
        problems, rollouts = read_responses(config, tasks, files.parts), []
        verdicts = graded(config, tasks, [[problem] for problem in problems])
        for [rollout], problem in zip(verdicts, problems, strict=True):
            rollouts.append(rollout)
            yield {"problem": problem.id, **verdict_row(rollout)}
    correct, late = sum(r.verdict.correct for r in rollouts), sum(r.timed_out for r in rollouts)
    log.info("%d of %d are correct, and %d ran out of time.", correct, len(rollouts), late)


def evaluate_saved(config: Config, out: Path | None) -> Result:
    if config.eval.families:
        raise UsageError("Saved responses cannot be asked in other families. Drop eval.families.")
    for key in flatten(config.model_dump(exclude_defaults=True)).keys() - READ_WITH_RESPONSES:
        if not key.startswith("task."):
            log.warning("%s has no effect on saved responses.", key)
    files = ResponseFiles(config.eval.responses, "--eval.responses FILE", config.task.columns)
    groups = saved_groups(config, files)
    if files.empty:
        log.warning("%d rows have no response, such as %s.", len(files.empty), min(files.empty))
    counts = sorted({len(group.rollouts) for group in groups})
    ks = config.eval.ks(counts[0])
    if ks[-1] > counts[0]:
        raise UsageError(
            f"eval.k asks for {ks[-1]} samples, but a problem in {config.eval.responses} has only "
            f"{counts[0]}. Lower eval.k."
        )
    if len(counts) > 1:
        log.warning(
            "Problems have from %d to %d responses; k goes up to the least.", counts[0], counts[-1]
        )
    stage = Stage(
        SAVED, {"skipped": len(files.empty), **eval_metrics(groups, ks)}, list(rollout_rows(groups))
    )
    folder = None if out is None else RunFolder(out)
    if folder is not None:
        folder.write_rollouts("eval-0", stage.rollouts)
    return save_evaluation(config, stage, folder)


def list_problems(config: Config) -> Generator[dict[str, Any], None, None]:
    with open_tasks(config) as tasks:
        problems = Splitter(config, tasks).for_training().train
        check_category_column(config, problems)
        for problem in problems:
            yield _described(tasks[problem.task], problem)


def _described(task: Task, problem: Problem) -> dict[str, Any]:
    row, gold = problem.row, task.gold(problem.row)
    text = row["question"] if "question" in row else build_messages(task, problem)[-1]["content"]
    line = {"id": problem.id, "question": text, "answer": gold, "category": problem.category}
    if "nums" in task.traits.columns:
        line |= {"answer": row["target"], "nums": row["nums"], "target": row["target"]}
    return line


def export_problems(config: Config) -> None:
    """Writes train.parquet and test.parquet in verl's format."""
    out = Path(config.out).expanduser()
    check_free(out)
    with open_tasks(config) as tasks:
        data = Splitter(config, tasks).for_training()
        if MAIN_SET not in data.sets:
            raise UsageError("task.holdout is 0, which leaves nothing for test.parquet. Raise it.")
        out.mkdir(parents=True, exist_ok=True)
        further = {f"test-{name}": found for name, found in data.sets.items() if name != MAIN_SET}
        for name, problems in {"train": data.train, "test": data.sets[MAIN_SET], **further}.items():
            write_verl(out / f"{name}.parquet", problems, tasks)
            log.info("Wrote %d problems to %s.", len(problems), out / f"{name}.parquet")
