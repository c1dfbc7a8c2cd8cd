"""What makes two responses alike, for the diversity metrics: the task's rule or the user's own."""

import json
from collections.abc import Collection

from ramet.errors import UsageError
from ramet.tasks.base import Task, text_signature
from ramet.types import Row
from ramet.utils.user_code import load_function


class Signatures:
    def __init__(self, spec: str = "auto") -> None:
        self._spec = spec
        self.is_users = spec != "auto"
        self._own = load_function(spec, "eval.signature") if self.is_users else None

    def of(self, task: Task | None, response: str, row: Row) -> str | None:
        if self._own is not None:
            found = self._own(response, dict(row))
        else:
            found = text_signature(response) if task is None else task.signature(response, row)
        if found is None or isinstance(found, str):
            return found or None
        if isinstance(found, Collection) and not len(found):
            return None
        try:
            return json.dumps(found, sort_keys=True, default=sorted)
        except (TypeError, ValueError):
            raise UsageError(
                f"A response's signature is {found!r:.100}. Return text, a number, a tuple or set "
                "of those, or None for no cluster."
            ) from None
