"""An episode's messages, and the tokens that the model reads and writes in it.

A turn's context is the tokens that were read and sampled so far, and then the chat template's own
text up to the next reply. Sampled tokens are never decoded and encoded again, unless the template
rewrites an earlier turn, as by stripping its thinking. A new sequence then starts, so that every
turn is trained in the context that it was sampled in.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace

from ramet.environments.tools import ToolCall
from ramet.pictures import pictures_of
from ramet.rollout.message_format import MalformedCallError, with_texts
from ramet.rollout.renderer import Renderer
from ramet.tasks.parsing import THINKING
from ramet.tasks.prompts import build_messages
from ramet.types import BREAK, Message, Problem, Tokens, Trajectory


class Conversation:
    """Give it a reply with `add_reply`, and then what answers it with `add_answers`.

    Its lists are replaced and never changed, so a shallow copy can go on in another way.
    """

    def __init__(self, renderer: Renderer, problem: Problem, family: str) -> None:
        self._renderer, self._chat, self.problem = renderer, renderer.chat, problem
        self._messages = build_messages(renderer.tasks[problem.kind], problem, family)
        self._opening = len(self._messages)
        self._shown = renderer.for_template(self._messages)
        """The messages as the chat template is given them."""
        self.prompt = renderer.prompt(problem, family)
        """What the model reads before its next reply."""
        self._text = self._render()
        self._observation_tokens = 0
        self._sampled: Tokens = ()
        self.reply = ""

    def added_to(self, trajectory: Trajectory) -> Trajectory:
        """The trajectory, with the messages and the last reply of this conversation."""
        messages = with_texts(lambda text: text.replace(BREAK, ""), self._messages)
        return replace(
            trajectory,
            response=self.reply,
            messages=tuple(messages),
            num_prompt_messages=self._opening,
            num_observation_tokens=self._observation_tokens,
        )

    def last_message(self) -> Message:
        return self._messages[-1]

    def add_reply(self, sampled: Tokens, message: Message | None = None) -> list[ToolCall | str]:
        """Returns the reply's calls of tools, or why they cannot be read.

        A demonstration gives the `message` that its tokens were written from.
        """
        self._sampled, message_format = sampled, self._renderer.messages
        self.reply = self._chat.response(self.prompt, sampled)
        if self.prompt.plain:  # The frame writes the space after "Assistant:" itself.
            self.reply = self.reply.removeprefix(" ")
        errors = []
        if message is None and message_format.templates:
            try:
                message = message_format.parse(self.reply)
            except MalformedCallError as error:
                errors.append(str(error))
        self._messages = [*self._messages, message or {"role": "assistant", "content": self.reply}]
        functions = (call["function"] for call in self._messages[-1].get("tool_calls", ()))
        calls = [ToolCall(**deepcopy(function)) for function in functions]
        return [*calls, *errors] if message_format.schemas else []

    def add_answers(self, answers: Sequence[Message]) -> None:
        """The results of the reply's calls, or one user message. Their text stays text."""
        chat, appended = self._chat, self._renderer.appended(self.problem)
        safe = [{**m, "content": chat.content_as_text(m)} for m in answers]
        turn = self._renderer.messages.turn(self.reply, self._messages[-1], safe)
        self._shown = [*self._shown, *turn]
        self._messages = [*self._messages, *map(self._renderer.messages.as_text, answers)]
        self._observation_tokens += sum(len(chat.encode(m["content"])) for m in safe)
        if processor := chat.info.processor:
            self._observation_tokens += sum(map(processor.num_tokens, pictures_of(safe)))
        before, self._text = self._text, self._render()
        kept = chat.without_end(self._sampled)  # The template closes the turn.
        bridge = self._after_reply(before, kept)
        if bridge is None:
            tokens = chat.encode(self._text, pictures_of(self._shown))
        else:
            tokens = self.prompt.token_ids + kept + chat.encode(BREAK + bridge, pictures_of(turn))
        self.prompt = chat.prompt_of(self._text, tokens, appended)

    def _render(self) -> str:
        chat = self._chat
        text = chat.frame.render(chat.info.tokenizer, self._shown)
        return text + self._renderer.appended(self.problem)

    def _after_reply(self, before: str, sampled: Tokens) -> str | None:
        """The template's text after the last reply. None if it has rewritten what came before."""
        if not self._text.startswith(before):
            return None
        rest = self._text[len(before) :]
        written = self._chat.decode_after(self.prompt, sampled)
        end = self._chat.find_turn_end(rest)
        if end is None or self._chat.frame.name != "chat":
            if self.prompt.plain and not written.startswith(" "):
                rest = rest.removeprefix(" ")
            return rest[len(written) :] if rest.startswith(written) else None
        # It may have trimmed the reply, or written a call with other spaces. That changes nothing.
        shown = rest[:end].replace(BREAK, "")
        is_stripped = any(mark in written and mark not in shown for mark in THINKING.values())
        return None if is_stripped else rest[end:]
