"""The native engine: a scheduler and a model runner, one token a row in each step."""

import logging
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ramet.inference.base import Detokenize, Limits, Sample, SamplingParams, StopTexts
from ramet.inference.model_runner import ModelRunner
from ramet.inference.offload import Offloader, WeightMirror
from ramet.inference.sampler import split_sampled
from ramet.inference.scheduler import Row, Scheduler, max_blocks, max_suffix_tokens
from ramet.inference.states import FIRST_SEAT
from ramet.models.device import GIGABYTE, Download, is_out_of_memory
from ramet.models.policy import Policy
from ramet.types import Completion, Tokens

log = logging.getLogger(__name__)

WORTH_PACKING = 24
"""Decode steps after which the time to pack the weights for oneDNN has been won back."""
KEPT_SHARE = 0.15
"""The share of a GPU that the engine keeps while it sleeps, to spare capturing its graphs again."""
USUAL_SHARE = 0.5
"""How much of its longest a request is taken to need."""
WORTH_OFFLOADING = 0.25
"""By what share the cache must grow, to win back the time that moving the learner takes."""
RETRIED_SHARE = 0.8
"""What is left of the cache after the device has run out of memory."""


class Launched(NamedTuple):
    """A step that the device may still be running."""

    rows: list[Row]
    sampled: Download
    max_samples: int
    """The most samples in one of its rows."""


class CacheSize(NamedTuple):
    num_blocks: int
    num_seats: int


