"""What supervised training imitates: a reference solution, a sampled response or an episode."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile

from ramet.config.run import RolloutConfig
from ramet.data.samples import IMITATED
from ramet.errors import UsageError
from ramet.inference.base import SamplingParams
from ramet.pictures import IMAGE, pictures_of, problem_pictures
from ramet.rewards.grader import NO_VERDICT
from ramet.rollout.agents.base import Agent, GroupState
from ramet.rollout.agents.environment import EnvironmentAgent
from ramet.rollout.client import ModelClient, Play
from ramet.rollout.conversation import Conversation
from ramet.rollout.driver import Driver
from ramet.rollout.mix import Mix
from ramet.rollout.renderer import MESSAGE_TOKENS, Renderer, check_fit
from ramet.rollout.replies import ReplyLog
from ramet.tasks.cells import as_messages, cell_text
from ramet.tasks.parsing import THINKING
from ramet.types import (
    Completion,
    Group,
    GroupRequest,
    Message,
    Problem,
    Prompt,
    Rollout,
    Stream,
    Tokens,
    Trajectory,
    distinct,
)

COLUMN = "episode"
"""The column that holds a whole conversation to imitate."""
COMPLETION_NAMES = ("completion", "response", "output")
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
        driver = Driver(None, played.__setitem__)
        for number, agent in enumerate(agents):
            driver.add(number, agent, ReplyLog())
        driver.run()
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
        tried = set()
        for problem in distinct(problems):
            if problem.task not in tried or _is_recorded(problem) or self._may_not_fit(problem):
                self.for_sft([GroupRequest(problem, Stream.TRAIN, 0)])
                tried.add(problem.task)

    def _may_not_fit(self, problem: Problem) -> bool:
        """A token is a byte or more, so only a long solution needs to be tokenised."""
        if self.mix[problem.task].environments.has_steps:
            return False
        renderer = self.renderers[problem.task]
        solution = "" if IMITATED in problem.row else _sft_solution(renderer, problem)
        size = len(f"{problem.row}{solution}".encode(errors="replace"))
        if processor := renderer.chat.info.processor:
            size += sum(map(processor.most_tokens, problem_pictures(problem)))
        return size + 4 * MESSAGE_TOKENS > (renderer.chat.info.context or UNLIMITED)

    def _agent(self, request: GroupRequest) -> Agent:
        task = request.problem.task
        renderer, environments = self.renderers[task], self.mix[task].environments
        limits = self.limits.model_copy(update={"max_turn_tokens": 0})
        client = ModelClient(renderer, SamplingParams(UNLIMITED, ()), limits)
        kind: type[Agent] = _Demonstrator if environments.has_steps else _Solution
        kind = _SampledResponse if IMITATED in request.problem.row else kind
        kind = _Replay if _is_recorded(request.problem) else kind
        return kind(GroupState(request, renderer, environments, self.seed), client)


class _Solution(Agent):
    """Replies with the task's solution or, for sft, with the row's own completion if it has one."""

    def play(self) -> Play[Trajectory]:
        yield from ()
        request, renderer = self.group.request, self.renderer
        problem = request.problem
        solution = _sft_solution(renderer, problem) if request.stream == Stream.TRAIN else None
        example = renderer.reference(problem, solution, request.family)
        if solution:
            self.group.prompt = renderer.prompt(problem, request.family)
        completion = Completion(example.completion, (), 0.0, truncated=False)
        return Trajectory.of_reply(solution or "", completion, example.prompt)


class _SampledResponse(Agent):
    """Replies as a model did under `ramet sample`. The reply starts with its prefix, if any."""

    def play(self) -> Play[Trajectory]:
        yield from ()
        request, chat = self.group.request, self.renderer.chat
        reply = request.problem.row[IMITATED].text
        prompt = self.group.prompt = self.renderer.prompt(request.problem, request.family)
        as_example = chat.example_as_written if chat.has_marks(reply) else chat.example
        completion = _imitate(self, prompt, as_example(prompt, reply).completion)
        return Trajectory.of_reply(reply, completion, prompt.token_ids)


class _Demonstrator(EnvironmentAgent):
    """The environment's own `demonstrate` takes the model's part."""

    def reply(self, prompt: Prompt) -> Play[Completion]:
        if (reply := (yield from self.ask("demonstrate"))) is None:
            raise UsageError(
                "There is no episode to imitate. Give the environment a method `demonstrate`, or "
                f"the data a column `{COLUMN}` of messages."
            )
        return _imitate(self, prompt, self.renderer.chat.example(prompt, reply).completion)


class _Replay(Agent):
    """Plays a row's recorded messages as they are, so no environment or tool is called."""

    def play(self) -> Play[Trajectory]:
        yield from ()
        problem, messages = _recorded(self.group.request.problem)
        conversation = Conversation(self.renderer, problem, self.group.request.family)
        self.group.prompt = conversation.prompt
        answers: list[Message] = []
        for message, results in self.renderer.messages.exchanges(messages):
            if message["role"] != "assistant":
                answers += [message, *results]
                continue
            if self.client.turns:
                if not answers:
                    raise _not_in_turns(problem, "two replies follow each other")
                conversation.add_answers(answers)
            tokens = self._tokens(conversation.prompt, message)
            _imitate(self, conversation.prompt, tokens)
            conversation.add_reply(tokens, message)
            answers = results
        return conversation.added_to(Trajectory(tuple(self.client.turns)))

    def _tokens(self, prompt: Prompt, message: Message) -> Tokens:
        chat, message_format = self.renderer.chat, self.renderer.messages
        reply, closing = message_format.write(message), THINKING[chat.think]
        if prompt.prefill.startswith(chat.think) and not chat.has_marks(reply):
            reply = closing + reply  # Or it would all be thinking.
        end = message_format.end_of_calls() if "tool_calls" in message else None
        return chat.example_as_written(prompt, reply, end).completion


