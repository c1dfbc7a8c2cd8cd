"""Decides what runs in each step. It is plain Python, and touches no tensor.

A prompt's keys are stored once for all its samples, up to its last token. That token begins each
row's suffix, so every token is sampled by the decode step, and a prefill only fills the cache.

An episode's turns are all in its row's suffix. Between turns its blocks are parked, for as long as
nothing else needs them, so that the next turn has to read only the observation.

A step can be scheduled before the last one's tokens are known, unless a row has several samples.
"""

import heapq
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from ramet.inference.base import Sample, SamplingParams
from ramet.inference.block_manager import BlockManager, blocks_for, slot
from ramet.inference.states import FIRST_SEAT
from ramet.kernels.paged import BLOCK_SIZE
from ramet.models.attention import common_prefix
from ramet.types import Tokens

ROW_SAMPLES = 16
"""The most samples in one row."""
HEADROOM_TOKENS = 256
"""A request is admitted if all that run can then grow so far. With less, it would soon have to be
recomputed."""


@dataclass(slots=True, eq=False)
class PromptGroup:
    """The running rows of one prompt."""

    prompt: Tokens
    blocks: list[int]
    rows: list["Row"] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Row:
    """One sequence of the decode step: the samples of a prompt that have the same tokens so far."""

    group: PromptGroup
    samples: list[Sample]
    """It has none once it has stopped running."""
    blocks: list[int]
    seat: int
    """Its place in the device's tables and states. Seat 0 is that of a batch's padding."""
    suffix_length: int
    """How much of its suffix is in the cache, once the steps that are scheduled have run."""
    is_new: bool = True
    """Whether it has yet to be scheduled. Only then can its last block be another row's too."""


@dataclass(frozen=True, slots=True)
class Prefill:
    """A sequence to read. The keys of its last tokens go to `slots`, and its state to `seat`."""

    tokens: Tokens
    slots: list[int]
    seat: int


NewToken = tuple[Row, int, int]
"""A token to read: its row, its index in the row's suffix, and its id."""


@dataclass(frozen=True, slots=True)
class Parked:
    """The blocks of a turn that has ended, and the tokens of its suffix whose keys they hold."""

    prompt: Tokens
    prompt_blocks: list[int]
    tokens: Tokens
    blocks: list[int]


@dataclass(slots=True)
class Schedule:
    """One step, in the order in which it runs."""

    forks: list[tuple[int, int]] = field(default_factory=list)
    """Seats to copy, as (from, to)."""
    copies: list[tuple[int, int]] = field(default_factory=list)
    """Blocks to copy."""
    prefills: list[Prefill] = field(default_factory=list)
    new_rows: list[Row] = field(default_factory=list)
    extensions: list[NewToken] = field(default_factory=list)
    """Tokens of observations. They follow keys that are in the cache."""
    rows: list[Row] = field(default_factory=list)
    """Each reads the last token of its suffix, and samples the next."""


def max_suffix_tokens(params: SamplingParams) -> int:
    return len(params.history) + params.max_tokens + params.later_tokens


def max_blocks(sample: Sample) -> int:
    """What a sample takes at its longest, if it shares nothing."""
    return blocks_for(len(sample.prompt) - 1) + blocks_for(max_suffix_tokens(sample.params))


