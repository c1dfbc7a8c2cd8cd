"""OpenAI's requests, answers and errors, to and from messages as chat templates take them."""

import json
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ramet.config.fields import OneOrMore
from ramet.pictures import pictures_of
from ramet.tasks.cells import as_messages, thinking_of
from ramet.tasks.parts import is_image_part
from ramet.types import Message

IGNORED = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention"),
)
"""Parameters that have no bearing on what is sampled."""
MOST_PICTURES = 256
NEUTRAL: dict[str, Any] = {
    "n": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
    "logprobs": False,
    "top_logprobs": 0,
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "tool_choice": "auto",
}
"""Parameters that are accepted only at the value with which they change nothing."""


class ApiError(Exception):
    """Goes to the caller in OpenAI's form."""

    def __init__(
        self, message: str, code: str, param: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.code, self.param, self.status = code, param, status

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


def _messages(value: Any) -> list[Message]:
    contents = (
        (m.get("content") for m in value if isinstance(m, dict)) if isinstance(value, list) else ()
    )
    parts = (part for content in contents if isinstance(content, list) for part in content)
    if sum(map(is_image_part, parts)) > MOST_PICTURES:
        raise ValueError(f"they may have at most {MOST_PICTURES} pictures")
    messages = as_messages(value) if isinstance(value, list) else None
    if not messages or all(message["role"] != "user" for message in messages):
        raise ValueError("they should be a list with a message from the user")
    messages = [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]
    if other := {m["role"] for m in messages} - {"system", "user", "assistant", "tool"}:
        raise ValueError(f"there is no role {other.pop()!r:.40}")
    if not all(pictures_of(messages)):
        raise ValueError("a picture should be given whole, as a data: URL")
    return _with_results_in_order(messages)


def _with_results_in_order(messages: list[Message]) -> list[Message]:
    """Most templates show no ids, so only its place says which call a result answers."""
    ordered: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        members = list(run)
        calls = ordered[-1].get("tool_calls", ()) if is_result and ordered else ()
        places = {str(call.get("id")): place for place, call in enumerate(calls)}
        ordered += sorted(members, key=lambda m: places.get(m.get("tool_call_id", ""), len(places)))
    return ordered


def _with_content(value: Any) -> Any:
    """An assistant's message may have null for its text, and so may have nothing at all."""
    if not isinstance(value, list):
        return value
    is_blank = (isinstance(m, dict) and m.get("content") is None for m in value)
    return [{**m, "content": ""} if blank else m for m, blank in zip(value, is_blank, strict=True)]


def _schema(tool: Any) -> dict[str, Any]:
    """`strict` is dropped. Nothing constrains what the model writes."""
    function = tool.get("function") if isinstance(tool, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError("each should be of the type `function`, and have a name")
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    if not (isinstance(parameters, dict) and isinstance(parameters.get("properties", {}), dict)):
        raise ValueError("a function's `parameters` should be a JSON schema")
    described = {"name": function["name"], "description": function.get("description") or ""}
    return {"type": "function", "function": {**described, "parameters": parameters}}


class ChatRequest(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    messages: Annotated[list[Message], BeforeValidator(_messages), BeforeValidator(_with_content)]
    model: str = ""
    tools: list[Annotated[dict[str, Any], BeforeValidator(_schema)]] = []
    parallel_tool_calls: bool = True
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], Field(max_length=16), OneOrMore] = []
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: int | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    stream: bool = False
    stream_options: dict[str, Any] = {}


def read_request(body: bytes) -> ChatRequest:
    try:
        given = {name: value for name, value in json.loads(body).items() if value is not None}
        json.dumps(given, ensure_ascii=False).encode()  # No tokenizer takes half of a character.
    except (ValueError, AttributeError, RecursionError):
        raise ApiError("The body should be a JSON object in UTF-8.", "invalid_json") from None
    if given.get("tool_choice") == "none":
        given |= {"tool_choice": "auto", "tools": []}
    for name in given.keys() - ChatRequest.model_fields.keys() - {*IGNORED}:
        if name not in NEUTRAL or given[name] != NEUTRAL[name]:
            other = f" except as {json.dumps(NEUTRAL[name])}" if name in NEUTRAL else ""
            message = f"ramet does not support the parameter {name!r:.60}{other}. Leave it out."
            raise ApiError(message, "unsupported_parameter", name[:60])
    try:
        return ChatRequest.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        name, reason = str(first["loc"][0]), first["msg"].removeprefix("Value error, ")
        raise ApiError(f"`{name}` is not valid: {reason}.", "invalid_value", name) from None


@dataclass(frozen=True, slots=True)
class Answer:
    """The model's reply to one request."""

    message: Message
    """In transformers' form, in which a call's arguments are an object."""
    truncated: bool
    prompt_tokens: int
    completion_tokens: int


def completion_body(answer: Answer, model: str) -> dict[str, Any]:
    given = answer.message
    message: dict[str, Any] = {"role": "assistant", "content": given["content"], "refusal": None}
    if thought := thinking_of(given):
        message["reasoning_content"] = thought
    if calls := [*map(_call_body, given.get("tool_calls", ()))]:
        message |= {"tool_calls": calls, "content": given["content"] or None}
    reason = "length" if answer.truncated else "tool_calls" if calls else "stop"
    read, written = answer.prompt_tokens, answer.completion_tokens
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": reason}],
        "usage": {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
        },
    }


def _call_body(call: Message) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    function = {"name": call["function"]["name"], "arguments": arguments}
    return {"id": call["id"], "type": "function", "function": function}


def stream_events(completion: dict[str, Any], *, with_usage: bool) -> Iterator[str]:
    """A whole completion as server-sent events."""
    [choice] = completion["choices"]
    delta = dict(choice["message"])
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
    ]
    if with_usage:
        chunks.append({"choices": [], "usage": completion["usage"]})
    shared = {name: completion[name] for name in ("id", "created", "model")}
    for chunk in chunks:
        yield f"data: {json.dumps({**shared, 'object': 'chat.completion.chunk', **chunk})}\n\n"
    yield "data: [DONE]\n\n"
