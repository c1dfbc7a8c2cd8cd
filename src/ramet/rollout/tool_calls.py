"""How models write a call of a tool, and how it is read. Nothing that a model writes is run."""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ramet.environments.host import ToolCall
from ramet.tasks.parsing import after_thinking

Schemas = Sequence[Mapping[str, Any]]
_ARGUMENTS = re.compile('"(?:parameters|arguments)"')


@dataclass(frozen=True, slots=True)
class CallSyntax:
    """One family's way to write calls. `read` raises if what is between the marks is malformed."""

    opening: str
    closing: str
    read: Callable[[str, Schemas], list[ToolCall]]

    def parse(self, reply: str, schemas: Schemas) -> tuple[str, list[ToolCall | str]]:
        """The text before any calls, and each call or what is wrong with it. Thinking has none."""
        spoken = after_thinking(reply)
        # Without marks of its own, only its arguments tell a call from an answer in JSON.
        if self.opening not in spoken or not (self.closing or _ARGUMENTS.search(spoken)):
            return reply, []
        before, _, rest = spoken.partition(self.opening)
        calls: list[ToolCall | str] = []
        for body in rest.split(self.opening) if self.closing else [self.opening + rest]:
            inside, closed, _ = body.partition(self.closing) if self.closing else (body, "", "")
            try:
                if self.closing and not closed:
                    raise ValueError(f"it does not end with {self.closing}")
                read = self.read(inside.strip(), schemas)
                # An escape can spell half of a character, which no tokenizer takes.
                json.dumps([(own.name, own.arguments) for own in read], ensure_ascii=False).encode()
                calls += read
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
                calls.append(f"the call cannot be read: {error!s:.200}")
        return (reply[: reply.rindex(spoken)] + before).rstrip(), calls


def _read_json(text: str, schemas: Schemas) -> list[ToolCall]:
    call = json.loads(text)
    arguments = (
        call.get("arguments", call.get("parameters", {})) if isinstance(call, dict) else None
    )
    if not isinstance(arguments, dict) or not isinstance(call.get("name"), str):
        raise ValueError('it should be {"name": ..., "arguments": {...}}')
    return [ToolCall(call["name"], arguments)]


def _read_xml(text: str, schemas: Schemas) -> list[ToolCall]:
    """Every value is written as text, so the schema says which are not."""
    if not (match := re.fullmatch(r"(?s)<function=([^>]+)>(.*)</function>", text)):
        raise ValueError("it should be <function=NAME>...</function>")
    name, arguments = match[1], {}
    known = next((own["function"] for own in schemas if own["function"]["name"] == name), None)
    for part in match[2].split("<parameter=")[1:]:
        key, _, rest = part.partition(">")
        value, closed, _ = rest.partition("</parameter>")
        if not closed:
            raise ValueError("a parameter does not end with </parameter>")
        arguments[key] = value = value.removeprefix("\n").removesuffix("\n")
        if known and known["parameters"]["properties"].get(key, {}).get("type") != "string":
            with suppress(ValueError):
                arguments[key] = json.loads({"True": "true", "False": "false"}.get(value, value))
    return [ToolCall(name, arguments)]


def _read_python(text: str, schemas: Schemas) -> list[ToolCall]:
    """A list such as `[add(a=1, b=2)]`, whose values must be literals."""
    tree, calls = ast.parse(text, mode="eval").body, []
    for node in tree.elts if isinstance(tree, ast.List) and tree.elts else [tree]:
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)) or node.args:
            raise ValueError("it should be [name(argument=value)]")
        arguments = {str(own.arg): ast.literal_eval(own.value) for own in node.keywords}
        calls.append(ToolCall(node.func.id, json.loads(json.dumps(arguments))))
    return calls


def _read_gemma(text: str, schemas: Schemas) -> list[ToolCall]:
    """JSON without quotes around its keys, and with a special token for those around its texts."""
    if not (match := re.fullmatch(r"(?s)call:([^{]+)(\{.*\})", text)):
        raise ValueError("it should be call:NAME{...}")
    parts = match[2].split('<|"|>')
    parts[1::2] = map(json.dumps, parts[1::2])
    parts[::2] = (re.sub(r"([{,]\s*)(\w+):", r'\1"\2":', part) for part in parts[::2])
    return [ToolCall(match[1], json.loads("".join(parts)))]


JSON_IN_TAGS = CallSyntax("<tool_call>", "</tool_call>", _read_json)
SYNTAXES = (
    JSON_IN_TAGS,  # Qwen2.5, Qwen3, and ramet's own format.
    CallSyntax("<tool_call>", "</tool_call>", _read_xml),  # Qwen3.5 and Nemotron 3.
    CallSyntax("<|tool_call_start|>", "<|tool_call_end|>", _read_python),  # LFM2.5.
    CallSyntax("<|tool_call>", "<tool_call|>", _read_gemma),  # Gemma 4.
    CallSyntax('{"name"', "", _read_json),  # Llama 3.
)
