"""A run's training rollouts, or a random sample of them, as the data that the page browses."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ramet.metrics.rollouts import split_groups
from ramet.report.responses import pictures_in, without_middle
from ramet.report.written import passages
from ramet.runs.folder import RunFolder
from ramet.types import Row

MOST_STEPS = 100
CHARACTERS = 3_000_000
"""For all the steps together. Each step's last response may go beyond its part of this."""
FIGURES_CHARACTERS = 30
"""About what a response's reward, advantage and verdict take."""
LONGEST_PASSAGE = 20_000
LONGEST_PROMPT = 2_000


@dataclass(frozen=True, slots=True)
class TrainingSample:
    steps: list[dict[str, Any]]
    num_run_steps: int
    num_shortened: int
    """How many responses lack the middle of something that the model wrote."""

    @property
    def num_responses(self) -> int:
        return sum(len(group["responses"]) for step in self.steps for group in step["groups"])

    @property
    def has_whole_steps(self) -> bool:
        return self.num_responses == sum(step["total"] for step in self.steps)

    @property
    def is_whole(self) -> bool:
        return self.has_whole_steps and len(self.steps) == self.num_run_steps


def sample_training(folder: RunFolder) -> TrainingSample | None:
    """Evenly spaced steps with the first and the last, so that a long run costs no more."""
    saved = folder.rollout_steps("train")
    spacing = max(1, (len(saved) - 1) / (MOST_STEPS - 1))
    chosen = [saved[round(index * spacing)] for index in range(min(len(saved), MOST_STEPS))]
    steps, num_shortened = [], 0
    for step in chosen:
        if rows := folder.rollouts(f"train-{step}"):
            groups = _sample_groups(rows, CHARACTERS // len(chosen), random.Random(step))
            steps.append({"step": step, "total": len(rows), "groups": [*map(_group, groups)]})
            num_shortened += sum(_is_shortened(row) for group in groups for row in group)
    return TrainingSample(steps, len(saved), num_shortened) if steps else None


def _sample_groups(rows: Sequence[Row], characters: int, rng: random.Random) -> list[list[Row]]:
    """At random, since the order of a file can follow the task, or how soon a group ended."""
    groups = split_groups(rows)
    kept: dict[int, list[Row]] = {}
    for index in rng.sample(range(len(groups)), len(groups)):
        if characters <= 0:
            break
        kept[index] = []
        for row in groups[index]:
            kept[index].append(row)
            characters -= FIGURES_CHARACTERS + sum(map(len, _texts(row)))
            if characters <= 0:
                break
        characters -= min(len(groups[index][0]["prompt"]), LONGEST_PROMPT)
    return [kept[index] for index in sorted(kept)]


def _group(rows: Sequence[Row]) -> dict[str, Any]:
    gold = rows[0].get("ground_truth")
    return {
        "problem": rows[0]["problem"],
        "prompt": _shortened(rows[0]["prompt"], LONGEST_PROMPT),
        **({"pictures": pictures} if (pictures := pictures_in(rows)) else {}),
        "gold": "" if gold is None else _shortened(str(gold), LONGEST_PROMPT),
        "responses": [
            [_rounded(row["reward"]), _rounded(row["advantage"]), row["correct"], *_texts(row)]
            for row in rows
        ],
    }


def _texts(row: Row) -> list[str]:
    """Those at odd places are the model's, and the others are what came between them."""
    texts = [""]
    for passage in passages(row):
        text = _shortened(passage.text, LONGEST_PASSAGE)
        if passage.is_written:
            texts += [text, ""]
        else:
            texts[-1] += text
    return texts if texts[-1] else texts[:-1]


def _is_shortened(row: Row) -> bool:
    return any(each.is_written and len(each.text) > LONGEST_PASSAGE for each in passages(row))


def _shortened(text: str, characters: int) -> str:
    return text if len(text) <= characters else without_middle(text, characters // 2)


def _rounded(value: float | None) -> float | None:
    return float(f"{value:.4g}") if value is not None and math.isfinite(value) else None