def _imitate(agent: Agent, prompt: Prompt, tokens: Tokens) -> Completion:
    """Records a turn in which the model wrote these tokens."""
    problem = agent.group.request.problem
    check_fit(agent.renderer.chat.info, problem, len(prompt.token_ids), len(tokens), "a reply")
    completion = Completion(tokens, (), 0.0, truncated=False)
    agent.client.record(prompt, completion)
    return completion


def _sft_solution(renderer: Renderer, problem: Problem) -> str:
    """The row's own completion if it has one, else the task's solution."""
    task, row = renderer.tasks[problem.kind], problem.row
    verdicts = (str(row.get(name)).lower() for name in ("correct", "is_correct"))
    if renderer.tasks.config.strict and "false" in verdicts:
        raise UsageError(f"sft would teach {problem.id}, which is marked as wrong. Remove it.")
    cells = map(row.get, COMPLETION_NAMES)
    texts = (cell if isinstance(cell, str) else cell_text(cell) for cell in cells)
    if not (solution := next(filter(None, texts), None) or task.solution(row)):
        raise UsageError(
            f"sft needs a solution, and {problem.id} has none. Give one in a column named "
            f"{', '.join(COMPLETION_NAMES)}, solution or answer, or as the last message."
        )
    return solution


def _is_recorded(problem: Problem) -> bool:
    return bool(_recorded(problem)[1])


def _recorded(problem: Problem) -> tuple[Problem, list[Message]]:
    """The problem with its opening, and the messages to imitate, if they are more than one text."""
    sampled = problem.row.get(IMITATED)
    row = {COLUMN: sampled.episode} if sampled else problem.row
    try:
        messages = as_messages(row.get(COLUMN))  # It may be something else, as "S01E01".
        cell = next(filter(None, map(row.get, COMPLETION_NAMES)), None)
        target = [] if messages or "assistant" not in str(cell) else as_messages(cell) or []
    except ValueError as error:
        raise _not_in_turns(problem, str(error)) from None
    later = [*dropwhile(lambda message: message["role"] != "assistant", messages or target)]
    is_marked = any(
        IMAGE in m["content"] and "images" not in m for m in later if m["role"] != "assistant"
    )
    if not all(pictures_of(later)) or (is_marked and problem_pictures(problem)):
        raise UsageError(
            f"The messages to imitate of {problem.id} have a place for a picture after the first "
            'reply. Put the picture itself there, as {"type": "image", "path": ...}.'
        )
    if messages:
        roles = [message["role"] for message in messages]
        if "assistant" not in roles or "user" not in roles[: roles.index("assistant")]:
            raise _not_in_turns(problem, "there is no reply to a user's message")
        opening = tuple(messages[: roles.index("assistant")])
        shown = () if pictures_of(opening) else (*problem_pictures(problem),)
        problem = replace(problem, messages=opening, form="opened", variants=None, pictures=shown)
        return problem, messages[len(opening) :]
    # A whole conversation holds the prompt too.
    target = target if target and target[0]["role"] == "assistant" else target[-1:]
    return problem, target if any(m.keys() > {"role", "content"} for m in target) else []


def _not_in_turns(problem: Problem, cause: str) -> UsageError:
    return UsageError(
        f"In the messages to imitate of {problem.id}, {cause}. The assistant's replies should take "
        "turns with a user's messages or tools' results."
    )
