"""A function as the JSON schema that chat templates take."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter
from transformers.utils import chat_template_utils
from transformers.utils.versions import require_version

from ramet.errors import UsageError


def require_response_parsing() -> None:
    try:
        require_version("transformers>=5.24")  # Earlier ones misread several formats of calls.
    except ImportError:
        raise UsageError("Tools need transformers 5.24 or later. Upgrade it.") from None


def tool_schema(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    """transformers' own. Unlike that, it takes a function without type hints or a docstring."""
    require_response_parsing()
    with suppress(Exception):
        schema = chat_template_utils.get_json_schema(function)
        return {**schema, "function": {**schema["function"], "name": name}}
    every = inspect.signature(function).parameters.values()
    named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    parameters = {
        "type": "object",
        "properties": {p.name: _type_schema(function, p.name) for p in named},
        "required": [p.name for p in named if p.default is p.empty],
    }
    description = inspect.getdoc(getattr(function, "func", function)) or ""
    described = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": described}


def _type_schema(function: Callable[..., Any], name: str) -> dict[str, Any]:
    """Empty if the parameter has no type that JSON has."""
    with suppress(Exception):
        hint = inspect.signature(function, eval_str=True).parameters[name].annotation
        return TypeAdapter(hint).json_schema()
    return {}
