"""A task in one model's tokens: its prompts, its reference replies and the end of a response."""

import logging
from collections.abc import Sequence

from ramet.errors import UsageError
from ramet.model.chat import Chat
from ramet.model.files import ModelCard
from ramet.model.frames import choose_frame
from ramet.records import Example, Problem, Prompt
from ramet.tasks.questions import question, reply_prefix
from ramet.tasks.task import Task
from ramet.tasks.thinking import after_thinking

log = logging.getLogger(__name__)

FRAME_NOTES = {
    "chat": "the model's chat template",
    "plain": "a plain User/Assistant frame, as for a base model",
    "raw": "no frame",
}


class Dialogue:
    def __init__(self, task: Task, card: ModelCard) -> None:
        config = task.config
        frame = choose_frame(card, config.frame, config.template_args)
        self.task = task
        self.chat = Chat(card, frame, reply_prefix(task), forced=config.reply_prefix != "auto")
        log.info("Prompts use %s (task.frame = %s).", FRAME_NOTES[frame.name], frame.name)

    def prompt(self, problem: Problem) -> Prompt:
        asked = question(self.task, problem.row)
        return self.chat.prompt(asked.system, asked.text)

    def reference(self, problem: Problem) -> Example:
        solution = self.task.solution(problem.row)
        if solution is None:
            raise UsageError(
                f"The warm start needs a reference solution, and {problem.id} has none. "
                "Add solutions, or set warmstart.steps to 0."
            )
        example = self.chat.example(self.prompt(problem), solution)
        if not after_thinking(self.chat.response(Prompt("", example.prompt), example.completion)):
            raise UsageError(
                f"Replies start with {self.chat.prefill!r}, and the reference solution of "
                f"{problem.id} never closes it. Turn thinking off in task.template_args, or set "
                "warmstart.steps to 0."
            )
        self._check_fit(problem, len(example.prompt), len(example.completion), "its solution")
        return example

    def ends(self, tokens: Sequence[int]) -> bool:
        """Whether a response ends here: with its turn, or at the stop text outside thinking."""
        if self.chat.ends_turn(tokens):
            return True
        stop = self.task.stop
        if not stop:
            return False
        text = self.chat.text_so_far(tokens, containing=stop)
        return text is not None and stop in after_thinking(text)

    def check_lengths(self, problems: Sequence[Problem], max_tokens: int, setting: str) -> None:
        """Refuses a prompt that leaves no room for a whole response, before any is generated."""
        frame = len(self.chat.prompt("", "?").token_ids) + 64
        room = (self.chat.card.context or 0) - max_tokens - frame
        for problem in problems if self.chat.card.context else ():
            asked = question(self.task, problem.row)
            # A token is a byte or more, so most prompts need not be tokenised to be sure.
            if len((asked.system + asked.text).encode()) > room:
                self._check_fit(problem, len(self.prompt(problem).token_ids), max_tokens, setting)

    def _check_fit(self, problem: Problem, prompt: int, reply: int, what: str) -> None:
        context = self.chat.card.context
        if context and prompt + reply > context:
            raise UsageError(
                f"The prompt of {problem.id} has {prompt} tokens and {what} adds {reply}, but the "
                f"model reads {context} at most. Shorten one of them, or choose another model."
            )
