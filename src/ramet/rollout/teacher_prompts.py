"""The prompts that SDPO's teacher reads: the student's, with a demonstration or feedback added."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial

from ramet.config.algorithm import TeacherConfig
from ramet.config.task import USERS_AGENT
from ramet.rewards.records import transcript
from ramet.rollout.renderer import Renderer
from ramet.tasks.cells import cell_at
from ramet.tasks.parsing import after_thinking
from ramet.tasks.prompts import fill
from ramet.types import Group, Problem, Prompt, Rollout, Trajectory

log = logging.getLogger(__name__)


class TeacherPrompts:
    """Adds to each rollout the prompt that SDPO's teacher reads before it."""

    def __init__(
        self, renderers: Mapping[str, Renderer], config: TeacherConfig, context: int | None
    ) -> None:
        """`context` is how many tokens the teacher can read."""
        self._renderers, self._config, self._context = renderers, config, context

    def __call__(self, group: Group) -> Group:
        """The group, with a teacher's prompt for each rollout that is to be taught."""
        request, config = group.request, self._config
        renderer = self._renderers[request.problem.task]

        @cache
        def shared(hint: str) -> Prompt:
            if not hint:
                return group.prompt
            return renderer.prompt(request.problem, request.family, hint, lone=config.lone_turn)

        rollouts = []
        for index, rollout in enumerate(group.rollouts):
            hinted: Callable[[str], Prompt] = shared
            if renderer.tasks.config.agent_name() == USERS_AGENT and rollout.trajectory.turns:
                hinted = partial(self._first_call, renderer, request.problem, rollout.trajectory)
            hint = self._hint(group, index) if rollout.trajectory.turns else ""
            prompt: Prompt | None = hinted(hint)
            if not (hint and prompt and self._fits(prompt, rollout)):
                prompt = None if config.demonstration == "sibling" else hinted("")
            rollouts.append(replace(rollout, teacher_prompt=prompt))
        return replace(group, rollouts=tuple(rollouts))

    def _first_call(
        self, renderer: Renderer, problem: Problem, played: Trajectory, hint: str
    ) -> Prompt:
        """The user's agent writes each episode's prompt itself."""
        offering = renderer.with_tools(played.tools)
        opened = offering.opened(problem, (played.messages or ())[: played.num_prompt_messages])
        return offering.prompt(opened, hint=hint, lone=bool(hint) and self._config.lone_turn)

    def _hint(self, group: Group, index: int) -> str:
        config, rollout = self._config, group.rollouts[index]
        demonstration, feedback = "", self._feedback(group, rollout)
        if config.demonstration == "own":
            if not rollout.verdict.correct:
                return ""
            demonstration = _as_demonstration(rollout, str)
        elif config.demonstration == "sibling":
            # Always the first, so that all but one of the group share the teacher's prompt.
            others = (r for i, r in enumerate(group.rollouts) if i != index and r.verdict.correct)
            demonstration = next(
                filter(None, (_as_demonstration(r, after_thinking) for r in others)), ""
            )
            feedback = "" if demonstration else feedback
        values = {"demonstration": demonstration, "feedback": feedback}
        templates = config.demonstration_template, config.feedback_template
        hint = "".join(
            fill(template, values)
            for template, text in zip(templates, values.values(), strict=True)
            if text
        )
        return hint and hint + fill(config.request_template, {})

    def _feedback(self, group: Group, rollout: Rollout) -> str:
        source = self._config.feedback
        if source == "none":
            return ""
        row = group.request.problem.row
        feedback = rollout.verdict.feedback if source == "grader" else cell_at(row, source)
        return "" if feedback is None else str(feedback).strip()

    def _fits(self, prompt: Prompt, rollout: Rollout) -> bool:
        size = len(prompt.token_ids) + len(rollout.completion.token_ids)
        size += rollout.trajectory.num_observation_tokens
        if self._context is None or size <= self._context:
            return True
        log.warning(
            f"With its hint, a response has {size} tokens, and the teacher reads at most "
            f"{self._context}. Such responses get no hint; train/hinted has the share with one.",
            extra={"once": "long hint"},
        )
        return False


def _as_demonstration(rollout: Rollout, shown: Callable[[str], str]) -> str:
    """`shown` gives the part of a reply that the teacher reads."""
    if (messages := rollout.trajectory.messages) is None:
        return shown(rollout.response).strip()
    return transcript(messages, shown)
