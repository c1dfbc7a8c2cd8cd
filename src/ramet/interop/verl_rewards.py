"""Reward functions that were written for verl."""

from collections.abc import Mapping, Sequence
from typing import Any

from ramet.errors import GradingError
from ramet.execution.forms import RewardForm, RewardInput
from ramet.execution.user_code import as_float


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
