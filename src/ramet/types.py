"""The plain values that pass between the packages."""

import enum
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, Literal, SupportsFloat, TypeVar

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
Row = Mapping[str, Any]
Metrics = dict[str, float]
Tokens = tuple[int, ...]
Message = dict[str, Any]
"""Its `content` is text. If it has `images`, the text has a mark at the place of each."""
Form = Literal["question", "complete", "rendered", "opened"]
"""What a row's text still needs: the task's instruction and a frame, only a frame, or nothing.

An `opened` problem has its messages from an environment, in place of the row's.
"""

ADAPTER_FILE = "adapter_config.json"
"""The file by which a folder is known to hold an adapter."""
ONLY_TASK = ""
"""The name of [task], beside those of [tasks.NAME]. A run of one task is a mix of only that."""
MAIN_SET = ""
"""The name of the task's own evaluation set, beside those of eval.sets."""

BREAK = "\ufdd0"
"""A character that Unicode keeps for programs. It is taken out before the model reads a text."""

GREEDY = 0.0
"""The temperature at which the likeliest token is always taken."""
DEFAULT_FAMILY = "default"
UNCATEGORISED = "(none)"
"""What the problems without a category are called, where others have one."""
BASE, WARM = "base model", "warm start"
NEW_SEQUENCE = "new_sequence"
"""Marks the message with which an agent has begun anew, without the messages before it."""
SAVED = "saved responses"
"""The name of the stage that is evaluated from a file."""


class Stream(enum.IntEnum):
    """A use of randomness. Each has its own stream, so that none disturbs another.

    The numbers enter the seeds: changing one changes the samples of every resumed run.
    """

    TRAIN = 0
    EVAL = 1
    WARMSTART = 2


@dataclass(frozen=True, slots=True)
class Problem:
    """One row of the data, ready to be asked."""

    id: str
    """Where the row came from. The copies of a problem have the id of the first."""
    row: Row
    category: str | None = None
    kind: str = ""
    """Which `Task` words and grades it, as task.name would say. verl's rows can differ in that."""
    messages: tuple[Message, ...] = ()
    """The conversation that ends with the question, if the row had one."""
    form: Form = "question"
    variants: Mapping[str, "Problem"] | None = None
    """The same problem as the row itself words it, for each prompt family."""
    graded: bool = True
    """False where there is nothing to grade a response by, or no need to."""
    addition: str = ""
    """What a `ToolEnvironment` has added to the question."""
    key: str = ""
    """A hash of all that it puts in its prompt, which is the same in any file and any run."""
    bare_key: str = ""
    """The hash without its system prompt and wording, if that tells it from the rest of its set."""
    question_key: str = ""
    """The hash of its question alone, if task.prompt shows other columns too."""
    task: str = ONLY_TASK
    """The NAME of its [tasks.NAME]."""
    source: str = ""
    """Its `data_source` as a plain word, if one task's rows have several."""
    pictures: tuple[Any, ...] = ()
    """Each `Picture` that goes with the question, beside those of its `messages`."""

    @property
    def origin(self) -> str:
        """The name under which it has figures of its own: its task in a mix, or else its source."""
        return self.task or self.source


def distinct(problems: Iterable[Problem]) -> list[Problem]:
    """Each once. A row that is repeated in a file is one object, many times in the list."""
    return list({id(problem): problem for problem in problems}.values())


@dataclass(frozen=True, slots=True)
class GroupRequest:
    """A problem chosen for a group. Its samples' randomness derives from `stream` and `number`."""

    problem: Problem
    stream: Stream
    number: int
    family: str = DEFAULT_FAMILY
    index: int = 0
    """The problem's place among those that it was drawn from."""
    progress: tuple[int, int] = (0, 0)
    """How many steps are done when it is generated, and how many the run has."""
    temperature: float | None = None
    """In place of the worker's own. At `GREEDY` the group has one response."""


@dataclass(frozen=True, slots=True)
class Prompt:
    text: str
    """All that the model reads: the frame, the question and the prefilled start of the reply."""
    token_ids: Tokens
    prefill: str = ""
    """The start of the response, which the prompt holds and the model does not write."""
    plain: bool = False
    """Whether it is a plain User/Assistant conversation."""


@dataclass(frozen=True, slots=True)
class GroupSampling:
    """How a group's completions are drawn."""

    samples: int
    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0


@dataclass(frozen=True, slots=True)
class Completion:
    """What an engine sampled for one request."""

    token_ids: Tokens
    """Exactly what was sampled, with the end token if there was one."""
    logprobs: tuple[float, ...]
    """Of each token, under the tempered softmax before top-p, top-k and min-p."""
    entropy: float
    """Of that softmax, summed over the tokens. vLLM gives the estimate `-sum(logprobs)`."""
    truncated: bool


