"""An episode's messages, and the tokens that the model reads and writes in it.

A turn's context is the tokens that were read and sampled so far, and then the chat template's own
text up to the next reply. Sampled tokens are never decoded and encoded again, unless the template
rewrites an earlier turn, as by stripping its thinking. A new sequence then starts, so that every
turn is trained in the context that it was sampled in.
"""

from collections.abc import Sequence
from dataclasses import replace

from ramet.environments.host import ToolCall
from ramet.rollout.chat_format import BREAK
from ramet.rollout.renderer import Renderer
from ramet.tasks.parsing import THINKING
from ramet.tasks.prompts import build_messages
from ramet.types import Message, Problem, Tokens, Trajectory


class Conversation:
    """Give it a reply with `add_reply`, and then what answers it with `add_answers`."""

    def __init__(self, renderer: Renderer, problem: Problem, family: str) -> None:
        self._renderer, self._chat, self._problem = renderer, renderer.chat, problem
        self._messages = build_messages(renderer.tasks[problem.kind], problem, family)
        self._opening = len(self._messages)
        self._shown = renderer.with_tools(list(self._messages))
        """The messages as the chat template is given them."""
        self.prompt = renderer.prompt(problem, family)
        """What the model reads before its next reply."""
        self._text = self._render()
        self._observation_tokens = 0
        self._sampled: Tokens = ()
        self.reply = ""

    def added_to(self, trajectory: Trajectory) -> Trajectory:
        """The trajectory, with the messages and the last reply of this conversation."""
        messages = tuple({**m, "content": m["content"].replace(BREAK, "")} for m in self._messages)
        return replace(
            trajectory,
            response=self.reply,
            messages=messages,
            num_prompt_messages=self._opening,
            num_observation_tokens=self._observation_tokens,
        )

    def add_reply(self, sampled: Tokens) -> list[ToolCall | str]:
        """Returns the reply's calls of tools, with the reason in place of a malformed one."""
        self._sampled, tools = sampled, self._renderer.tools
        self.reply = self._chat.response(self.prompt, sampled)
        if self.prompt.plain:  # The frame writes the space after "Assistant:" itself.
            self.reply = self.reply.removeprefix(" ")
        message, calls = {"role": "assistant", "content": self.reply}, list[ToolCall | str]()
        if tools:
            message, calls = tools.parse(self.reply)
        self._messages.append(message)
        return calls

    def add_answers(self, answers: Sequence[Message]) -> None:
        """The results of the reply's calls, or one user message. Their text stays text."""
        chat, tools = self._chat, self._renderer.tools
        reply, message = chat.without_turn_ends(self.reply), self._messages[-1]
        if reply != self.reply:
            message = {"role": "assistant", "content": reply}
        safe = [{**own, "content": chat.as_text(own["content"])} for own in answers]
        if tools and answers[0]["role"] == "tool":
            self._shown += tools.for_template(reply, message, safe)
        else:
            self._shown += [{"role": "assistant", "content": reply}, *safe]
        self._messages += safe
        self._observation_tokens += sum(len(chat.encode(own["content"])) for own in safe)
        before, self._text = self._text, self._render()
        kept = chat.without_end(self._sampled)  # The template closes the turn.
        bridge = self._after_reply(before, kept)
        if bridge is None:
            tokens = chat.encode(self._text)
        else:
            tokens = self.prompt.token_ids + kept + chat.encode(BREAK + bridge)
        self.prompt = replace(self.prompt, text=self._text.replace(BREAK, ""), token_ids=tokens)

    def _render(self) -> str:
        chat = self._chat
        text = chat.frame.render(chat.info.tokenizer, self._shown)
        return text + self._renderer.appended(self._problem)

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
        closings = (own for own in THINKING.values() if own in written)
        return None if any(own not in rest[:end] for own in closings) else rest[end:]
