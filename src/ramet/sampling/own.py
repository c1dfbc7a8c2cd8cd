"""A user's own sampler, whose mistakes are explained."""

import json
import math
import operator
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from ramet.errors import UsageError, first_line
from ramet.records import Problem
from ramet.sampling.sampler import Outcome, Sampler
from ramet.usercode import guarded, load_object

SETTING = "curriculum.sampler"


class OwnSampler(Sampler):
    def __init__(self, spec: str, problems: Sequence[Problem], seed: int) -> None:
        kind = load_object(spec, SETTING)
        if not (isinstance(kind, type) and issubclass(kind, Sampler)):
            raise UsageError(f"{spec} is not a sampler. Make it a subclass of ramet.Sampler.")
        self._spec, self._size = spec, len(problems)
        rows, categories = [dict(p.row) for p in problems], [p.category for p in problems]
        self._own = guarded(kind, spec, SETTING)(rows, categories, seed)
        # Tried now, and not at the first checkpoint.
        self.load_state_dict(self.state_dict())

    def draw(self, count: int) -> list[int]:
        drawn = self._call("draw", count)
        try:
            indices = [operator.index(index) for index in drawn]
        except TypeError:
            indices = []
        if len(indices) != count or not all(0 <= index < self._size for index in indices):
            raise UsageError(
                f"{self._spec} drew {drawn!r:.100}. Return {count} whole numbers from 0 to "
                f"{self._size - 1}, which are places among the problems."
            )
        return indices

    def observe(self, outcomes: Sequence[Outcome]) -> None:
        self._call("observe", outcomes)

    def metrics(self) -> dict[str, float]:
        found = self._call("metrics")
        try:
            numbers = {str(name): float(value) for name, value in found.items()}
        except (AttributeError, TypeError, ValueError):
            raise UsageError(
                f"The metrics of {self._spec} are {found!r:.100}. Return a dict of numbers."
            ) from None
        return {name: value for name, value in numbers.items() if math.isfinite(value)}

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = self._call("state_dict")
        try:
            kept = json.loads(json.dumps(state))
        except (TypeError, ValueError) as error:
            kept = first_line(error)
        if kept != state:
            raise UsageError(
                f"The state of {self._spec} does not survive JSON ({kept!r:.100}). "
                "Use only numbers, text, None, lists, and dicts whose keys are text."
            )
        return deepcopy(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._call("load_state_dict", state)

    def _call(self, method: str, *arguments: Any) -> Any:
        return guarded(getattr(self._own, method), self._spec, SETTING)(*arguments)
