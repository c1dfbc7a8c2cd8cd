"""Plays many rollouts around one engine. Each goes on as soon as it has what it waited for."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from typing import Any

from ramet.environments.sessions import Environments
from ramet.inference.base import Generator, SamplingParams
from ramet.rollout.agents.base import Agent
from ramet.rollout.client import Play
from ramet.rollout.replies import ReplyLog
from ramet.types import Completion, Tokens, Trajectory

PATIENCE = 0.5
"""The seconds that generation waits for environments in one batch. Each call adds a little.

Quick environments then always answer before the next token, so the batches, and with them the
rounding, are the same in every run. Once the time is used up, generation no longer waits.
"""
IDLE_SECONDS = 0.02
"""While every rollout waits for its environment, `run` asks this often whether to return."""


@dataclass(frozen=True, slots=True)
class Player:
    """A rollout that has not ended."""

    play: Play[Trajectory]
    environments: Environments
    log: ReplyLog


class Driver:
    """The rollouts under way. The number of each is also the id of its requests to the engine."""

    def __init__(self, engine: Generator | None, on_end: Callable[[int, Trajectory], None]) -> None:
        """Agents that only replay demonstrations need no engine."""
        self._engine, self._on_end = engine, on_end
        self._players: dict[int, Player] = {}
        self._unstarted: dict[Environments, deque[int]] = defaultdict(deque)
        """Each task has a queue of its own, so that a slow one holds up no other."""
        self._num_running: Counter[Environments] = Counter()
        self._asking: dict[int, tuple[Future[Any], float]] = {}
        """Each call of an environment, with its deadline. The other rollouts are generating."""
        self._unsent: dict[int, tuple[Tokens, SamplingParams]] = {}
        self._sent: dict[int, tuple[Tokens, SamplingParams]] = {}
        """The requests that are in the engine."""
        self._patience = 0.0
        self._has_new_players = False
        self.sends_oldest_first = False
        """Set it to order the next requests by their rollouts, however they have come about."""

    def add(self, number: int, agent: Agent, log: ReplyLog) -> None:
        self._players[number] = Player(agent.play(), agent.environments, log)
        self._unstarted[agent.environments].append(number)
        self._has_new_players = True

    def run(
        self,
        until: Callable[[], bool] = lambda: False,
        on_tokens: Callable[[int], None] = lambda count: None,
    ) -> None:
        """Plays all to their end, unless `until` says to stop. It is asked before each step."""
        try:
            self._start_new_players()
            while self._players:
                if self._asking and self._patience > 0:
                    self._patience -= self._wait(self._asking, self._patience, ALL_COMPLETED)
                self._take_answers()
                self._start_more()
                if self._asking and self._patience > 0:
                    continue
                if until():
                    return
                if self._unsent or self._sent:
                    self._step(on_tokens)
                else:
                    self._wait(self._asking, IDLE_SECONDS, FIRST_COMPLETED)
        except BaseException:
            self.close()
            raise

    def pause(self) -> None:
        """Takes the requests out of the engine. The next `run` goes on from what they have."""
        if self._engine and self._sent:
            for number, completion in self._engine.abort_requests().items():
                self._players[number].log.update(completion, is_finished=False)
                self._unsent[number] = self._sent.pop(number)

    def close(self) -> None:
        """Ends the episodes that are open."""
        for player in self._players.values():
            player.play.close()
        self._sent.clear()

    def _start_new_players(self) -> None:
        if not self._has_new_players:
            return
        self._has_new_players, self._patience = False, PATIENCE
        earlier = set(self._asking)
        self._start_more()
        if not self._sent:  # Workers may have to start.
            seconds = max(environments.seconds for environments in self._unstarted)
            self._wait(self._asking.keys() - earlier, seconds, ALL_COMPLETED)

    def _start_more(self) -> None:
        for environments, queue in self._unstarted.items():
            while queue and self._num_running[environments] < environments.limit:
                self._num_running[environments] += 1
                self._advance(queue.popleft())

    def _step(self, on_tokens: Callable[[int], None]) -> None:
        engine = self._engine
        assert engine is not None
        for number in sorted(self._unsent) if self.sends_oldest_first else list(self._unsent):
            prompt, params = self._sent[number] = self._unsent.pop(number)
            written = self._players[number].log.current.completion
            engine.add_request(number, prompt, replace(params, written=written))
        self.sends_oldest_first = False
        before, finished = engine.generated, engine.step()
        on_tokens(engine.generated - before)
        for number, completion in finished.items():
            del self._sent[number]
            self._players[number].log.update(completion, is_finished=True)
            self._advance(number, completion)

    def _wait(self, numbers: Iterable[int], seconds: float, until: str) -> float:
        """For these rollouts' environments, but not past a deadline. Returns how long it took."""
        start, calls = time.monotonic(), [self._asking[number] for number in numbers]
        deadline = min((deadline for _, deadline in calls), default=start)
        wait([future for future, _ in calls], max(0.0, min(seconds, deadline - start)), until)
        return time.monotonic() - start

    def _take_answers(self) -> None:
        for number, (future, deadline) in list(self._asking.items()):
            if future.done() or time.monotonic() >= deadline:
                del self._asking[number]
                self._advance(number)

    def _advance(self, number: int, completion: Completion | None = None) -> None:
        """Lets a rollout go on, and notes what it needs next."""
        player = self._players[number]
        try:
            while not isinstance(need := player.play.send(completion), Future):
                player.log.begin(*need)
                if not player.log.current.is_finished:
                    self._unsent[number] = need
                    return
                completion = player.log.current.completion
        except StopIteration as end:
            del self._players[number]
            self._num_running[player.environments] -= 1
            self._on_end(number, end.value)
            return
        self._asking[number] = need, time.monotonic() + player.environments.time_limit()
        self._patience += player.environments.seconds_a_call if self._patience > 0 else 0
