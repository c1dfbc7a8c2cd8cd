"""The agent of an environment, which opens the conversation and answers each reply."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from ramet.config.task import TaskConfig
from ramet.environments.host import Start
from ramet.environments.tools import ToolCall
from ramet.errors import GradingError
from ramet.rollout.agents.tools import ToolAgent
from ramet.rollout.client import Play
from ramet.types import Message


class EnvironmentAgent(ToolAgent):
    """Gives the environment each reply that calls no tool, and credits the turn with its reward."""

    @staticmethod
    def can_play(config: TaskConfig) -> bool:
        return bool(config.environment)

    def converse(self) -> Play[None]:
        try:
            yield from self._reset()
            yield from super().converse()
        except GradingError:
            if self.environments.has_steps:  # It may hold something that the next episode needs.
                with suppress(Exception):
                    yield from self.ask("close")
            raise
        reward, instance = yield from self.ask("close")
        if not self.environments.has_steps:
            self.outcome = replace(self.outcome, reward=reward, environment=instance)

    def answer(self, reply: str, calls: Sequence[ToolCall | str]) -> Play[list[Message] | None]:
        if calls or self.outcome.reward is None:  # Only an `Environment` has steps.
            return (yield from super().answer(reply, calls))
        step, observation = yield from self.ask("step", reply)
        self.client.reward_turn(step.reward)
        total = self.outcome.reward + step.reward
        correct = self.outcome.correct if step.correct is None else step.correct
        self.outcome = replace(self.outcome, reward=total, correct=correct)
        return None if step.done else [observation]

    def _reset(self) -> Play[None]:
        group, as_text = self.group, self.renderer.chat.content_as_text
        problem = group.request.problem
        start: Start = yield from self.ask("reset", problem.row, self.seed())
        group.starts.append(start)
        start.check_like(group.starts[0], problem.id)
        if isinstance(start.opening, str):
            if len(group.starts) > 1:  # The group's first episode has added it.
                return
            addition = as_text({"content": start.opening, "images": start.pictures})
            pictures = (*problem.pictures, *start.pictures)
            problem = replace(problem, addition=addition, pictures=pictures)
        else:
            messages = tuple({**m, "content": as_text(m)} for m in start.opening)
            problem = replace(problem, messages=messages, form="opened", variants=None, pictures=())
            self.outcome = replace(self.outcome, reward=0.0)
        group.request = replace(group.request, problem=problem)
