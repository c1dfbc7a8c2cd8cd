"""How tools, calls and results are put to one model: as its template has them, or as ramet does."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from ramet.environments.host import ToolCall
from ramet.errors import UsageError
from ramet.rollout.chat_format import ChatFormat
from ramet.rollout.tool_calls import JSON_IN_TAGS, SYNTAXES, CallSyntax, Schemas
from ramet.types import Message

INSTRUCTIONS = """\
You can use these tools:
{tools}
To use one, write this and end your reply:
<tool_call>
{{"name": NAME, "arguments": {{ARGUMENT: VALUE}}}}
</tool_call>"""
_QUESTION: Message = {"role": "user", "content": "Well?"}
_PROBE = ToolCall("probe", {"text": "one, two: three", "other": "four"})


class ToolFormat:
    """ramet's own format, for any template: JSON in tags, and results as the user's message."""

    name = "ramet's own format"

    def __init__(self, schemas: Schemas, syntax: CallSyntax = JSON_IN_TAGS) -> None:
        self.schemas, self._syntax = schemas, syntax

    def system_text(self) -> str:
        """What is added to the system prompt."""
        lines = (json.dumps(own["function"], ensure_ascii=False) for own in self.schemas)
        return INSTRUCTIONS.format(tools="\n".join(lines))

    def parse(self, reply: str) -> tuple[Message, list[ToolCall | str]]:
        """The reply as a message, and its calls. One with a malformed call stays as it is."""
        content, calls = self._syntax.parse(reply, self.schemas)
        read = [call for call in calls if isinstance(call, ToolCall)]
        if not read or len(read) < len(calls):
            return {"role": "assistant", "content": reply}, calls
        return calling_message(content, read), calls

    def write(self, calls: Sequence[ToolCall]) -> str:
        """As the model is to write them."""
        texts = (
            json.dumps({"name": c.name, "arguments": c.arguments}, ensure_ascii=False)
            for c in calls
        )
        return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in texts)

    def for_template(self, reply: str, message: Message, results: list[Message]) -> list[Message]:
        """A reply and its tools' results, as the chat template is to be given them."""
        text = "\n".join(f"<tool_response>\n{own['content']}\n</tool_response>" for own in results)
        return [{"role": "assistant", "content": reply}, {"role": "user", "content": text}]


class TemplateToolFormat(ToolFormat):
    """The format that the model's chat template has, and that the model was trained in."""

    name = "the chat template's format"

    def __init__(self, schemas: Schemas, syntax: CallSyntax, chat: ChatFormat) -> None:
        super().__init__(schemas, syntax)
        self._chat = chat

    def system_text(self) -> str:
        return ""

    def write(self, calls: Sequence[ToolCall]) -> str:
        text = self._render([_QUESTION, calling_message("", calls)], ask=False)
        rest = text.rpartition(_QUESTION["content"])[2]
        rest = rest[max(rest.find(self._syntax.opening), 0) :]
        return rest[: self._chat.find_turn_end(rest)].rstrip()

    def for_template(self, reply: str, message: Message, results: list[Message]) -> list[Message]:
        """Some templates drop a result that follows no call, and some refuse a second call."""
        if "tool_calls" in message and self.shows([_QUESTION, message, *results]):
            return [message, *results]
        plain = {"role": "assistant", "content": reply}
        if self.shows([_QUESTION, plain, *results]):
            return [plain, *results]
        return [plain, {"role": "user", "content": "\n".join(own["content"] for own in results)}]

    def shows(self, messages: list[Message]) -> bool:
        """Whether the template takes these messages, and shows the last."""
        marked = [*messages[:-1], {**messages[-1], "content": "quagga"}]
        with suppress(UsageError):
            return "quagga" in self._render(marked, ask=True)
        return False

    def _render(self, messages: list[Message], *, ask: bool) -> str:
        return self._chat.frame.render(self._chat.info.tokenizer, messages, ask=ask)


def calling_message(content: str, calls: Sequence[ToolCall]) -> Message:
    """As transformers and TRL have it."""
    listed = [
        {"type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in calls
    ]
    return {"role": "assistant", "content": content, "tool_calls": listed}


def choose_tool_format(chat: ChatFormat, schemas: Schemas) -> tuple[ChatFormat, ToolFormat]:
    """The template's, if it shows the tools and a result, and writes a call that can be read."""
    frame = replace(chat.frame, arguments={**chat.frame.arguments, "tools": list(schemas)})
    result = {"role": "tool", "name": _PROBE.name, "content": ""}
    with suppress(UsageError):
        own, tokenizer = ChatFormat(chat.info, frame), chat.info.tokenizer
        if frame.render(tokenizer, [_QUESTION]) == chat.frame.render(tokenizer, [_QUESTION]):
            return chat, ToolFormat(schemas)
        for syntax in SYNTAXES:
            found = TemplateToolFormat(schemas, syntax, own)
            message, calls = found.parse(found.write([_PROBE]))
            if calls == [_PROBE] and found.shows([_QUESTION, message, result]):
                return own, found
    return chat, ToolFormat(schemas)