@dataclass(frozen=True, slots=True)
class Verdict:
    """A grader's judgement of one response.

    Args:
        rewards: Named rewards, where None is a missing one. Training follows their weighted sum.
        correct: What pass@k counts, apart from the rewards. With None, they may decide that.
        parsed: Whether the response held a valid answer, right or wrong.
        answer: That answer, for the saved rollouts.
        feedback: A remark on this response, which SDPO's teacher reads.

    Examples:
        >>> verdict = ramet.Verdict({"accuracy": 0.0, "format": 1.0}, correct=False, answer="7")
    """

    rewards: Mapping[str, float | None]
    correct: bool | None
    parsed: bool | None = None
    answer: str | None = None
    feedback: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.rewards, Mapping) or not all(
            reward is None or isinstance(reward, SupportsFloat) for reward in self.rewards.values()
        ):
            raise TypeError(f"rewards is {self.rewards!r}, and should be like {{'accuracy': 1.0}}")
        if self.correct not in (True, False, None):
            raise TypeError(f"correct is {self.correct!r}, and should be True or False")


def reward_names(named: Iterable[Mapping[str, object]]) -> list[str]:
    """In the order of the verdict that names the most."""
    fullest_first = sorted(named, key=len, reverse=True)
    return [*dict.fromkeys(chain.from_iterable(fullest_first))]


@dataclass(frozen=True, slots=True)
class Span:
    """One sequence that the model reads, and which of its tokens predict a trained token."""

    tokens: Tokens
    sources: Sequence[int]


@dataclass(frozen=True, slots=True)
class Turn:
    """One call of the model: what it read, what it wrote, and what that earned."""

    input: Tokens
    """All that it read or, if it `extends` the turn before, only what is new."""
    completion: Completion
    extends: bool = False
    """Whether it read all that the turn before did, and that turn's reply up to its last token."""
    reward: float = 0.0


@dataclass(frozen=True)
class Trajectory:
    """What an agent played, before it is graded. A plain response is a trajectory of one turn."""

    turns: tuple[Turn, ...] = ()
    response: str = ""
    """The last reply, with its prefilled start and without the end token."""
    truncated: bool = False
    prefill: str = ""
    messages: tuple[Message, ...] | None = None
    """The whole conversation of an episode. None is a plain response."""
    message: Message | None = None
    """A plain response with its thinking and calls apart, if the tokenizer says how to parse it."""
    num_prompt_messages: int = 0
    num_observation_tokens: int = 0
    counts: Mapping[str, int] = field(default_factory=dict)
    """Tool calls, their errors and so on, by the name of their metric."""
    reward: float | None = None
    """The sum of the environment's rewards."""
    correct: bool | None = None
    verdict: Verdict | None = None
    """What the user's own agent has returned."""
    gave_up: bool = False
    """Whether it has returned nothing, because it has run into a limit."""
    tools: tuple[Mapping[str, Any], ...] = ()
    """The schemas that such an agent offered in its first call."""
    failure: str | None = None
    timed_out: bool = False
    environment: Any = None
    """The environment itself, for as long as reward functions may read it."""

    @classmethod
    def of_reply(
        cls, response: str, completion: Completion, prompt: Tokens = (), prefill: str = ""
    ) -> "Trajectory":
        return cls((Turn(prompt, completion),), response, completion.truncated, prefill)

    @cached_property
    def completion(self) -> Completion:
        """The sampled tokens of all the turns."""
        parts = [turn.completion for turn in self.turns]
        tokens = tuple(chain.from_iterable(part.token_ids for part in parts))
        logprobs = tuple(chain.from_iterable(part.logprobs for part in parts))
        return Completion(tokens, logprobs, sum(part.entropy for part in parts), self.truncated)

    def replies(self) -> tuple[Message, ...]:
        """The messages after the prompt. A plain response has one only if it was parsed."""
        if self.message:
            return (self.message,)
        return (self.messages or ())[self.num_prompt_messages :]

    def is_broken(self) -> bool:
        return self.timed_out or self.failure is not None

    def example(self) -> "Example":
        """The turns as sequences to train on. One that extends the turn before shares its own.

        If the model read P and wrote A, then read P A O and wrote B, and then read a summary S and
        wrote C, the sequences are P A O B and S C. Only A, B and C are trained on.
        """
        spans: list[Span] = []
        for turn in self.turns if len(self.turns) > 1 else ():
            earlier = spans.pop() if turn.extends else Span((), ())
            context = earlier.tokens + turn.input
            tokens = context + turn.completion.token_ids[:-1]
            spans.append(Span(tokens, (*earlier.sources, *range(len(context) - 1, len(tokens)))))
        return Example(self.turns[0].input, self.completion.token_ids, tuple(spans))


