"""The agent of a conversation in which the model may call tools."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ramet.config.task import TaskConfig
from ramet.environments.tools import ToolCall, ToolResult
from ramet.errors import GradingError
from ramet.pictures import IMAGE
from ramet.rollout.agents.base import Agent, GroupState
from ramet.rollout.client import ModelClient, Play
from ramet.rollout.conversation import Conversation
from ramet.tasks.cells import content_text
from ramet.types import Completion, Message, Prompt, Trajectory
from ramet.utils.redact import hide_credentials

log = logging.getLogger(__name__)


class ToolAgent(Agent):
    """Answers each call with the tool's result, and ends at a reply that makes none."""

    def __init__(self, group: GroupState, client: ModelClient) -> None:
        super().__init__(group, client)
        self.outcome = Trajectory(messages=())
        """The rewards so far, and any failure."""
        self._conversation: Conversation | None = None
        self._counts: Counter[str] = Counter()

    @staticmethod
    def can_play(config: TaskConfig) -> bool:
        return bool(config.tools) and not config.environment

    def play(self) -> Play[Trajectory]:
        """A failure or a time-out of the user's code ends only this episode."""
        try:
            with self.environments.open(self.group.request.stream) as self._session:
                yield from self.converse()
        except TimeoutError:
            self.outcome = replace(self.outcome, timed_out=True)
        except GradingError as error:
            failure = hide_credentials(f"{error}\n{error.trace}".rstrip())
            self.outcome = replace(self.outcome, failure=failure)
        return self._trajectory()

    def converse(self) -> Play[None]:
        request = self.group.request
        self._conversation = Conversation(self.renderer, request.problem, request.family)
        self.group.prompt = self._conversation.prompt
        truncated = yield from self._take_turns(self._conversation)
        self.outcome = replace(self.outcome, truncated=truncated)

    def reply(self, prompt: Prompt) -> Play[Completion]:
        return self.client.take_turn(self.group.request.problem, prompt)

    def answer(self, reply: str, calls: Sequence[ToolCall | str]) -> Play[list[Message] | None]:
        """The messages that answer a reply. None ends the episode."""
        if not calls:
            return None
        results: list[ToolResult] = yield from self.ask("call", calls)
        self._counts["tool_calls"] += len(calls)
        self._counts["tool_errors"] += sum(result.failed for result in results)
        self.environments.record.add(results)
        return [
            {"role": "tool", "name": result.name, "content": result.content}
            | ({"images": [*result.pictures]} if result.pictures else {})
            for result in results
        ]

    def ask(self, *request: Any) -> Play[Any]:
        """The host's answer. If the wait has ended without one, this raises a `TimeoutError`."""
        future = self._session(request)
        yield future
        return future.result(timeout=0)

    def _take_turns(self, conversation: Conversation) -> Play[bool]:
        """Returns whether the episode was cut off."""
        for turns_left in reversed(range(self.client.limits.max_turns)):
            if (tokens_left := self.client.tokens_left(conversation.prompt)) <= 0:
                if self.client.turns:
                    return True
                context = self.renderer.chat.info.context
                raise GradingError(
                    f"Its first prompt fills the model's context of {context} tokens."
                )
            reply = yield from self.reply(conversation.prompt)
            calls = conversation.add_reply(reply.token_ids)
            if reply.truncated and len(reply.token_ids) >= tokens_left:
                return True
            if calls and not turns_left:  # No turn could read their results.
                break
            if (answers := (yield from self.answer(conversation.reply, calls))) is None:
                return reply.truncated and not self.environments.has_steps
            if turns_left:
                conversation.add_answers([*map(self._shortened, answers)])
        self._counts["out_of_turns"] = 1
        return False

    def _trajectory(self) -> Trajectory:
        problem, turns = self.group.request.problem, tuple(self.client.turns)
        names = ["tool_calls", "tool_errors"] if self.renderer.messages.schemas else []
        counts = {name: self._counts[name] for name in [*names, "out_of_turns", "cut_observations"]}
        played = replace(self.outcome, turns=turns, counts=counts)
        if self._conversation is None:
            return played
        played = self._conversation.added_to(played)
        if turns and self.renderer.tasks[problem.kind].traits.verbatim:
            last = turns[-1].completion.token_ids
            return replace(
                played, response=self.renderer.response(problem, self.group.prompt, last)
            )
        return played

    def _shortened(self, message: Message) -> Message:
        """A picture is never cut. The limit holds for each text between two."""
        if "images" not in message:
            return message | {"content": self._cut(message["content"])}
        texts = message["content"].split(IMAGE)
        return message | {"content": IMAGE.join(str(self._cut(text)) for text in texts)}

    def _cut(self, content: str | list[Any]) -> str | list[Any]:
        """Of a huge text, only the start has to be tokenised."""
        limit, chat = self.client.limits.max_observation_tokens, self.renderer.chat
        text = content_text(content)
        if len(text.encode(errors="replace")) <= limit:
            return content
        start = text[: 64 * limit]
        tokens = chat.encode(chat.as_text(start))
        if len(tokens) <= limit and start == text:
            return content
        self._counts["cut_observations"] += 1
        log.warning(
            "An observation is longer than rollout.max_observation_tokens, so the model is shown "
            "only its start. train/cut_observations counts those.",
            extra={"once": "cut observation"},
        )
        kept = chat.decode(tokens[:limit])
        return f"{kept}\n[{max(1, len(text) - len(kept))} more characters are left out.]"
