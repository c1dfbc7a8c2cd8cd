"""The agent that stands in for the user's own, and answers its calls of the endpoint."""

import logging
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from ramet.endpoint.inbox import Call, Inbox
from ramet.endpoint.protocol import Answer, ApiError, ChatRequest
from ramet.errors import GradingError
from ramet.rewards.functions import read_verdict
from ramet.rewards.verdicts import AGENT
from ramet.rollout.agents.base import NO_PROMPT, Agent
from ramet.rollout.client import Play
from ramet.rollout.dialogue import Dialogue
from ramet.types import Trajectory, Verdict
from ramet.utils.redact import hide_credentials

log = logging.getLogger(__name__)

OUT_OF_TURNS, OUT_OF_TOKENS, FULL_CONTEXT = "max_turns", "max_tokens", "context_length_exceeded"
"""The codes of the errors that tell an agent of a limit."""
MOST_REFUSALS = 32
"""So many in a row end an episode, whose agent would otherwise try again for ever."""
SAMPLING = ("temperature", "top_p", "top_k", "min_p", "seed")


class UsersAgent(Agent):
    """Calls of one episode are answered one after another, in the order of their arrival."""

    def play(self) -> Play[Trajectory]:
        """A failure or a time-out of the user's code ends only this episode."""
        request, inbox = self.group.request, Inbox(remembers=True)
        self._dialogue = Dialogue(self.renderer, self.client, request.problem, request.family)
        self._refusals: list[ApiError] = []
        """Since the last call that was answered."""
        with self.environments.open_agent(request, self.seed(), inbox) as result:
            result.add_done_callback(lambda _: inbox.close())
            while not inbox.is_closed:
                yield (arrival := inbox.arrival())
                if not arrival.done():
                    return replace(self._trajectory(), timed_out=True)
                if call := inbox.take():
                    yield from self._serve(call)
                if len(self._refusals) >= MOST_REFUSALS:
                    return self._ended_by(f"The agent goes on calling. {self._refusals[-1]}")
            return self._finish(result)

    def _serve(self, call: Call) -> Play[None]:
        try:
            call.answer.set_result((yield from self._answer(call.request)))
            self._refusals.clear()
        except ApiError as error:
            self._refusals.append(error)
            call.answer.set_exception(error)
        finally:
            if not call.answer.done():
                call.answer.set_exception(ApiError("The run has stopped.", "stopped", status=410))

    def _answer(self, request: ChatRequest) -> Play[Answer]:
        if len(self.client.turns) >= (most := self.client.limits.max_turns):
            raise ApiError(f"The episode has had rollout.max_turns, {most} calls.", OUT_OF_TURNS)
        if self.client.tokens_left(NO_PROMPT) <= 0:
            raise ApiError("The episode has used up rollout.max_tokens.", OUT_OF_TOKENS)
        if given := [name for name in SAMPLING if getattr(request, name) is not None]:
            log.warning(
                f"The agent sets {' and '.join(given)}, but the run's own settings for sampling "
                "hold, since training counts on them.",
                extra={"once": "agent's sampling"},
            )
        answer = yield from self._dialogue.answer(request)
        if self.group.prompt is NO_PROMPT and self._dialogue.first:
            self.group.prompt = self._dialogue.first.prompt
        return answer

    def _finish(self, result: Future[Any]) -> Trajectory:
        played, tasks = self._trajectory(), self.renderer.tasks
        try:
            value = result.result(timeout=0)
            if not played.turns:
                raise GradingError("The agent made no call of the model that could be answered.")
            verdict = None if value is None else read_verdict(value, tasks.config.agent, AGENT)
        except GradingError as error:
            return self._ended_by(f"{error}\n{error.trace}".rstrip())
        is_alone = (
            tasks[self.group.request.problem.kind].traits.is_played and not tasks.config.reward
        )
        if is_alone and not (verdict and verdict.rewards):  # Nothing else can grade it.
            verdict = Verdict({AGENT: None}, None)
        return replace(played, verdict=verdict)

    def _ended_by(self, error: str) -> Trajectory:
        """An agent that lets the error for a limit through has given up, and has not failed."""
        played = self._trajectory()
        if played.turns and self._limit() and str(self._refusals[-1]) in error:
            return replace(played, gave_up=True)
        return replace(played, failure=hide_credentials(error))

    def _limit(self) -> str:
        """The one that the latest call has run into, if any."""
        code = self._refusals[-1].code if self._refusals else ""
        return code if code in (OUT_OF_TURNS, OUT_OF_TOKENS, FULL_CONTEXT) else ""

    def _trajectory(self) -> Trajectory:
        turns, dialogue = tuple(self.client.turns), self._dialogue
        counts = {
            "sequences": sum(not turn.extends for turn in turns),
            "out_of_turns": int(self._limit() == OUT_OF_TURNS),
        }
        counts |= {"tool_calls": dialogue.num_tool_calls} if dialogue.played.tools else {}
        is_spent = self.client.tokens_left(NO_PROMPT) <= 0 and turns[-1].completion.truncated
        truncated = is_spent or self._limit() in (OUT_OF_TOKENS, FULL_CONTEXT)
        return replace(dialogue.played, turns=turns, counts=counts, truncated=truncated)