@dataclass(frozen=True, slots=True)
class Rollout:
    """A graded trajectory."""

    trajectory: Trajectory
    verdict: Verdict
    reward: float | None
    """The weighted sum of the verdict's rewards; None if all are missing."""
    masked: bool = False
    """Left out of the baseline, the loss and the loss's denominator."""
    timed_out: bool = False
    failure: str | None = None
    """Why grading failed, if it did."""
    signature: str | None = None
    """Responses with the same one are a cluster. None is no cluster."""
    solution: str | None = None
    """The answer in a canonical form, for a task that has several right ones; else None."""
    teacher_prompt: Prompt | None = None
    """What a teacher reads before this response: the group's prompt, or that with a hint."""
    step_rewards: tuple[float, ...] = ()
    """The part of `reward` that an environment gave at each turn, with its weight."""

    @property
    def completion(self) -> Completion:
        return self.trajectory.completion

    @property
    def response(self) -> str:
        return self.trajectory.response

    def turn_rewards(self) -> list[float] | None:
        """`reward`, divided among the turns. What the whole episode earned falls on its last."""
        if self.reward is None or not self.trajectory.turns:
            return None
        if not self.step_rewards:
            return [0.0] * (len(self.trajectory.turns) - 1) + [self.reward]
        *earlier, last = self.step_rewards
        return [*earlier, last + round(self.reward - math.fsum(self.step_rewards), 12)]

    def turn_lengths(self) -> list[int]:
        return [len(turn.completion.token_ids) for turn in self.trajectory.turns]

    def has_failed(self) -> bool:
        return self.timed_out or self.failure is not None

    def is_graded(self) -> bool:
        """Whether it counts in the metrics: grading has not failed, and something applies to it."""
        if self.has_failed():
            return False
        is_bare = self.verdict.correct is not None and not self.verdict.rewards
        return self.reward is not None or is_bare


@dataclass(frozen=True, slots=True)
class Group:
    """The rollouts of one prompt: the unit of scheduling and of advantage."""

    request: GroupRequest
    prompt: Prompt
    rollouts: tuple[Rollout, ...]
    weights: Mapping[str, float] = field(default_factory=dict)
    """Of the named rewards; 1 for one that is not listed."""
    staleness: int = 0
    """By how many steps the weights that generated it are behind the learner's."""
    gold: Any = None
    deciding_reward: str | None = None
    """The name of the one that says what is correct, or of the run's only one."""


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    members: dict[Key, list[Item]] = {}
    for item in items:
        members.setdefault(key(item), []).append(item)
    return members


def by_task(groups: Iterable[Group]) -> dict[str, list[Group]]:
    return group_by(groups, lambda group: group.request.problem.task)


@dataclass(frozen=True, slots=True)
class Example:
    """A completion to be scored after its prompt."""

    prompt: Tokens
    completion: Tokens
    spans: tuple[Span, ...] = ()
    """For an episode: what the completion's tokens were sampled after, observations included."""

    def sequences(self) -> tuple[Span, ...]:
        """The last token is only predicted, so the model need not read it."""
        if self.spans:
            return self.spans
        tokens = self.prompt + self.completion[:-1]
        return (Span(tokens, range(len(self.prompt) - 1, len(tokens))),)

    def size(self) -> int:
        """How many tokens it has, with the prompt's."""
        if self.spans:
            return sum(len(span.tokens) + 1 for span in self.spans)
        return len(self.prompt) + len(self.completion)


@dataclass(frozen=True, slots=True)
class Update:
    """What the learner made of a step's groups."""

    advantages: list[list[float]]
    """By group and rollout, the mean over its tokens."""
    abs_advantages: list[list[float]]
    """By group and rollout, the mean of its tokens' absolute advantages."""
    metrics: Metrics
    teacher_gaps: list[list[float]] | None = None
    """The sum of `log p - log q` over each rollout's tokens, if there is a teacher."""
    turn_advantages: list[list[list[float]]] | None = None
    """By group, rollout and turn, the mean over the turn's tokens."""


@dataclass(frozen=True, slots=True)
class Stage:
    """One evaluation of the model."""

    name: str
    metrics: Metrics
    """Without a prefix: `pass@1`, `max@4`, `SET/pass@1` and so on."""
    rollouts: list[dict[str, Any]] = field(repr=False)
    """The rollouts of the held-out problems, as in the files under `rollouts/`."""
    by_temperature: dict[float, list[dict[str, Any]]] = field(default_factory=dict, repr=False)
    """The same at `GREEDY`, and at each of eval.temperatures."""
