"""A function as the JSON schema that chat templates take."""

import inspect
from collections.abc import Callable
from typing import Any

from transformers.utils import chat_template_utils

_TYPES = {"int": "integer", "float": "number", "str": "string", "bool": "boolean"}


def tool_schema(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    """transformers' own, if the function has the type hints and Google-style docstring it needs."""
    try:
        schema: dict[str, Any] = chat_template_utils.get_json_schema(function)
        return {**schema, "function": {**schema["function"], "name": name}}
    except (
        chat_template_utils.DocstringParsingException,
        chat_template_utils.TypeHintParsingException,
        AttributeError,
        TypeError,
    ):
        pass
    every = inspect.signature(function).parameters.values()
    named = [own for own in every if own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD)]
    types = {
        own.name: _TYPES.get(getattr(own.annotation, "__name__", own.annotation)) for own in named
    }
    parameters = {
        "type": "object",
        "properties": {key: {"type": kind} if kind else {} for key, kind in types.items()},
        "required": [own.name for own in named if own.default is own.empty],
    }
    description = inspect.getdoc(getattr(function, "func", function)) or ""
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }
