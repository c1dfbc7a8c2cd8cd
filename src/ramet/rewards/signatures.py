"""What makes two responses alike, for the diversity metrics."""

import json
from collections.abc import Collection

from ramet.errors import UsageError
from ramet.execution.user_code import load_object, wrap_user_errors
from ramet.tasks.base import Task, text_signature
from ramet.types import Row


class Signatures:
    """Gives a response its signature, by the task's rule or by the function in eval.signature."""

    def __init__(self, spec: str = "auto") -> None:
        self.is_users = spec != "auto"
        if self.is_users:
            setting = "eval.signature"
            self._function = wrap_user_errors(load_object(spec, setting), spec, setting)

    def of(self, task: Task | None, response: str, row: Row) -> str | None:
        if self.is_users:
            value = self._function(response, dict(row))
        else:
            value = text_signature(response) if task is None else task.signature(response, row)
        if value is None or isinstance(value, str):
            return value or None
        if isinstance(value, Collection) and not len(value):
            return None
        try:
            return json.dumps(value, sort_keys=True, default=sorted)
        except (TypeError, ValueError):
            raise UsageError(
                f"A response's signature is {value!r:.100}. Return text, a number, a tuple or set "
                "of those, or None for no cluster."
            ) from None
