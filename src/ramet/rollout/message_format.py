"""Messages with thinking, calls and results, as one model reads and writes them.

Its chat template writes them, and transformers parses them. Where the template has no way to, they
are text in ramet's own format: JSON in tags, and results as the user's message.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from ramet.errors import UsageError
from ramet.pictures import IMAGE, Picture, pictures_of
from ramet.rollout.chat_format import ChatFormat
from ramet.rollout.response_templates import (
    FORMATS,
    JSON_IN_TAGS,
    response_template,
    with_gemma_calls_as_json,
)
from ramet.tasks.cells import as_call, as_literal, thinking_of
from ramet.tasks.parsing import THINKING
from ramet.types import Message

Schema = Mapping[str, Any]
Exchange = tuple[Message, list[Message]]
"""A message, and the results of tools that follow it."""

INSTRUCTIONS = """\
You can use these tools:
{tools}
To use one, write this and end your reply:
<tool_call>
{{"name": NAME, "arguments": {{ARGUMENT: VALUE}}}}
</tool_call>"""
_SYSTEM_IN_QUESTION = (
    "{% if messages[0]['role'] == 'system' %}"
    "{% set text = messages[0]['content'] + '\\n\\n' + messages[1]['content'] %}"
    "{% set messages = [dict(messages[1], content=text)] + messages[2:] %}{% endif %}\n"
)
"""Goes before a chat template that has no place for the instructions in a system message."""
_QUESTION: Message = {"role": "user", "content": "Well?"}
_PROBE = as_call({"name": "probe", "arguments": {"text": "one, two: three", "count": 4}})
_TEXT, _THOUGHT, _RESULT = "wombat", "okapi", "quagga"
"""Words of a trial message, to look for in what a template makes of it."""


class MalformedCallError(ValueError):
    """Says, for the model to read, why its reply cannot be parsed."""


class _Trial(NamedTuple):
    """What a template makes of a trial message."""

    written: str
    after: str
    """All that follows its calls, once their results are added."""


class MessageFormat:
    """The chat template's own format, if it shows the tools and its calls can be parsed."""

    def __init__(self, chat: ChatFormat, schemas: Sequence[Schema] = ()) -> None:
        self.chat, self.schemas = chat, [*schemas]
        self._trial = cache(self._try)
        shipped = getattr(chat.info.tokenizer, "response_template", None)
        self.templates: list[Schema] = [shipped] if shipped and chat.frame.name == "chat" else []
        """Response templates. As in TRL, without tools there is at most the tokenizer's own."""
        self.instructions = ""
        """For the system prompt, where tools are called in ramet's own format."""
        if schemas and not self._adopt_templates_format():
            self.chat, self.templates = chat, [response_template(JSON_IN_TAGS, chat.think)]
            lines = (json.dumps(schema["function"], ensure_ascii=False) for schema in schemas)
            self.instructions = INSTRUCTIONS.format(tools="\n".join(lines))
            if _TEXT not in self._render([{"role": "system", "content": _TEXT}, _QUESTION]):
                frame = replace(chat.frame, template=_SYSTEM_IN_QUESTION + chat.frame.template)
                self.chat = ChatFormat(chat.info, frame)

    def _adopt_templates_format(self) -> bool:
        """Keeps the response templates that read back a call which the chat template writes."""
        without_tools, frame = self._render([_QUESTION]), self.chat.frame
        frame = replace(frame, arguments={**frame.arguments, "tools": self.schemas})
        with suppress(UsageError):
            self.chat = ChatFormat(self.chat.info, frame)
        if self._render([_QUESTION]) == without_tools or not self._shows(1):
            return False
        written = self.write({"role": "assistant", "content": "", "tool_calls": [_PROBE]})
        ours = (response_template(fields, self.chat.think) for fields in FORMATS.values())
        candidates, self.templates = [*self.templates, *ours], []
        for template in candidates:
            with suppress(MalformedCallError):
                if self._parse(written, template).get("tool_calls") == [_PROBE]:
                    self.templates.append(template)
        return bool(self.templates)

    def parse(self, reply: str) -> Message:
        """By the first of the `templates` that can, of which there must be one."""
        for template in self.templates[:-1]:
            with suppress(MalformedCallError):
                return self._parse(reply, template)
        return self._parse(reply, self.templates[-1])

    def _parse(self, reply: str, template: Schema) -> Message:
        try:
            message: Message = {"role": "assistant", "content": ""}
            message |= self.chat.info.tokenizer.parse_response(
                with_gemma_calls_as_json(reply), template, prefix="", tools=self.schemas
            )
            if "tool_calls" in message:
                options = template["fields"]["tool_calls"].get("content_args", {})
                is_text = options.keys() == {"tag_pattern"}
                calls = [self._typed(as_call(call), is_text) for call in message["tool_calls"]]
                # An escape can spell half of a character, which no tokenizer takes.
                json.dumps(calls, ensure_ascii=False).encode()
                message["tool_calls"] = calls
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            reason = error.__cause__ or "it is not written as the instructions say"
            raise MalformedCallError(f"the call cannot be read: {reason!s:.200}") from error
        return message

    def _typed(self, call: Message, is_text: bool) -> Message:
        """transformers leaves as text a Python literal, and any value whose type is not known.

        `is_text` is whether the format writes a number as it writes a text.
        """
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        tools = {schema["function"]["name"]: schema["function"] for schema in self.schemas}
        parameters = tools[name]["parameters"].get("properties", {}) if name in tools else {}
        for key, value in arguments.items():
            types = _json_types(parameters.get(key))
            if isinstance(value, str) and "string" not in types and (types or is_text):
                arguments[key] = json.loads(json.dumps(as_literal(value)))
        return call

    def write(self, message: Message) -> str:
        """An assistant's message as the model is to write it, without an end token."""
        if "tool_calls" in message and not self._shows(len(message["tool_calls"])):
            message = _with_calls_as_text(self._escaped(message))
        message = self._with_thinking_shown(message)
        content = self.chat.without_turn_ends(message["content"])
        is_text = "tool_calls" not in message and not thinking_of(message)
        if is_text and (self.chat.frame.name != "chat" or self.chat.has_marks(content)):
            return content
        return self.chat.written(self.for_template([{**message, "content": content}])[0])

    def end_of_calls(self) -> int | None:
        """The token with which the model hands over to its tools, if the template has one."""
        after = self._trial(1, False, False).after if self._shows(1) else ""
        return next((t for t in self.chat.encode(after) if t in self.chat.end_tokens), None)

    def for_template(self, messages: Sequence[Message]) -> list[Message]:
        """A conversation in a form of which the chat template shows every call and result."""
        shown = []
        for message, results in self.exchanges(messages):
            message, results = self._escaped(message), [*map(self._escaped, results)]
            if "tool_calls" in message and not self._shows(len(message["tool_calls"])):
                message = _with_calls_as_text(message)
            if results and "tool_calls" not in message and not self._shows(0):
                texts = (f"<tool_response>\n{m['content']}\n</tool_response>" for m in results)
                pictures = {"images": pictures_of(results)} if pictures_of(results) else {}
                results = [{"role": "user", "content": "\n".join(texts), **pictures}]
            if thought := thinking_of(message):  # Templates read it under either name.
                message = {**message, "reasoning_content": thought, "thinking": thought}
            shown += self._with_pictures_shown(_with_ids(message, results))
        return shown

    def _with_pictures_shown(self, exchange: list[Message]) -> list[Message]:
        """If the template has no place for the pictures of results, the user's message has them."""
        pictures = pictures_of(message for message in exchange if message["role"] == "tool")
        if not pictures or self._shows_pictures_of_results(pictures[0]):
            return exchange
        message, *results = exchange
        texts = ({**m, "content": m["content"].replace(IMAGE, ""), "images": []} for m in results)
        return [
            message,
            *texts,
            {"role": "user", "content": IMAGE * len(pictures), "images": pictures},
        ]

    def _shows_pictures_of_results(self, picture: Picture) -> bool:
        call = {"role": "assistant", "content": "", "tool_calls": [_PROBE]}
        result = {"role": "tool", "content": IMAGE, "images": [picture]}
        return self.chat.frame.image_token in self._render([_QUESTION, *_with_ids(call, [result])])

    def exchanges(self, messages: Sequence[Message]) -> list[Exchange]:
        """Where the template takes only one call in a message, each has a message of its own."""
        pairs: list[Exchange] = []
        for message in messages:
            if message["role"] == "tool" and pairs:
                pairs[-1][1].append(message)
            else:
                pairs.append((message, []))
        return [single for pair in pairs for single in self._split(*pair)]

    def _split(self, message: Message, results: list[Message]) -> list[Exchange]:
        calls = message.get("tool_calls")
        if not calls or not self._shows(1):
            return [(message, results)]
        thought = thinking_of(message)
        if thought and message["content"] and not self._shows(1, text=True, thinking=True):
            thought = f"{thought}\n{message['content']}"  # GPT-OSS's template takes only one.
            message = {**message, "content": "", "reasoning_content": thought}
        if self._shows(len(calls)):
            return [(message, results)]
        results = sorted(results, key=lambda m: m.get("tool_call_id") != calls[0].get("id"))
        rest = {"role": "assistant", "content": "", "tool_calls": calls[1:]}
        return [
            ({**message, "tool_calls": calls[:1]}, results[:1]),
            *self._split(rest, results[1:]),
        ]

    def turn(self, reply: str, message: Message, answers: list[Message]) -> list[Message]:
        """A reply that the model has just written and its answers, for the chat template."""
        as_text = {"role": "assistant", "content": self.chat.in_history(reply)}
        if "tool_calls" in message and self._shows(len(message["tool_calls"])):
            message = self._with_thinking_shown(message)
            # Gemma 4's template would put the text after the results, and end the turn there.
            is_late = _TEXT in self._trial(1, True, False).after
            content = "" if is_late else self.chat.without_turn_ends(message["content"])
            message = {**message, "content": content}
        elif answers[0]["role"] == "tool" and self._shows(1) and not self._shows(0):
            # A malformed call stands as this one, since the template would drop its error.
            message = {**as_text, "content": "", "tool_calls": [as_call({"name": "unknown"})]}
        else:
            message = as_text
        return self.for_template([message, *answers])

    def _with_thinking_shown(self, message: Message) -> Message:
        """Thinking is put before the content, if the template has no place for it."""
        thought, num_calls = thinking_of(message), min(len(message.get("tool_calls", ())), 1)
        if not thought or _THOUGHT in self._trial(num_calls, False, True).written:
            return message
        think = self.chat.think
        content = f"{think}\n{thought.strip()}\n{THINKING[think]}\n\n{message['content']}"
        return {**message, "content": content, "reasoning_content": "", "thinking": ""}

    def _escaped(self, message: Message) -> Message:
        """Results, arguments and thinking come from outside the template, and so stay text."""
        if message["role"] == "tool":
            return self.as_text(message)
        rest = {key: value for key, value in message.items() if key not in ("role", "content")}
        return {**message, **with_texts(self.chat.as_text, rest)}

    def as_text(self, message: Message) -> Message:
        safe = dict(with_texts(self.chat.as_text, message))
        return (
            safe | {"content": self.chat.content_as_text(message)} if "images" in message else safe
        )

    def _shows(self, num_calls: int, *, text: bool = False, thinking: bool = False) -> bool:
        """Whether the template shows so many calls in one message, and a result after them."""
        if self.instructions:  # The model is not told of the template's format.
            return False
        written, after = self._trial(min(num_calls, 2), text, thinking)
        return written.count("one, two") >= min(num_calls, 2) and _RESULT in after

    def _try(self, num_calls: int, text: bool, thinking: bool) -> _Trial:
        message: Message = {"role": "assistant", "content": _TEXT if text else ""}
        message |= {"tool_calls": [_PROBE] * num_calls} if num_calls else {}
        message |= {"reasoning_content": _THOUGHT, "thinking": _THOUGHT} if thinking else {}
        results = [{"role": "tool", "content": _RESULT}] * max(num_calls, 1)
        messages = [_QUESTION, *_with_ids(message, results)]
        after = re.split(r"Well\?|one, two", self._render(messages))[-1]
        return _Trial(self._render(messages[:2], ask=False), after)

    def _render(self, messages: list[Message], *, ask: bool = True) -> str:
        """Nothing, if the template refuses the messages."""
        with suppress(UsageError):
            return self.chat.frame.render(self.chat.info.tokenizer, messages, ask=ask)
        return ""


