"""TextArena's games for one player."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ramet.environments.base import Environment, Step
from ramet.errors import UsageError, first_line, require
from ramet.execution.randomness import EpisodeRandomness
from ramet.tasks.parsing import after_thinking

PREFIX = "textarena:"


def load_game(spec: str, options: dict[str, Any]) -> Callable[..., Environment]:
    require("textarena", spec)
    name = spec.removeprefix(PREFIX)
    try:
        TextArena(name, **options).reset({}, 0)
    except Exception as error:  # Each game has its own, for more players or a missing download.
        raise UsageError(
            f"TextArena's {name} cannot be started for one player ({first_line(error)}). Choose "
            "another game, or check task.options."
        ) from error
    return partial(TextArena, name)


class TextArena(Environment):
    """One of TextArena's games. It is won if its final reward is 1."""

    def __init__(self, name: str, /, **options: Any) -> None:
        self._name, self._options = name, options

    def reset(self, problem: dict[str, Any], seed: int) -> str:
        import textarena

        self._randomness = EpisodeRandomness(seed)  # The games draw from the global generator.
        with self._randomness.applied():
            self._game = self._bare = textarena.make(self._name, **self._options)
            # Its wrappers would repeat the whole history in every observation.
            while isinstance(self._bare, textarena.Wrapper):
                self._bare = self._bare.env
            self._game.reset(num_players=1, seed=seed)
            return self._news()

    def step(self, reply: str) -> Step:
        with self._randomness.applied():
            done, _ = self._game.step(after_thinking(reply))
            if not done:
                return Step(self._news(), correct=False)
            reward = float(self._game.close()[0][0])
        return Step(reward=reward, done=True, correct=reward >= 1)

    def _news(self) -> str:
        player, messages = self._bare.get_observation()
        return "\n".join(text for sender, text, _ in messages if sender != player)
