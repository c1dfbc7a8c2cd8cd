"""What becomes of a verdict: beside the environment's, beside its group's, and when cut off."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ramet.errors import UsageError
from ramet.rewards.functions import Abstention
from ramet.rewards.totals import finite
from ramet.types import Trajectory, Verdict, reward_names

log = logging.getLogger(__name__)

ENVIRONMENT = "environment"
"""The name of the sum of an episode's rewards."""
AGENT = "agent"
"""The name of a bare number that the user's agent returns."""


def join(outputs: Sequence[Verdict]) -> Verdict:
    """What several have said of one response. All that say so must find it correct."""
    rewards: dict[str, float | None] = {}
    for output in outputs:
        if name := next((name for name in output.rewards if name in rewards), None):
            raise UsageError(f"Two reward functions return {name!r}. Rename one of them.")
        rewards |= output.rewards
    said = [output.correct for output in outputs if output.correct is not None]
    correct = all(said) if said else None
    feedback = " ".join(output.feedback for output in outputs if output.feedback)
    abstains = correct is None and any(isinstance(output, Abstention) for output in outputs)
    reader = next((output for output in outputs if output.parsed is not None), outputs[0])
    kind = Abstention if abstains else Verdict
    return kind(rewards, correct, reader.parsed, reader.answer, feedback or None)


def with_same_names(verdicts: Sequence[Verdict]) -> list[Verdict]:
    """A reward that a verdict does not name, as after an early return, is 0 and not missing."""
    scored = [verdict for verdict in verdicts if _has_reward(verdict)]
    names = reward_names(verdict.rewards for verdict in scored)
    if not names:
        return list(verdicts)
    if absent := [name for name in names for v in scored if name not in v.rewards]:
        log.warning(
            f"The reward {absent[0]!r} is given for some responses only, and counts as 0 for "
            "the others. Return None for it where it is missing.",
            extra={"once": "absent reward"},
        )
    zeros, missing = dict.fromkeys(names, 0.0), dict.fromkeys(names)
    return [
        replace(v, rewards={**zeros, **v.rewards} if _has_reward(v) else missing) for v in verdicts
    ]


def with_environment(verdict: Verdict, trajectory: Trajectory) -> Verdict:
    """What an environment says is correct goes before what the reward functions say."""
    if (returned := trajectory.verdict) is not None:
        rewards = {name: finite(reward) for name, reward in returned.rewards.items()}
        return join([replace(returned, rewards=rewards), verdict])
    if trajectory.reward is None:
        return verdict
    rewards = {ENVIRONMENT: finite(trajectory.reward), **verdict.rewards}
    if trajectory.correct is None:
        return replace(verdict, rewards=rewards)
    return Verdict(rewards, trajectory.correct, feedback=verdict.feedback)


def step_rewards(
    trajectory: Trajectory, verdict: Verdict, weights: Mapping[str, float]
) -> tuple[float, ...]:
    """The turns' weighted rewards, if their sum has gone into the verdict as it is."""
    if trajectory.reward is None or verdict.rewards.get(ENVIRONMENT) != trajectory.reward:
        return ()
    return tuple(weights.get(ENVIRONMENT, 1.0) * turn.reward for turn in trajectory.turns)


def unfinished(verdict: Verdict) -> Verdict:
    """A response that was cut off has no final answer, whatever it wrote on the way."""
    if not _has_reward(verdict):
        return verdict
    correct = None if verdict.correct is None else False
    parsed = None if verdict.parsed is None else False
    feedback = "The response was cut off before its end." if verdict.correct else verdict.feedback
    return Verdict(dict.fromkeys(verdict.rewards, 0.0), correct, parsed, feedback=feedback)


def _has_reward(verdict: Verdict) -> bool:
    return any(reward is not None for reward in verdict.rewards.values())
