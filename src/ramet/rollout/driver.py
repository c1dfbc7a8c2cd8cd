"""Plays many rollouts around one engine. Each goes on as soon as it has what it waited for."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, wait
from typing import Any

from ramet.environments.sessions import Environments
from ramet.inference.base import Generator
from ramet.rollout.agents.base import Agent
from ramet.rollout.client import Play
from ramet.types import Completion, Trajectory

PATIENCE, PATIENCE_A_CALL = 0.5, 0.002
"""The seconds that generation waits for environments in one batch, and what each call adds.

Quick environments then always answer before the next token, so the batches, and with them the
rounding, are the same in every run. Once the time is used up, generation no longer waits.
"""


class Driver:
    """One batch of rollouts. The number of each is also the id of its requests to the engine."""

    def __init__(
        self,
        engine: Generator | None,
        agents: Sequence[Agent],
        on_end: Callable[[int, Trajectory], None],
    ) -> None:
        """Agents that only replay demonstrations need no engine."""
        self._engine, self._agents, self._on_end = engine, agents, on_end
        self._unstarted: dict[Environments, deque[int]] = defaultdict(deque)
        """Each task has a queue of its own, so that a slow one holds up no other."""
        for number, agent in enumerate(agents):
            self._unstarted[agent.environments].append(number)
        self._running: dict[int, Play[Trajectory]] = {}
        self._num_running: Counter[Environments] = Counter()
        self._asking: dict[int, tuple[Future[Any], float]] = {}
        """Each call of an environment, with its deadline. The other rollouts are generating."""
        self._patience = PATIENCE

    def run(self, on_tokens: Callable[[int], None] = lambda count: None) -> None:
        engine = self._engine
        seconds = max((environments.seconds for environments in self._unstarted), default=0.0)
        try:
            self._start_more()
            self._wait(seconds, ALL_COMPLETED)  # Workers may have to start.
            while self._running or any(self._unstarted.values()):
                if self._asking and self._patience > 0:
                    self._patience -= self._wait(self._patience, ALL_COMPLETED)
                self._take_answers()
                self._start_more()
                if self._asking and self._patience > 0:
                    continue
                if engine and len(self._running) > len(self._asking):
                    before, finished = engine.generated, engine.step()
                    on_tokens(engine.generated - before)
                    for number, completion in finished.items():
                        self._advance(number, completion)
                else:
                    self._wait(seconds, FIRST_COMPLETED)
        finally:
            for play in self._running.values():
                play.close()

    def _start_more(self) -> None:
        for environments, queue in self._unstarted.items():
            while queue and self._num_running[environments] < environments.limit:
                number = queue.popleft()
                self._running[number] = self._agents[number].play()
                self._num_running[environments] += 1
                self._advance(number)

    def _wait(self, seconds: float, until: str) -> float:
        """For the environments, but not past a deadline. Returns how long it took."""
        start = time.monotonic()
        deadline = min((deadline for _, deadline in self._asking.values()), default=start)
        futures = [future for future, _ in self._asking.values()]
        wait(futures, max(0.0, min(seconds, deadline - start)), until)
        return time.monotonic() - start

    def _take_answers(self) -> None:
        for number, (future, deadline) in list(self._asking.items()):
            if future.done() or time.monotonic() >= deadline:
                del self._asking[number]
                self._advance(number)

    def _advance(self, number: int, completion: Completion | None = None) -> None:
        """Lets a rollout go on, and starts on what it needs next."""
        environments = self._agents[number].environments
        try:
            need = self._running[number].send(completion)
        except StopIteration as end:
            del self._running[number]
            self._num_running[environments] -= 1
            self._on_end(number, end.value)
            return
        if isinstance(need, Future):
            self._asking[number] = need, time.monotonic() + environments.time_limit()
            self._patience += PATIENCE_A_CALL if self._patience > 0 else 0
        else:
            assert self._engine is not None
            self._engine.add_request(number, *need)
