"""An agent's access to the model. It records each call as a turn, with the very tokens of it."""

from collections.abc import Generator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, TypeVar

from ramet.config.run import RolloutConfig
from ramet.inference.base import NOTHING_WRITTEN, SamplingParams
from ramet.models.attention import common_prefix
from ramet.rollout.renderer import Renderer
from ramet.types import Completion, Problem, Prompt, Tokens, Turn

T = TypeVar("T")
Play = Generator[tuple[Tokens, SamplingParams] | Future[Any], Any, T]
"""Yields a request for the engine, and is sent its completion, or yields a future to wait for."""
OBSERVATION_TOKENS = 48
"""What an engine should expect of an observation, with the template's text around it."""


class ModelClient:
    """The model, as one rollout sees it. `params.max_tokens` is for all of its turns together."""

    def __init__(self, renderer: Renderer, params: SamplingParams, limits: RolloutConfig) -> None:
        self._renderer, self._params, self.limits = renderer, params, limits
        self.turns: list[Turn] = []
        self._sequence: Tokens = ()
        """What the last turn read and wrote, but for its last token, which is only predicted."""

    def complete(self, problem: Problem, prompt: Prompt) -> Play[Completion]:
        """A reply that may use all the tokens, as the only turn does."""
        return self._sample(problem, prompt, self._params)

    def take_turn(
        self, problem: Problem, prompt: Prompt, limit: int = 0, stop: Sequence[str] = ()
    ) -> Play[Completion]:
        """One of several replies. Call it only while there are `tokens_left`.

        The caller may add a `limit` on its tokens, and texts at which it stops.
        """
        tokens, tokens_left = prompt.token_ids, self.tokens_left(prompt)
        # A group's turns share as much of their first prompt as the template has left alone.
        shared = max(1, common_prefix(tokens, self.turns[0].input if self.turns else tokens))
        turns_left = self.limits.max_turns - len(self.turns) - 1
        max_tokens = min(filter(None, [tokens_left, self.limits.max_turn_tokens, limit]))
        later_sampled = min(tokens_left - max_tokens, turns_left * max_tokens)
        params = replace(
            self._params,
            max_tokens=max_tokens,
            stop=tuple(stop),
            seed=(*self._params.seed, len(self.turns)),
            history=tokens[shared:],
            later_tokens=later_sampled + min(turns_left, 8) * OBSERVATION_TOKENS,
        )
        return self._sample(problem, prompt, params)

    def tokens_left(self, prompt: Prompt) -> int:
        """How many the next reply may have, within rollout.max_tokens and the model's context."""
        left = self._params.max_tokens - sum(len(t.completion.token_ids) for t in self.turns)
        context = self._renderer.chat.info.context
        return min(left, context - len(prompt.token_ids)) if context else left

    def record(self, prompt: Prompt, completion: Completion) -> None:
        """Adds a turn. A demonstration calls this itself, with a reply that was not sampled."""
        context, known = prompt.token_ids, len(self._sequence)
        extends = bool(self.turns) and context[:known] == self._sequence
        self.turns.append(Turn(context[known:] if extends else context, completion, extends))
        self._sequence = context + completion.token_ids[:-1]

    def reward_turn(self, reward: float) -> None:
        self.turns[-1] = replace(self.turns[-1], reward=reward)

    def _sample(self, problem: Problem, prompt: Prompt, params: SamplingParams) -> Play[Completion]:
        """The engine also stops at a stop text inside thinking, and is then told to go on."""
        shared = prompt.token_ids[: len(prompt.token_ids) - len(params.history)]
        stop, reply = self._renderer.stop_texts(problem, prompt) + params.stop, NOTHING_WRITTEN
        while reply.truncated and len(reply.token_ids) < params.max_tokens:
            reply = yield shared, replace(params, stop=stop, written=reply)
            ended = self._renderer.ends(problem, prompt, reply.token_ids, params.stop)
            reply = replace(reply, truncated=not ended)
        self.record(prompt, reply)
        return reply
