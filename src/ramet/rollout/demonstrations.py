"""What supervised training imitates: a reference solution, or a whole episode."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ramet.config.run import RolloutConfig
from ramet.environments.host import ToolCall
from ramet.errors import GradingError, UsageError
from ramet.rewards.grader import NO_VERDICT, Grader
from ramet.rollout.conversation import Conversation
from ramet.rollout.episode import EpisodeState, Turn, episode_seed
from ramet.rollout.renderer import Renderer
from ramet.tasks.cells import as_structure
from ramet.types import (
    Completion,
    Episode,
    Example,
    Group,
    GroupRequest,
    Message,
    Problem,
    Prompt,
    Rollout,
    Tokens,
    distinct,
)

COLUMN = "episode"
"""The column that holds a whole conversation to imitate."""
UNLIMITED = 2**20


@dataclass(frozen=True, slots=True)
class Demonstrations:
    """Makes the group of one rollout that a request's problem is taught by."""

    renderer: Renderer
    grader: Grader
    limits: RolloutConfig
    seed: int

    def for_sft(self, request: GroupRequest) -> Group:
        group = self._episode(request)
        if group is None:
            problem, family = request.problem, request.family
            solution = self.renderer.sft_solution(problem)
            tokens = self.renderer.reference(problem, solution, family).completion
            group = _group(request, self.renderer.prompt(problem, family), tokens, solution, None)
        return group

    def for_warm_start(self, request: GroupRequest) -> Example:
        if (group := self._episode(request)) is None:
            return self.renderer.reference(request.problem)
        [rollout] = group.rollouts
        spans = rollout.episode.spans if rollout.episode else ()
        return Example(group.prompt.token_ids, rollout.completion.token_ids, spans)

    def check(self, problems: Sequence[Problem], first: GroupRequest) -> None:
        """Refuses, before training, a problem that sft would have nothing to teach of."""
        if self._episode(first) is None:
            self.renderer.check_solutions([own for own in problems if not _is_recorded(own)])
        for problem in (own for own in distinct(problems) if _is_recorded(own)):
            self._episode(replace(first, problem=problem))

    def _episode(self, request: GroupRequest) -> Group | None:
        problem, environments = request.problem, self.grader.environments
        if _is_recorded(problem):
            try:
                return self._recorded(request, as_structure(problem.row[COLUMN]))
            except UsageError:
                raise
            except (LookupError, TypeError, ValueError, AttributeError, StopIteration):
                raise UsageError(
                    f"The `{COLUMN}` of {problem.id} should be a list of messages, in which the "
                    "assistant's replies take turns with a user's messages or tools' results."
                ) from None
        if environments and environments.has_environment and not environments.is_trls:
            return self._played(request)
        return None

    def _recorded(self, request: GroupRequest, messages: list[Message]) -> Group:
        """The observations are taken as they are, so no environment or tool is called."""
        replies = [i for i, own in enumerate(messages) if own["role"] == "assistant"]
        opening = tuple(
            {key: own[key] for key in ("role", "content")} for own in messages[: replies[0]]
        )
        problem = replace(request.problem, messages=opening, form="opened", variants=None)
        conversation = Conversation(self.renderer, problem, request.family)
        tokens: Tokens = ()
        for place, following in zip(replies, [*replies[1:], None], strict=True):
            reply = self._tokens(conversation.prompt, self._written(messages[place]), problem)
            conversation.add_reply(reply)
            tokens += reply
            if following is not None:
                answers = messages[place + 1 : following]
                conversation.add_answers(
                    [{k: v for k, v in own.items() if v is not None} for own in answers]
                )
        episode = Episode(
            conversation.messages(),
            conversation.opening,
            tuple(conversation.spans),
            len(replies),
            conversation.observation_tokens,
        )
        return _group(request, conversation.first_prompt, tokens, conversation.reply, episode)

    def _played(self, request: GroupRequest) -> Group:
        """The environment's own `demonstrate` takes the model's part."""
        environments = self.grader.environments
        assert environments is not None
        seed = episode_seed(request, self.seed, self.grader.tasks.config.seed)
        limits = self.limits.model_copy(update={"max_turn_tokens": 0})
        state = EpisodeState(request, seed, self.renderer, environments, limits, UNLIMITED)
        play, session = state.play(), environments.open()
        answer: Any = None
        try:
            while True:
                need = play.send(answer)
                asked = ("demonstrate",) if isinstance(need, Turn) else need
                answer = session.submit(*asked).result(environments.seconds)
                if isinstance(need, Turn) and answer is None:
                    raise UsageError(
                        "There is no episode to imitate. Give the environment a method "
                        f"`demonstrate`, or the data a column `{COLUMN}` of messages."
                    )
                if isinstance(need, Turn):
                    tokens = self._tokens(need.prompt, answer, request.problem)
                    answer = Completion(tokens, (), 0.0, truncated=False)
        except StopIteration:
            episode = state.episode()
        except (GradingError, TimeoutError) as error:
            reason = (
                f"{error}\n{error.trace}"
                if isinstance(error, GradingError)
                else "It ran out of time."
            )
            raise UsageError(
                f"The demonstration of {request.problem.id} failed. {reason}"
            ) from None
        finally:
            session.close()
        if episode.failure or state.conversation is None:
            raise UsageError(f"The demonstration of {request.problem.id} failed. {episode.failure}")
        prompt, tokens = state.conversation.first_prompt, state.completion().token_ids
        return _group(request, prompt, tokens, state.response(), episode)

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

    def _tokens(self, prompt: Prompt, reply: str, problem: Problem) -> Tokens:
        chat = self.renderer.chat
        tokens = chat.example(prompt, reply).completion
        if len(prompt.token_ids) + len(tokens) > (chat.info.context or UNLIMITED):
            raise UsageError(
                f"The episode of {problem.id} is longer than the {chat.info.context} tokens that "
                f"{chat.info.name} reads. Shorten it."
            )
        return tokens


def _is_recorded(problem: Problem) -> bool:
    """Data may also have a column of that name for something else, such as "S01E01"."""
    text = str(problem.row.get(COLUMN)).lstrip()
    return text.startswith(("[", "(")) and "role" in text


def _group(
    request: GroupRequest, prompt: Prompt, tokens: Tokens, response: str, episode: Episode | None
) -> Group:
    rollout = Rollout(
        Completion(tokens, (), 0.0, False), response, NO_VERDICT, None, episode=episode
    )
    return Group(
        replace(request, problem=replace(request.problem, graded=False)), prompt, (rollout,)
    )
