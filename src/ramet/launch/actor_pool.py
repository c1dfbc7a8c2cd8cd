"""The learner's side of the Ray actors: it keeps them busy, and gathers their groups."""

import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ramet.distributed.weight_sync import WeightSender
from ramet.errors import ClusterError, first_line
from ramet.launch.learner_rank import LearnerRank
from ramet.models.device import Download
from ramet.rollout.quota import Quota
from ramet.rollout.replies import GroupReplies
from ramet.rollout.worker import RolloutWorker
from ramet.types import Group, GroupRequest, Stream

RETRIES = 3
"""How often a group may outlive its worker. One that kills every worker must not do so for ever."""
CLOSING_SECONDS = 30
LOST = (
    "A rollout worker is lost, and Ray could not replace it ({}). If it ran out of memory, lower "
    "rollout.max_rows or rollout.cache_gb."
)


@dataclass(frozen=True, slots=True)
class Order:
    """One call of an actor, which takes a fraction of a second unless it has to grade."""

    stream: Stream
    requests: list[GroupRequest]
    """Those that it does not have yet."""
    wanted: list[int]
    """The groups that have ended, and that the learner waits for."""
    weights: Any
    """Ray's reference to the newest, or None if they come by broadcast."""


@dataclass(frozen=True, slots=True)
class Report:
    """An actor's answer to an `Order`."""

    graded: list[Group]
    open: set[int]
    """The numbers of all the groups that it still has."""
    ended: set[int]


@dataclass(slots=True)
class Ledger:
    """One stream's groups that have been submitted and not yet taken, by their numbers."""

    requests: dict[int, GroupRequest] = field(default_factory=dict)
    ended: set[int] = field(default_factory=set)
    graded: dict[int, Group] = field(default_factory=dict)
    times_sent: Counter[int] = field(default_factory=Counter)
    quota: Quota | None = None
    """What the learner is waiting for."""

    def chosen(self) -> list[int]:
        return (self.quota and self.quota.choose(self.ended)) or []

    def has_chosen_graded(self) -> bool:
        chosen = self.chosen()
        return bool(chosen) and all(number in self.graded for number in chosen)


