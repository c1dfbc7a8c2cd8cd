"""The agent of a plain problem."""

from dataclasses import replace

from ramet.rollout.agents.base import NO_PROMPT, Agent
from ramet.rollout.client import Play
from ramet.types import Trajectory


class SingleTurnAgent(Agent):
    """Asks the question, and ends with the first reply."""

    def play(self) -> Play[Trajectory]:
        group, problem = self.group, self.group.request.problem
        if group.prompt is NO_PROMPT:
            group.prompt = self.renderer.prompt(problem, group.request.family)
        prompt = group.prompt
        completion = yield from self.client.complete(problem, prompt)
        response = self.renderer.response(problem, prompt, completion.token_ids)
        played = Trajectory.of_reply(response, completion, prompt.token_ids, prompt.prefill)
        return replace(played, message=self.renderer.message(problem, response))