class Scheduler:
    """Admits requests in their order. When blocks run out, the newest wait and are recomputed."""

    def __init__(self) -> None:
        self.waiting: deque[Sample] = deque()
        self.running: dict[Tokens, PromptGroup] = {}
        self.parked: dict[int, Parked] = {}
        """The turns that have ended, by their requests' ids and the oldest first."""
        self._forks: list[tuple[int, int]] = []
        self.resize(0, 0)

    def resize(self, num_blocks: int, num_seats: int, *, has_states: bool = False) -> None:
        """Starts on an empty cache, which must have `max_blocks` for each request by itself.

        With `has_states`, a seat holds recurrent states or rings, which each token overwrites. A
        new row is then prefilled whatever keys there are, and no turn is parked.
        """
        self.preempt_all()
        self.blocks, self.num_seats = BlockManager(num_blocks), num_seats
        self._has_states = has_states
        self._free_seats = list(range(FIRST_SEAT, FIRST_SEAT + num_seats))

    def add(self, sample: Sample) -> None:
        """A later turn goes first, before its parked blocks are needed for others."""
        if sample.id in self.parked:
            self.waiting.appendleft(sample)
        else:
            self.waiting.append(sample)

    def rows(self) -> list[Row]:
        return [row for group in self.running.values() for row in group.rows]

    def schedule(self) -> Schedule:
        schedule, self._forks = Schedule(self._forks), []
        while len(growing := self._growing_rows()) > self.blocks.num_free_blocks:
            if self.parked:
                self._unpark(next(iter(self.parked)))
            else:
                self._preempt()
        for row in growing:
            if copy := self.blocks.prepare_write(row.blocks, row.suffix_length):
                schedule.copies.append(copy)
        if self.waiting:
            self._admit(schedule)
        for row in self.rows():
            if row.suffix_length < row.samples[0].max_suffix_length:
                row.suffix_length += 1
                schedule.rows.append(row)
                if row.is_new:
                    schedule.new_rows.append(row)
                    row.is_new = False
        return schedule

    def advance(self, rows: Iterable[Row]) -> list[Sample]:
        """After their samples have a new token: forks the rows, and returns finished samples."""
        finished: list[Sample] = []
        for row in [row for row in rows if len(row.samples) > 1 or row.samples[0].finished]:
            by_token: dict[int, list[Sample]] = {}
            for sample in row.samples:
                if sample.finished:
                    finished.append(sample)
                    self._park(sample, row)
                else:
                    by_token.setdefault(sample.tokens[-1], []).append(sample)
            if (branches := list(by_token.values())) != [row.samples]:
                self._replace(row, branches)
        return finished

    def preempt_all(self) -> None:
        while self.running:
            self._preempt()
        for id in list(self.parked):
            self._unpark(id)
        self._forks = []

    def _growing_rows(self) -> list[Row]:
        """Those whose next token takes a free block."""
        return [
            row
            for row in self.rows()
            if (row.is_new or not row.suffix_length % BLOCK_SIZE)
            and row.suffix_length < row.samples[0].max_suffix_length
            and self.blocks.needs_block(row.blocks, row.suffix_length)
        ]

    def _replace(self, row: Row, branches: list[list[Sample]]) -> None:
        """Ends a row, and forks it once for each of the branches. The first keeps its seat."""
        group = row.group
        forks: list[Row] = []
        for samples in branches:
            seat = heapq.heappop(self._free_seats) if forks else row.seat
            forks.append(Row(group, samples, self.blocks.fork(row.blocks), seat, row.suffix_length))
        self._forks += [(row.seat, fork.seat) for fork in forks[1:]]
        if not forks:
            heapq.heappush(self._free_seats, row.seat)
        self.blocks.release(row.blocks)
        row.samples, place = [], group.rows.index(row)
        group.rows[place : place + 1] = forks
        if not group.rows:
            self.blocks.release(self.running.pop(group.prompt).blocks)

    def _preempt(self) -> None:
        row = next(reversed(self.running.values())).rows[-1]
        self.waiting.extendleft(reversed(row.samples))
        self._replace(row, [])

    def _park(self, sample: Sample, row: Row) -> None:
        if sample.params.later_tokens and not self._has_states:
            prompt_blocks, blocks = self.blocks.fork(row.group.blocks), self.blocks.fork(row.blocks)
            cached = sample.suffix()[:-1]
            self.parked[sample.id] = Parked(sample.prompt, prompt_blocks, cached, blocks)

    def _unpark(self, id: int) -> None:
        if parked := self.parked.pop(id, None):
            self.blocks.release(parked.prompt_blocks)
            self.blocks.release(parked.blocks)

    def _admit(self, schedule: Schedule) -> None:
        running = [sample for row in self.rows() for sample in row.samples]
        room = self.num_seats - len(running)
        if room < len(self.waiting) and 4 * room < self.num_seats:
            return  # A prefill is not worth its pass for so few.
        distribution = (running or self.waiting)[0].params.distribution
        reserved_blocks = sum(map(_headroom, running))
        new_rows: dict[tuple[Tokens, Tokens], Row] = {}
        while self.waiting and room:
            sample = self.waiting[0]
            reserved_blocks += _headroom(sample)
            if sample.params.distribution != distribution or not self._make_room(
                sample, reserved_blocks
            ):
                break
            key = (sample.prompt, sample.suffix())
            if key not in new_rows or len(new_rows[key].samples) == ROW_SAMPLES:
                parked = self._usable(sample)
                if parked is None:
                    new_rows[key] = self._start_row(*key, schedule.prefills)
                else:
                    new_rows[key] = self._resume_row(sample, parked, schedule)
            self._unpark(sample.id)
            new_rows[key].samples.append(self.waiting.popleft())
            room -= 1

    def _usable(self, sample: Sample) -> Parked | None:
        """Decoding's kernel cannot read a picture, so a turn with a new one is prefilled."""
        parked = self.parked.get(sample.id)
        if parked is None or parked.prompt != sample.prompt:
            return None
        suffix = sample.suffix()
        is_text = min(suffix) >= 0 or min(suffix[common_prefix(parked.tokens, suffix[:-1]) :]) >= 0
        return parked if is_text else None

    def _make_room(self, sample: Sample, reserved_blocks: int) -> bool:
        """Gives up parked blocks, the oldest first and its own last, until the sample fits."""
        suffix = sample.suffix()
        while True:
            needed = blocks_for(len(suffix))
            if parked := self._usable(sample):  # Its last block may have to be copied.
                needed -= blocks_for(common_prefix(parked.tokens, suffix[:-1])) - 1
            elif sample.prompt not in self.running:
                needed += blocks_for(len(sample.prompt) - 1)
            if needed + (reserved_blocks if self.running else 0) <= self.blocks.num_free_blocks:
                return True
            oldest = next((id for id in self.parked if id != sample.id), None)
            if oldest is None and (self.running or not self.parked):
                return False
            self._unpark(sample.id if oldest is None else oldest)

    def _resume_row(self, sample: Sample, parked: Parked, schedule: Schedule) -> Row:
        prompt, suffix = sample.prompt, sample.suffix()
        if prompt not in self.running:
            self.running[prompt] = PromptGroup(prompt, self.blocks.fork(parked.prompt_blocks))
        cached = common_prefix(parked.tokens, suffix[:-1])
        row = self._new_row(prompt, suffix, self.blocks.fork(parked.blocks[: blocks_for(cached)]))
        self._unpark(sample.id)  # Now, so that a block which only it held needs no copy.
        for index in range(cached, len(suffix)):
            if copy := self.blocks.prepare_write(row.blocks, index):
                schedule.copies.append(copy)
        schedule.extensions += [(row, *unread) for unread in enumerate(suffix[cached:-1], cached)]
        return row

    def _start_row(self, prompt: Tokens, suffix: Tokens, prefills: list[Prefill]) -> Row:
        slots = []
        if prompt not in self.running:
            blocks = self.blocks.allocate(len(prompt) - 1)
            self.running[prompt] = PromptGroup(prompt, blocks)
            slots += [slot(blocks, index) for index in range(len(prompt) - 1)]
        row = self._new_row(prompt, suffix, self.blocks.allocate(len(suffix)))
        slots += [slot(row.blocks, index) for index in range(len(suffix) - 1)]
        if slots or self._has_states:
            prefills.append(Prefill(prompt[:-1] + suffix[:-1], slots, row.seat))
        return row

    def _new_row(self, prompt: Tokens, suffix: Tokens, blocks: list[int]) -> Row:
        group = self.running[prompt]
        group.rows.append(Row(group, [], blocks, heapq.heappop(self._free_seats), len(suffix) - 1))
        return group.rows[-1]


def _headroom(sample: Sample) -> int:
    """The blocks to leave free for it. A short one will probably write half of what it may."""
    left = sample.params.max_tokens - len(sample.tokens)
    length = sample.max_suffix_length - left + 1
    return blocks_for(length + min(left // 2, HEADROOM_TOKENS)) - blocks_for(length)