def _json_types(schema: Any) -> str:
    """A schema may also be a bare true or false."""
    if not isinstance(schema, dict):
        return ""
    choices = schema.get("anyOf")
    return (
        "".join(map(_json_types, choices))
        if isinstance(choices, list)
        else str(schema.get("type", ""))
    )


def _with_ids(message: Message, results: list[Message]) -> list[Message]:
    """Templates find a result's call by its id, of which Mistral's wants nine characters."""
    calls = [{"id": f"call{i:05}", **call} for i, call in enumerate(message.get("tool_calls", ()))]
    if not calls:
        return [message, *results]
    ids = [call["id"] for call in calls]
    named = []
    for place, result in enumerate(results):
        given = result.get("tool_call_id")
        call = calls[ids.index(given) if given in ids else min(place, len(calls) - 1)]
        named.append({**result, "name": call["function"]["name"], "tool_call_id": call["id"]})
    return [{**message, "tool_calls": calls}, *named]


def _with_calls_as_text(message: Message) -> Message:
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"])
    texts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**rest, "content": "\n".join(filter(None, texts))}


def with_texts(change: Callable[[str], str], value: Any) -> Any:
    """With each text inside the value changed."""
    if isinstance(value, dict):
        return {with_texts(change, k): with_texts(change, v) for k, v in value.items()}
    if isinstance(value, list):
        return [with_texts(change, item) for item in value]
    return change(value) if isinstance(value, str) else value