class Engine:
    """A `Generator` for a policy on the fast path. It generates with the policy's own weights."""

    name = "native"

    def __init__(self, policy: Policy, limits: Limits, detokenize: Detokenize) -> None:
        self.policy, self._limits = policy, limits
        self.scheduler = Scheduler()
        self.runner = ModelRunner(policy, limits)
        self.generated = 0
        self.reads_late = policy.device.type == "cuda"
        """Whether a step starts before the last one's tokens are read, so the device never waits
        for the host. A row that has stopped is then computed once more."""
        self.offloader: Offloader | None = None
        """Makes room for the cache, if the engine has a learner beside it."""
        self.mirror: WeightMirror | None = None
        self._stops = StopTexts(detokenize)
        self._unread: Launched | None = None
        self._refreshed = False
        self._num_requests = self._max_request_blocks = self._max_suffix_tokens = 0
        self._has_later_turns = False
        self._size = CacheSize(0, 0)
        """That of the last cache, even if it has been freed."""
        self._max_cache_bytes = math.inf
        self._at_budget = False

    def add_request(self, id: int, prompt: Tokens, params: SamplingParams) -> None:
        sample = Sample(id, prompt, params)
        self.scheduler.add(sample)
        if not self._num_requests:
            self._max_request_blocks = self._max_suffix_tokens = 0
            self._has_later_turns = False
        self._max_request_blocks = max(self._max_request_blocks, max_blocks(sample))
        self._max_suffix_tokens = max(self._max_suffix_tokens, max_suffix_tokens(params))
        self._has_later_turns |= bool(params.later_tokens)
        self._num_requests += 1
        self.runner.fit_tables(len(prompt), max_suffix_tokens(params))

    def step(self) -> dict[int, Completion]:
        if not self._num_requests:
            return {}
        try:
            launched = self._launch()
        except Exception as error:
            if not (is_out_of_memory(error) and self._shrink_cache()):
                raise
            return {}
        finished = self._read(self._unread)
        self._unread = launched
        # A row whose samples part has to fork before it goes on.
        if launched and (launched.max_samples > 1 or not self.reads_late):
            finished += self._read(launched)
            self._unread = None
        self._num_requests -= len(finished)
        return {sample.id: sample.completion() for sample in finished}

    def abort_requests(self) -> dict[int, Completion]:
        self.scheduler.preempt_all()
        unfinished = {sample.id: sample.completion() for sample in self.scheduler.waiting}
        self.scheduler.waiting.clear()
        self._num_requests = 0
        return unfinished

    def update_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Requests that are running are recomputed, so no key of the old weights is used."""
        if self._has_offloaded():  # The weights may be among what was moved.
            self.free()
        self.scheduler.preempt_all()
        if self.mirror is None:
            self.policy.update(weights)
        else:
            self.mirror.source = list(weights)
        self.policy.forget_stale_features()
        self._refreshed = False

    def sleep(self) -> None:
        if self._has_offloaded() or not self._is_worth_keeping():
            self.free()
        self.scheduler.preempt_all()

    def free(self) -> None:
        self.runner.free()
        if self.offloader is not None:
            self.offloader.restore()
        self.scheduler.resize(0, 0)
        for projection in self.runner.projections:
            projection.packed = None
        if self.mirror is not None:
            self.mirror.empty()
        self._at_budget = self._refreshed = False

    def abort(self) -> None:
        """Forgets all requests, and all graphs."""
        self.abort_requests()
        self.free()
        self.runner.drop_graphs()

    def _launch(self) -> Launched | None:
        """None if every row only waits for its last token to be read."""
        if not self._refreshed:
            self._refresh()
        self._fit_cache()
        schedule = self.scheduler.schedule()
        if not schedule.rows:
            return None
        max_samples = max([len(row.samples) for row in schedule.rows])
        return Launched(schedule.rows, self.runner.run(schedule), max_samples)

    def _read(self, launched: Launched | None) -> list[Sample]:
        """Gives the samples their tokens, and returns those that have finished.

        A row that has since stopped or been preempted has no samples, so its token is dropped.
        """
        if launched is None or not (running := [row for row in launched.rows if row.samples]):
            return []
        *by_row, entropies = split_sampled(launched.sampled.wait())
        # A list for each row would be enough new objects to set off Python's garbage collector.
        tokens, logprobs = (array.T[: launched.max_samples].tolist() for array in by_row)
        for place, (row, entropy) in enumerate(zip(launched.rows, entropies.tolist(), strict=True)):
            for i, sample in enumerate(row.samples):
                sample.append(tokens[i][place], logprobs[i][place], entropy, self._stops)
            self.generated += len(row.samples)
        return self.scheduler.advance(running)

    @torch.no_grad()
    def _refresh(self) -> None:
        if self.mirror is not None:
            self.mirror.fill()
        decode_steps = max(sample.params.max_tokens for sample in self.scheduler.waiting)
        # Compiled code is for packed weights or for plain ones, so it always has the former.
        pack = self.runner.model.compiled or decode_steps >= WORTH_PACKING
        for projection in self.runner.projections:
            projection.refresh(pack=pack)
        self._refreshed = True

    def _fit_cache(self) -> None:
        """Allocates the cache for all the requests at their longest, as far as the budget allows.

        Requests that come later can outgrow it. It then at least doubles, and is filled again.
        """
        scheduler, runner, max_rows = self.scheduler, self.runner, self._limits.max_rows
        rows = 1 if self._at_budget else min(max_rows, self._num_requests)
        num_blocks, num_seats = scheduler.blocks.num_blocks, scheduler.num_seats
        if num_blocks >= rows * self._max_request_blocks and num_seats >= rows:
            return
        scheduler.resize(0, 0)
        runner.free()
        # A ring cannot be parked, so each turn of an episode would be prefilled from the start.
        runner.choose_rings(0 if self._has_later_turns else self._max_suffix_tokens)
        # Graphs can be kept only with a cache of the size that they were captured with.
        last = self._size if runner.graphs else CacheSize(0, 0)
        rows = min(max_rows, self._num_requests)
        needed = CacheSize(rows * self._max_request_blocks, rows)
        wanted = CacheSize(
            max(needed.num_blocks, 2 * num_blocks, last.num_blocks),
            min(max(needed.num_seats, 2 * num_seats, last.num_seats), max_rows),
        )
        budget_bytes = self._budget_bytes(self.runner.cache_bytes(*needed))
        self._size = self._affordable(wanted, budget_bytes)
        runner.allocate(*self._size)
        scheduler.resize(*self._size, has_states=bool(runner.seat_bytes))
        has_all_seats = self._size.num_seats >= wanted.num_seats
        self._at_budget = runner.cache_bytes(*wanted) >= budget_bytes or not has_all_seats

    def _budget_bytes(self, needed_bytes: int) -> int:
        """Moves the learner off the card first, if the cache would be short and gains enough."""
        budget_bytes = self._limits.cache_bytes_on(self.runner.device)
        if (
            self.offloader is not None
            and self._limits.cache_bytes is None
            and budget_bytes < USUAL_SHARE * needed_bytes
            and self.offloader.movable_bytes() > WORTH_OFFLOADING * budget_bytes
        ):
            self.offloader.offload()
            budget_bytes = self._limits.cache_bytes_on(self.runner.device)
        return int(min(budget_bytes, self._max_cache_bytes))

    def _affordable(self, wanted: CacheSize, budget_bytes: int) -> CacheSize:
        """A single request runs even if it is over the budget."""
        block_bytes, seat_bytes = max(1, self.runner.block_bytes), self.runner.seat_bytes
        longest, num_seats = self._max_request_blocks, self._limits.max_rows
        if seat_bytes:
            row_bytes = seat_bytes + USUAL_SHARE * longest * block_bytes
            num_seats = max(1, min(wanted.num_seats, int(budget_bytes / row_bytes) - FIRST_SEAT))
        num_blocks = (budget_bytes - self.runner.cache_bytes(0, num_seats)) // block_bytes
        return CacheSize(max(longest, min(wanted.num_blocks, num_blocks)), num_seats)

    def _shrink_cache(self) -> bool:
        """Has the next step start again with a smaller cache, if there can be one."""
        cache_bytes = self.runner.cache_bytes(*self._size)
        smaller = self._affordable(self._size, int(RETRIED_SHARE * cache_bytes))
        if self.runner.cache_bytes(*smaller) >= cache_bytes:
            return False
        self._max_cache_bytes = RETRIED_SHARE * cache_bytes
        log.warning(
            "Out of memory while generating. The cache is now at most %.3g GB.",
            self._max_cache_bytes / GIGABYTE,
        )
        self.scheduler.resize(0, 0)
        self.runner.drop_graphs()
        return True

    def _has_offloaded(self) -> bool:
        return self.offloader is not None and bool(self.offloader.moved)

    def _is_worth_keeping(self) -> bool:
        runner = self.runner
        if runner.graphs is None or runner.device.type != "cuda":
            return False
        card_bytes: int = torch.cuda.get_device_properties(runner.device).total_memory
        return self.runner.cache_bytes(*self._size) <= KEPT_SHARE * card_bytes
