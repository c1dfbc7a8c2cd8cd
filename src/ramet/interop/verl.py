"""verl's row format, in and out, and reward functions that were written for verl."""

import json
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from ramet.config.task import MixedTaskConfig
from ramet.errors import GradingError, UsageError
from ramet.execution.forms import RewardForm, RewardInput
from ramet.execution.user_code import as_float
from ramet.pictures import pictures_of
from ramet.tasks.base import Task
from ramet.tasks.cells import as_structure, cell_at
from ramet.tasks.parts import has_image_parts
from ramet.tasks.prompts import build_messages, problem_families
from ramet.tasks.registry import GRADED, GRADERS, Tasks
from ramet.types import Message, Problem, Row

_WRITTEN = {
    *("data_source", "prompt", "ability", "reward_model", "messages", "prompt_variants_json"),
    *("extra_info", "question", "answer", "solution", "category", "images"),
}
"""The columns that a row in verl's format has, or that are made from those again."""


def is_verl(row: Row) -> bool:
    return "reward_model" in row and "prompt" in row


def gold_of(task: Task, row: Row) -> Any:
    """The row's right answer. In verl's rows it is as the file has it."""
    model = row.get("reward_model")
    return model.get("ground_truth") if isinstance(model, Mapping) else task.gold(row)


def check_sources(tasks: Tasks, problems: Sequence[Problem]) -> None:
    """Refuses to give a built-in grader the rows of an unknown source among others."""
    config = tasks.config
    is_chosen = config.reward or config.opener() or getattr(config, "data_source", None)
    if is_chosen or config.name not in GRADED or not config.strict:
        return
    sources = {str(p.row.get("data_source")) for p in problems if is_verl(p.row)}
    graders = [config.name] if isinstance(config, MixedTaskConfig) else GRADED
    unknown = sorted(source for source in sources if GRADERS.get(source.lower()) not in graders)
    if unknown and len(sources) > 1:
        raise UsageError(
            f"The rows have {len(sources)} values of data_source, and nothing says that the task "
            f"{config.name} grades {unknown[0]!r}. Give each grader a table [tasks.NAME], with its "
            "`name` or `reward` and the `data_source` that it is for."
        )


def from_verl(row: Row, *, needs_gold: bool) -> Row:
    """Adds the columns that tasks read: question, answer, and for Countdown nums and target."""
    model, extra = as_structure(row["reward_model"]), as_structure(row.get("extra_info")) or {}
    if not needs_gold and isinstance(model, Mapping | None):
        model = {"ground_truth": None, **(model or {})}
    if not isinstance(model, Mapping) or "ground_truth" not in model:
        raise ValueError(f"`reward_model` is {model!r:.60}, and should hold `ground_truth`")
    added = {"question": row["prompt"], "answer": model["ground_truth"], "reward_model": model}
    puzzle = as_structure(model["ground_truth"])
    if isinstance(puzzle, Mapping) and "target" in puzzle:
        added |= {"nums": puzzle.get("numbers", puzzle.get("nums")), "target": puzzle["target"]}
    if isinstance(extra, Mapping):
        columns = as_structure(extra.get("columns_json") or {})
        if not isinstance(columns, Mapping):
            raise ValueError(
                f"`extra_info.columns_json` is {columns!r:.60}, and should be an object"
            )
        row = {**columns, **row}
        solution = extra.get("reference_solution") or extra.get("answer")
        optional = {"solution": solution, "category": extra.get("category"), "extra_info": extra}
        added |= {name: value for name, value in optional.items() if value}
    return {**row, **added}


def prompt_variants(row: Row) -> Mapping[str, Any]:
    """The row's own prompt for each family, if it has them."""
    paths = ("prompt_variants_json", "extra_info.prompt_variants_json")
    cells = (as_structure(cell_at(row, path)) for path in paths)
    return next((cell for cell in cells if isinstance(cell, Mapping)), {})


def write_verl(path: Path, problems: Sequence[Problem], kinds: Mapping[str, Tasks]) -> None:
    """`kinds` is by `Problem.task`. The file's name without its suffix is the rows' split."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = [_to_verl(p, kinds[p.task], path.stem, index) for index, p in enumerate(problems)]
    models = [row["reward_model"] for row in rows]
    if len({type(model["ground_truth"]) for model in models}) > 1:  # A column has one type.
        for model in models:
            truth = model["ground_truth"]
            model["ground_truth"] = truth if isinstance(truth, str) else json.dumps(truth)
    if not any(row["images"] for row in rows):
        rows = [{name: cell for name, cell in row.items() if name != "images"} for row in rows]
    pq.write_table(pa.Table.from_pylist(rows), path)


def _to_verl(problem: Problem, tasks: Tasks, split: str, index: int) -> dict[str, Any]:
    task, row = tasks[problem.kind], problem.row
    families = problem_families(task, problem)
    variants = {
        family: _without_images(build_messages(task, problem, family)) for family in families
    }
    columns = {k: v for k, v in row.items() if k not in _WRITTEN and not has_image_parts(v)}
    messages, solution = build_messages(task, problem), task.solution(row)
    prompt = deepcopy(_without_images(messages))
    for call in (call for message in prompt for call in message.get("tool_calls", ())):
        # As OpenAI has them. In a column, the arguments of all calls would need one type.
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    reply = [] if solution is None else [{"role": "assistant", "content": solution}]
    source = problem.task or row.get("data_source") or task.traits.data_source or task.config.name
    return {
        "data_source": source,
        "prompt": prompt,
        "images": [
            {"bytes": picture.file_bytes(), "path": None} for picture in pictures_of(messages)
        ],
        "ability": row.get("ability") or task.traits.ability,
        "reward_model": {"style": "rule", "ground_truth": task.gold(row)},
        "messages": prompt + reply,
        "prompt_variants_json": json.dumps(variants),
        "extra_info": {
            "split": split,
            "index": index,
            "family": "default",
            "reference_solution": solution,
            "category": problem.category,
            "question": row["question"] if isinstance(row.get("question"), str) else None,
            "columns_json": json.dumps(columns, default=str),
        },
    }


def _without_images(messages: list[Message]) -> list[Message]:
    """Their marks stay, as verl has them."""
    return [{key: value for key, value in m.items() if key != "images"} for m in messages]


class VerlForm(RewardForm):
    description = "verl's arguments"
    telling_names = ("solution_str",)

    def values(self, inputs: Sequence[RewardInput]) -> dict[str, Any]:
        return _arguments(inputs[0])

    def read(self, result: Any) -> Any:
        """verl trains on `score` alone, and only logs the other keys of a dict."""
        if not isinstance(result, Mapping):
            return result[0] if isinstance(result, tuple | list) and result else result
        if "score" not in result:
            raise GradingError(f"{self.spec} is written for verl, so its dict must have `score`.")
        correct = {"correct": result["acc"]} if as_float(result.get("acc")) in (0, 1) else {}
        return {None: result["score"], "feedback": result.get("feedback"), **correct}


class VerlBatchForm(VerlForm):
    description = "verl's arguments for a whole group"
    takes_group = True
    telling_names = ("solution_strs",)

    def values(self, inputs: Sequence[RewardInput]) -> dict[str, Any]:
        rows = [*map(_arguments, inputs)]
        return {f"{name}s": [row[name] for row in rows] for name in rows[0]}


def _arguments(input: RewardInput) -> dict[str, Any]:
    return {
        "data_source": input.data_source,
        "solution_str": input.continuation,
        "ground_truth": input.gold,
        "extra_info": input.row.get("extra_info") or dict(input.row),
    }
