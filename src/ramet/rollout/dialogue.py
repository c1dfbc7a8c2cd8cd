"""Answers the calls of one episode, whose caller sends its history back each time as text.

A call that repeats an earlier one and its reply, and adds more, goes on from that call's very
tokens. Any other, such as one with a summary in place of the history, begins a new sequence.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from ramet.endpoint.protocol import Answer, ApiError, ChatRequest
from ramet.errors import UsageError
from ramet.rollout.client import ModelClient, Play
from ramet.rollout.conversation import Conversation
from ramet.rollout.renderer import Renderer
from ramet.tasks.cells import thinking_of
from ramet.tasks.parsing import THINKING, after_thinking
from ramet.types import DEFAULT_FAMILY, NEW_SEQUENCE, Message, Problem, Trajectory

MOST_CHARACTERS_A_TOKEN = 32
"""A request that is longer than the context even at this rate is refused without tokenising."""


@dataclass(frozen=True, slots=True)
class Exchange:
    """A call and its reply."""

    gist: list[Any]
    """What a call that extends it starts with."""
    tools: list[Any]
    conversation: Conversation


class Dialogue:
    def __init__(
        self,
        renderer: Renderer,
        client: ModelClient,
        problem: Problem,
        family: str = DEFAULT_FAMILY,
    ) -> None:
        self._renderer, self._client = renderer, client
        self._problem, self._family = problem, family
        self._exchanges: list[Exchange] = []
        self.played = Trajectory(messages=())
        """The messages of all the calls so far, each once."""
        self.first: Conversation | None = None
        """As it was before the first reply."""
        self.num_tool_calls = 0

    def answer(self, request: ChatRequest) -> Play[Answer]:
        """Raises an ApiError if the model cannot read the request."""
        gist = [*map(_gist, request.messages)]
        conversation, added = self._conversation(request, gist)
        prompt = conversation.prompt
        self._check_room(len(prompt.token_ids))
        self.first = self.first or copy(conversation)
        limit = request.max_completion_tokens or request.max_tokens or 0
        reply = yield from self._client.take_turn(conversation.problem, prompt, limit, request.stop)
        conversation.add_reply(reply.token_ids)
        whole = _with_thinking_apart(conversation.last_message())
        message = _as_asked(whole, request, f"{len(self._exchanges):03}")
        self.num_tool_calls += len(message.get("tool_calls", ()))
        # Where a stop text was cut off, a history without it is another context.
        self._exchanges.append(Exchange([*gist, _gist(whole)], request.tools, conversation))
        self._log(conversation, added, request)
        if message["content"] != whole["content"]:
            self.played = replace(self.played, response=message["content"])
        return Answer(message, reply.truncated, len(prompt.token_ids), len(reply.token_ids))

    def _conversation(self, request: ChatRequest, gist: list[Any]) -> tuple[Conversation, int]:
        """With the number of messages that extend an earlier call. That is 0 for a new sequence."""
        size = sum(len(message["content"]) for message in request.messages)
        self._check_room(size // MOST_CHARACTERS_A_TOKEN)
        extended = [
            earlier
            for earlier in reversed(self._exchanges)
            if len(earlier.gist) < len(gist)
            and earlier.gist == gist[: len(earlier.gist)]
            and earlier.tools == request.tools
        ]
        try:
            if earlier := max(extended, key=lambda exchange: len(exchange.gist), default=None):
                conversation, answers = (
                    copy(earlier.conversation),
                    request.messages[len(earlier.gist) :],
                )
                conversation.add_answers(answers)
                return conversation, len(answers)
            renderer = self._renderer.with_tools(request.tools)
            problem = renderer.opened(self._problem, request.messages)
            return Conversation(renderer, problem, self._family), 0
        except UsageError as error:
            raise ApiError(str(error), "invalid_value", "messages") from None

    def _check_room(self, num_tokens: int) -> None:
        if (context := self._renderer.chat.info.context) and num_tokens >= context:
            raise ApiError(
                f"This model's maximum context length is {context} tokens. However, your messages "
                f"resulted in at least {num_tokens} tokens.",
                "context_length_exceeded",
                "messages",
            )

    def _log(self, conversation: Conversation, num_added: int, request: ChatRequest) -> None:
        latest, played = conversation.added_to(Trajectory()), self.played
        messages = latest.messages or ()
        if not played.messages:
            self.played = replace(latest, tools=tuple(request.tools))
            return
        if num_added:
            messages = messages[-num_added - 1 :]
        else:
            messages = ({**messages[0], NEW_SEQUENCE: True}, *messages[1:])
        self.played = replace(
            played,
            response=latest.response,
            messages=(*played.messages, *messages),
            num_observation_tokens=max(
                played.num_observation_tokens, latest.num_observation_tokens
            ),
        )


def _gist(message: Message) -> tuple[Any, ...]:
    """What stays the same when an agent strips a reply, drops its thinking or rewrites its JSON."""
    text = message["content"]
    calls = [call["function"] for call in message.get("tool_calls", ())]
    text = text.strip() if message["role"] == "assistant" else text
    return message["role"], text, calls, message.get("images")


def _with_thinking_apart(message: Message) -> Message:
    """For a reply that no response template has parsed."""
    text = message["content"]
    if thinking_of(message) or (content := after_thinking(text)) == text:
        return message
    thought = text.removesuffix(content)
    for mark in (*THINKING.values(), *THINKING):
        thought = thought.replace(mark, "")
    return {**message, "content": content.strip(), "reasoning_content": thought.strip()}


def _as_asked(message: Message, request: ChatRequest, number: str) -> Message:
    """The ids of calls are the same in every run, as some templates show them to the model."""
    calls: Sequence[Message] = message.get("tool_calls", ()) if request.tools else ()
    calls = calls if request.parallel_tool_calls else calls[:1]
    named = [{**call, "id": f"call{number}{index:02}"} for index, call in enumerate(calls)]
    text = message["content"]
    end = min((text.find(stop) for stop in request.stop if stop in text), default=len(text))
    return {**message, "content": text[:end], "tool_calls": named}