class ActorPool:
    """The rollout actors, each with a thread here that gives it one order after another.

    New weights and requests go with the next order, so an actor never has to drain its batch. Ray
    replaces a dead actor, whose report then lacks its groups, and so it is sent them again.
    """

    def __init__(self, ray: Any, workers: Sequence[Any]) -> None:
        self._ray, self._workers = ray, workers
        self._weights = None
        self._ledgers = {Stream.EVAL: Ledger(), Stream.TRAIN: Ledger()}
        """An evaluation goes first, since the learner waits for it."""
        self._changed = threading.Condition()
        self._error: Exception | None = None
        self._is_closed = False
        self._threads = [
            threading.Thread(target=self._serve, args=[index], name="actor", daemon=True)
            for index in range(len(workers))
        ]
        for thread in self._threads:
            thread.start()

    def rollouts(self, rank: LearnerRank) -> dict[Stream, RolloutWorker]:
        return {stream: _ActorRollouts(self, rank, stream) for stream in self._ledgers}

    def publish(self, rank: LearnerRank) -> None:
        """From their next orders on, the actors have the learner's present weights."""
        weights, dtype = rank.learner.full_weights(), rank.learner.runner.dtype
        # Ray shares arrays without copying them. numpy has no bfloat16, so they hold the bytes.
        plain = {
            n: Download(w.to(dtype).contiguous().view(torch.uint8)) for n, w in weights.items()
        }
        self._weights = self._ray.put({name: copy.wait().numpy() for name, copy in plain.items()})

    def submit(self, stream: Stream, requests: Sequence[GroupRequest]) -> None:
        with self._changed:
            self._ledgers[stream].requests |= {request.number: request for request in requests}
            self._changed.notify_all()

    def take(self, stream: Stream, quota: Quota) -> list[Group]:
        ledger = self._ledgers[stream]
        with self._changed:
            ledger.quota = quota
            self._changed.wait_for(lambda: self._error or ledger.has_chosen_graded())
            if self._error:
                raise self._error
            chosen, ledger.quota = ledger.chosen(), None
            ledger.ended.difference_update(chosen)
            for number in chosen:
                del ledger.times_sent[number]
            # An actor's requests name the user's files by where they are on its machine.
            return [replace(ledger.graded.pop(n), request=ledger.requests.pop(n)) for n in chosen]

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        for worker in self._workers:
            self._ray.kill(worker)
        for thread in self._threads:
            thread.join(CLOSING_SECONDS)

    def _results(self, calls: list[Any]) -> list[Any]:
        """What each of these calls of the actors returns."""
        try:
            return [captured.release() for captured in self._ray.get(calls)]
        except self._ray.exceptions.RayTaskError as error:
            raise ClusterError(f"A rollout worker failed: {error}") from None
        except self._ray.exceptions.RayError as error:
            raise ClusterError(LOST.format(first_line(error))) from None

    def _serve(self, index: int) -> None:
        held: dict[Stream, set[int]] = defaultdict(set)
        try:
            while order := self._next_order(index, held):
                [report] = self._results([self._workers[index].advance.remote(order)])
                with self._changed:
                    ledger = self._ledgers[order.stream]
                    ledger.graded |= {group.request.number: group for group in report.graded}
                    ledger.ended |= report.ended | ledger.graded.keys()
                    self._changed.notify_all()
                held[order.stream] = report.open
        except Exception as error:  # It is raised where the learner waits.
            with self._changed:
                self._error = self._error or error
                self._changed.notify_all()

    def _next_order(self, index: int, held: dict[Stream, set[int]]) -> Order | None:
        """Waits until there is work for this actor, or the pool is closed."""
        with self._changed:
            while not self._is_closed:
                for stream, ledger in self._ledgers.items():
                    ungraded = (n for n in ledger.requests if n not in ledger.graded)
                    if share := [n for n in ungraded if n % len(self._workers) == index]:
                        return self._order(stream, [n for n in share if n not in held[stream]])
                self._changed.wait()
        return None

    def _order(self, stream: Stream, new: list[int]) -> Order:
        ledger = self._ledgers[stream]
        ledger.times_sent.update(new)
        if any(ledger.times_sent[number] > 1 + RETRIES for number in new):
            raise ClusterError(LOST.format(f"{1 + RETRIES} have died on the same prompts"))
        return Order(stream, [ledger.requests[n] for n in new], ledger.chosen(), self._weights)


class VllmActorPool(ActorPool):
    """Actors that run vLLM, whose processes receive the weights by broadcast.

    They are members of a process group, so a dead one cannot be replaced.
    """

    def __init__(self, ray: Any, workers: Sequence[Any], sender: WeightSender) -> None:
        super().__init__(ray, workers)
        self._sender = sender

    def rollouts(self, rank: LearnerRank) -> dict[Stream, RolloutWorker]:
        rank.sink = self._sender.send
        self.publish(rank)
        for probe in self._results([worker.probe.remote() for worker in self._workers]):
            rank.check_probe(probe)
        return super().rollouts(rank)

    def publish(self, rank: LearnerRank) -> None:
        """A broadcast would wait for a worker that has failed, so each answers first."""
        self._results([worker.ready.remote() for worker in self._workers])
        receiving = [worker.receive.remote(self._sender.stream) for worker in self._workers]
        rank.send_weights()
        self._results(receiving)


@dataclass(frozen=True, slots=True)
class _ActorRollouts:
    actors: ActorPool
    rank: LearnerRank
    stream: Stream

    def update_weights(self, weights: dict[str, Tensor]) -> None:
        self.actors.publish(self.rank)  # With several ranks, `weights` are only shards.

    def submit(self, requests: Sequence[GroupRequest], saved: GroupReplies) -> None:
        self.actors.submit(self.stream, requests)

    def take(self, quota: Quota) -> list[Group]:
        return self.actors.take(self.stream, quota)

    def replies(self) -> GroupReplies:
        """The actors go on writing, so a resume generates their groups again."""
        return {}
