"""TextArena's games for one player."""

from typing import Any

from ramet.environments.base import Environment, Step
from ramet.errors import UsageError, first_line, require, suggestion
from ramet.execution.randomness import EpisodeRandomness
from ramet.tasks.parsing import after_thinking

PREFIX = "textarena:"


def check_game(name: str, options: dict[str, Any]) -> None:
    require("textarena", f"{PREFIX}{name}")
    from textarena.envs.registration import ENV_REGISTRY

    if name not in ENV_REGISTRY:
        raise UsageError(f"TextArena has no game {name!r}.{suggestion(name, ENV_REGISTRY)}")
    try:
        TextArena(name, **options).reset({}, 0)
    except Exception as error:  # Each game has its own, for more players or a missing download.
        raise UsageError(
            f"TextArena's {name} cannot be started for one player ({first_line(error)}). Choose "
            "another game, or check task.options."
        ) from error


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
