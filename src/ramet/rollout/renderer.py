"""Problems in one model's tokens: their prompts, their reference replies, the end of a response."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import Any

from ramet.config.task import USERS_AGENT
from ramet.errors import UsageError, naming
from ramet.models.loading import ModelInfo
from ramet.models.tool_schema import require_response_parsing, tool_schema
from ramet.pictures import pictures_of
from ramet.rollout.chat_format import NEXT_TURN, NO_PICTURES, ChatFormat, choose_frame
from ramet.rollout.message_format import MalformedCallError, MessageFormat
from ramet.tasks.parsing import after_thinking
from ramet.tasks.prompts import around_question, build_messages, in_family, reply_prefix, with_hint
from ramet.tasks.registry import UNGRADED, Tasks
from ramet.types import DEFAULT_FAMILY, Example, Message, Problem, Prompt, Tokens, distinct

log = logging.getLogger(__name__)

FRAME_NOTES = {
    "chat": "the model's chat template",
    "plain": "a plain User/Assistant frame, as for a base model",
    "raw": "no frame",
}
MESSAGE_TOKENS = 64
"""More than any template adds to a message."""


class Renderer:
    """Turns a problem into a model's tokens, and says where a response to it ends."""

    def __init__(
        self, tasks: Tasks, info: ModelInfo, tools: Mapping[str, Callable[..., Any]] | None = None
    ) -> None:
        frame = choose_frame(info, tasks.config.frame, tasks.config.template_args)
        self.tasks = tasks
        schemas = [tool_schema(name, function) for name, function in (tools or {}).items()]
        self.messages = MessageFormat(ChatFormat(info, frame), schemas)
        self.chat = self.messages.chat
        self._with_tools = lru_cache(maxsize=64)(self._offering)
        log.info("Prompts use %s (task.frame = %s).", FRAME_NOTES[frame.name], frame.name)
        if tools:
            whose = "ramet's own" if self.messages.instructions else "the chat template's"
            log.info("The tools (%s) are called in %s format.", ", ".join(tools), whose)

    def with_tools(self, schemas: Sequence[Mapping[str, Any]]) -> "Renderer":
        """The same for the tools that a call of the endpoint offers."""
        return self._with_tools(json.dumps(schemas)) if schemas else self

    def _offering(self, schemas: str) -> "Renderer":
        require_response_parsing()
        renderer = copy(self)
        renderer.messages = MessageFormat(self.chat, json.loads(schemas))
        renderer.chat = renderer.messages.chat
        return renderer

    def opened(self, problem: Problem, messages: Sequence[Message]) -> Problem:
        """The problem as the user's agent puts it, without the task's wording, prefix and stop."""
        safe = []
        for message in messages:
            if message["role"] == "assistant":
                safe.append({**message, "content": self.chat.in_history(message["content"])})
            else:
                safe.append({**message, "content": self.chat.content_as_text(message)})
        row = {**problem.row, "system": ""}  # The agent has the row, and shows what it chooses.
        opened = replace(problem, row=row, kind=UNGRADED, form="opened", variants=None)
        return replace(opened, messages=tuple(safe), pictures=())

    def prompt(
        self, problem: Problem, family: str = DEFAULT_FAMILY, hint: str = "", *, lone: bool = False
    ) -> Prompt:
        """`hint` follows the question. With `lone`, no message comes before the question's."""
        messages = build_messages(self.tasks[problem.kind], problem, family)
        earlier, question, later = around_question(messages)
        asked = messages[len(earlier)]
        if self.tasks.config.has_episodes() or "images" in asked:  # It can quote outside text.
            hint = self.chat.as_text(hint)
        rendered = in_family(problem, family).form == "rendered"
        text = with_hint(question, hint, rendered=rendered)
        if rendered:
            return self.chat.rendered(text, asked.get("images", ()))
        messages = [*([] if lone else earlier), {**asked, "content": text}, *later]
        return self.chat.prompt(self.for_template(messages), self.appended(problem))

    def for_template(self, messages: list[Message]) -> list[Message]:
        """With the tools in the system prompt, unless the chat template shows them itself."""
        messages = self.messages.for_template(messages)
        if messages[0]["role"] == "system":
            return [{**messages[0], "content": self._system(messages[0]["content"])}, *messages[1:]]
        system = self._system("")
        return [{"role": "system", "content": system}, *messages] if system else messages

    def _system(self, text: str) -> str:
        return "\n\n".join(filter(None, [text, self.messages.instructions]))

    def standalone_template(self, problem: Problem) -> str:
        """A chat template that makes this problem's prompt from the user's message alone."""
        frame, tokenizer = self.chat.frame, self.chat.info.tokenizer
        if self.tasks.config.agent_name() == USERS_AGENT:
            problem = self.opened(problem, [])
        if self.tasks[problem.kind].traits.verbatim and frame.name == "raw":
            return str(tokenizer.get_chat_template()) if tokenizer.chat_template else ""
        if problem.form == "rendered":
            frame = choose_frame(self.chat.info, "raw", {})
            return frame.standalone("", "")
        return frame.standalone(self._system(self.tasks.config.system), self.appended(problem))

    def response(self, problem: Problem, prompt: Prompt, tokens: Tokens) -> str:
        if self.tasks[problem.kind].traits.verbatim:
            return self.chat.decode(tokens, skip_special_tokens=True)
        return self.chat.response(prompt, tokens)

    def message(self, problem: Problem, response: str) -> Message | None:
        """As in TRL, a tokenizer's own response template parses the reply to a conversation."""
        if problem.messages and self.messages.templates:
            with suppress(MalformedCallError):
                return self.messages.parse(response)
        return None

    def reference(
        self, problem: Problem, solution: str | None = None, family: str = DEFAULT_FAMILY
    ) -> Example:
        """The prompt and a solution as tokens. By default it is the task's solution."""
        solution = solution or self.tasks[problem.kind].solution(problem.row)
        if solution is None:
            raise UsageError(
                f"The warm start needs a reference solution, and {problem.id} has none. "
                "Add solutions, or set warmstart.steps to 0."
            )
        prompt = self.prompt(problem, family)
        example = self.chat.example(prompt, solution)
        if not after_thinking(self.chat.response(prompt, example.completion)):
            raise UsageError(
                f"Replies start with {prompt.prefill!r}, and the reference solution of "
                f"{problem.id} never closes it. Turn thinking off in task.template_args, or set "
                "warmstart.steps to 0."
            )
        sizes = len(example.prompt), len(example.completion)
        check_fit(self.chat.info, problem, *sizes, "its solution")
        return example

    def stop_texts(self, problem: Problem, prompt: Prompt) -> tuple[str, ...]:
        """Those at which a response may end. `ends` says whether it does."""
        texts = [self.tasks[problem.kind].stop, NEXT_TURN if prompt.plain else None]
        return tuple(filter(None, texts))

    def ends(
        self, problem: Problem, prompt: Prompt, tokens: Tokens, stop: Sequence[str] = ()
    ) -> bool:
        """Whether a response ends here: with its turn, or at a stop text outside thinking."""
        chat, task = self.chat, self.tasks[problem.kind]
        if tokens[-1] in chat.end_tokens or (prompt.plain and chat.just_wrote(tokens, NEXT_TURN)):
            return True
        return any(
            text in after_thinking(chat.response(prompt, tokens), task.traits.thinking)
            for text in filter(None, [task.stop, *stop])
            if chat.just_wrote(tokens, text)
        )

    def check_lengths(
        self,
        problems: Sequence[Problem],
        max_tokens: int,
        setting: str,
        families: Sequence[str] = (DEFAULT_FAMILY,),
        reader: ModelInfo | None = None,
    ) -> None:
        """Refuses a prompt that leaves the model, or `reader`, no room for a whole response."""
        info = reader or self.chat.info
        if info.context:
            for problem, size in self.longer_than(problems, info.context - max_tokens, families):
                check_fit(info, problem, size, max_tokens, setting)

    def longer_than(
        self, problems: Sequence[Problem], limit: int, families: Sequence[str]
    ) -> Iterator[tuple[Problem, int]]:
        """The problems whose prompt has more tokens in some family, with at least how many."""
        empty = self.chat.prompt(
            self.for_template([{"role": "user", "content": "?"}]), self.appended(problems[0])
        )
        for problem, family in product(distinct(problems), families):
            messages = build_messages(self.tasks[problem.kind], problem, family)
            texts = [message["content"] for message in messages]
            # A token is a byte or more, so most prompts need not be tokenised to be sure.
            most = len(empty.token_ids) + sum(len(text.encode()) + MESSAGE_TOKENS for text in texts)
            for picture in pictures_of(messages):
                if (processor := self.chat.info.processor) is None:
                    raise UsageError(NO_PICTURES)
                with naming(problem.id):
                    most += processor.most_tokens(picture)
            if most <= limit and all(m.keys() <= {"role", "content", "images"} for m in messages):
                continue
            # And of a huge one, the start is enough.
            start = max(limit, 1024) * 16
            size = len(self.chat.encode("".join(texts)[:start])) if most > 2 * start else 0
            if size <= limit:
                size = len(self.prompt(problem, family).token_ids)
            if size > limit:
                yield problem, size

    def appended(self, problem: Problem) -> str:
        """What follows the frame, as the start of every reply."""
        task = self.tasks[problem.kind]
        return self.chat.appended(reply_prefix(task), forced=task.config.reply_prefix != "auto")


def check_fit(info: ModelInfo, problem: Problem, prompt: int, reply: int, what: str) -> None:
    if info.context and prompt + reply > info.context:
        raise UsageError(
            f"The prompt of {problem.id} has {prompt} tokens or more and {what} adds {reply}, but "
            f"{info.name} reads {info.context} at most. Shorten one, choose another model, or "
            "leave out long prompts with rollout.max_prompt_tokens."
        )
