"""The benchmark's reward: 0 or 1 whatever the response says, so that every rollout is trained."""

import itertools

_flips = itertools.cycle([0.0, 1.0])


def flip(response: str, problem: dict) -> float:
    """The coin alternates, since a random one would now and then give a group equal rewards."""
    return next(_flips)
