"""Whether a run uses its model's vision tower."""

import math
from collections.abc import Iterable, Mapping, Sequence
from heapq import nlargest
from typing import Any

from ramet.config import Config
from ramet.config.task import TaskConfig
from ramet.errors import UsageError, naming
from ramet.models.loading import ModelInfo, read_model_info
from ramet.models.processor import Processor
from ramet.pictures import map_pictures, problem_pictures
from ramet.rollout.demonstrations import COLUMN, COMPLETION_NAMES
from ramet.types import Problem, distinct

TOWER = "vision.tower"


def read_model(
    config: Config, problems: Iterable[Problem] | None, earlier: Mapping[str, Any] | None = None
) -> tuple[Config, ModelInfo]:
    """The settings with vision.tower settled, and the model as they then have it.

    `problems` are all that it will be asked, or None if those are not known. A run that is resumed
    has the tower that it had, by its `earlier` choices.
    """

    def read(tower: str) -> tuple[Config, ModelInfo]:
        settled = config.model_copy(
            update={"vision": config.vision.model_copy(update={"tower": tower})}
        )
        options: dict[str, Any] = {"tokenizer_name": config.tokenizer, "vision": settled.vision}
        return settled, read_model_info(config.model, trusted=config.trust_remote_code, **options)

    tower = config.vision.tower
    if tower == "auto" and "steps" in (earlier or {}):
        tower = (earlier or {}).get(TOWER, "off")
    pictured = next(filter(_has_pictures, problems or ()), None)
    if pictured and tower == "off":
        raise UsageError(
            f"{pictured.id} has a picture, and {TOWER} is off, or was when the model was trained. "
            "Set it to frozen or, if the problem does not need the picture, put its column in "
            "task.hidden."
        )
    may_have = problems is None or any(map(_may_show_pictures, config.task_configs().values()))
    if tower != "auto" or not (pictured or may_have):
        return read("off" if tower == "auto" else tower)
    try:
        return read("frozen")
    except UsageError as error:
        text_only = read("off")  # If it fails too, that is the cause to name.
        if pictured:
            raise UsageError(
                f"{pictured.id} has a picture. {error} If the problem does not need the picture, "
                "put its column in task.hidden."
            ) from None
        return text_only


def most_pictured(problems: Sequence[Problem], processor: Processor) -> tuple[list[Problem], int]:
    """Those with the most and the largest pictures, and the most pixels that the tower gets."""

    def area(problem: Problem) -> int:
        return sum(math.prod(picture.size) for picture in problem_pictures(problem))

    each = distinct(problems)
    found = [
        *nlargest(2, each, key=lambda p: len(problem_pictures(p))),
        *nlargest(4, each, key=area),
    ]
    pixels = 0
    for problem in found:
        with naming(problem.id):
            pixels = max(pixels, sum(map(processor.num_pixels, problem_pictures(problem))))
    return found, pixels


def _has_pictures(problem: Problem) -> bool:
    """In its prompt, or in the messages that sft would imitate."""
    imitated = [problem.row.get(name) for name in (COLUMN, *COMPLETION_NAMES)]
    listed = [cell for cell in imitated if isinstance(cell, list)]
    return bool(problem_pictures(problem)) or map_pictures(str, listed) is not listed


def _may_show_pictures(task: TaskConfig) -> bool:
    """ramet's own environments and tools, and those of TextArena and OpenEnv, show only text."""
    specs = [task.environment, task.agent, *task.tools]
    return any(":" in spec and not spec.startswith(("textarena:", "openenv:")) for spec in specs)
