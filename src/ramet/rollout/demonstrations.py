"""What supervised training imitates: a reference solution, or a whole episode."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse, groupby

from ramet.config.run import RolloutConfig
from ramet.environments.host import ToolCall
from ramet.errors import UsageError
from ramet.inference.base import SamplingParams
from ramet.rewards.grader import NO_VERDICT
from ramet.rollout.agents.base import Agent, GroupState
from ramet.rollout.agents.environment import EnvironmentAgent
from ramet.rollout.client import ModelClient, Play
from ramet.rollout.conversation import Conversation
from ramet.rollout.driver import Driver
from ramet.rollout.mix import Mix
from ramet.rollout.renderer import Renderer
from ramet.tasks.cells import as_structure
from ramet.types import (
    Completion,
    Group,
    GroupRequest,
    Message,
    Problem,
    Prompt,
    Rollout,
    Stream,
    Trajectory,
    distinct,
)

COLUMN = "episode"
"""The column that holds a whole conversation to imitate."""
UNLIMITED = 2**20


@dataclass(frozen=True, slots=True)
class Demonstrations:
    """Plays each request with an agent that knows its replies, and so needs no engine."""

    mix: Mix
    renderers: Mapping[str, Renderer]
    limits: RolloutConfig
    seed: int

    def for_sft(self, requests: Sequence[GroupRequest]) -> list[Group]:
        """A group of one ungraded rollout for each."""
        agents, played = [*map(self._agent, requests)], dict[int, Trajectory]()
        Driver(None, agents, played.__setitem__).run()
        groups = []
        for number, (request, agent) in enumerate(zip(requests, agents, strict=True)):
            if played[number].is_broken():
                reason = played[number].failure or "It ran out of time."
                raise UsageError(f"The demonstration of {request.problem.id} failed. {reason}")
            ungraded = replace(request, problem=replace(request.problem, graded=False))
            rollout = Rollout(played[number], NO_VERDICT, None)
            groups.append(Group(ungraded, agent.group.prompt, (rollout,)))
        return groups

    def check(self, problems: Sequence[Problem]) -> None:
        """Refuses, before training, a problem that sft would have nothing to teach of."""
        for task, grouped in groupby(distinct(problems), lambda problem: problem.task):
            members = [*grouped]
            if not self.mix[task].environments.has_steps:
                self.renderers[task].check_solutions([*filterfalse(_is_recorded, members)])
            for problem in [members[0], *filter(_is_recorded, members[1:])]:
                self.for_sft([GroupRequest(problem, Stream.TRAIN, 0)])

    def _agent(self, request: GroupRequest) -> Agent:
        task = request.problem.task
        renderer, environments = self.renderers[task], self.mix[task].environments
        limits = self.limits.model_copy(update={"max_turn_tokens": 0})
        client = ModelClient(renderer, SamplingParams(UNLIMITED, ()), limits)
        kind: type[Agent] = _Demonstrator if environments.has_steps else _Solution
        kind = _Replay if _is_recorded(request.problem) else kind
        return kind(GroupState(request, renderer, environments, self.seed), client)


class _Solution(Agent):
    """Replies with the task's solution or, for sft, with the row's own completion if it has one."""

    def play(self) -> Play[Trajectory]:
        yield from ()
        request, renderer = self.group.request, self.renderer
        problem = request.problem
        solution = renderer.sft_solution(problem) if request.stream == Stream.TRAIN else None
        example = renderer.reference(problem, solution, request.family)
        if solution:
            self.group.prompt = renderer.prompt(problem, request.family)
        completion = Completion(example.completion, (), 0.0, truncated=False)
        return Trajectory.of_reply(solution or "", completion, example.prompt)


class _Demonstrator(EnvironmentAgent):
    """The environment's own `demonstrate` takes the model's part."""

    def reply(self, prompt: Prompt) -> Play[Completion]:
        if (reply := (yield from self.ask("demonstrate"))) is None:
            raise UsageError(
                "There is no episode to imitate. Give the environment a method `demonstrate`, or "
                f"the data a column `{COLUMN}` of messages."
            )
        return _imitate(self, prompt, reply)


class _Replay(Agent):
    """Plays a row's recorded messages as they are, so no environment or tool is called."""

    def play(self) -> Play[Trajectory]:
        yield from ()
        problem = self.group.request.problem
        try:
            return self._replay(problem, as_structure(problem.row[COLUMN]))
        except UsageError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError):
            raise UsageError(
                f"The `{COLUMN}` of {problem.id} should be a list of messages, in which the "
                "assistant's replies take turns with a user's messages or tools' results."
            ) from None

    def _replay(self, problem: Problem, messages: list[Message]) -> Trajectory:
        replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        opening = tuple(
            {key: m[key] for key in ("role", "content")} for m in messages[: replies[0]]
        )
        problem = replace(problem, messages=opening, form="opened", variants=None)
        conversation = Conversation(self.renderer, problem, self.group.request.family)
        self.group.prompt = conversation.prompt
        for place, following in zip(replies, [*replies[1:], None], strict=True):
            reply = _imitate(self, conversation.prompt, self._written(messages[place]))
            conversation.add_reply(reply.token_ids)
            if following is not None:
                answers = messages[place + 1 : following]
                conversation.add_answers(
                    [{k: v for k, v in answer.items() if v is not None} for answer in answers]
                )
        return conversation.added_to(Trajectory(tuple(self.client.turns)))

    def _written(self, message: Message) -> str:
        """An assistant's message as the model is to write it."""
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        calls = [ToolCall(own["name"], dict(as_structure(own["arguments"]))) for own in functions]
        if calls and self.renderer.tools is None:
            raise UsageError(f"A row's `{COLUMN}` calls {calls[0].name}. Name it in task.tools.")
        written = self.renderer.tools.write(calls) if self.renderer.tools and calls else ""
        reply = "\n".join(filter(None, [message.get("content"), written]))
        thought = message.get("reasoning_content") or message.get("thinking")
        return f"<think>\n{thought.strip()}\n</think>\n\n{reply}" if thought else reply


def _imitate(agent: Agent, prompt: Prompt, reply: str) -> Completion:
    """Records a turn in which the model wrote this reply."""
    chat = agent.renderer.chat
    completion = Completion(chat.example(prompt, reply).completion, (), 0.0, truncated=False)
    if len(prompt.token_ids) + len(completion.token_ids) > (chat.info.context or UNLIMITED):
        raise UsageError(
            f"The episode of {agent.group.request.problem.id} is longer than the "
            f"{chat.info.context} tokens that {chat.info.name} reads. Shorten it."
        )
    agent.client.record(prompt, completion)
    return completion


def _is_recorded(problem: Problem) -> bool:
    """Data may also have a column of that name for something else, such as "S01E01"."""
    text = str(problem.row.get(COLUMN)).lstrip()
    return text.startswith(("[", "(")) and "role" in text
