"""Decides what runs in each step. It is plain Python, and touches no tensor.

A prompt's keys are stored once for all its samples, up to its last token. That token begins each
row's suffix, so every token is sampled by the decode step, and a prefill only fills the cache.

An episode's turns are all in its row's suffix. Between turns its blocks are parked, for as long as
nothing else needs them, so that the next turn has to read only the observation.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from ramet.inference.base import Sample, SamplingParams
from ramet.inference.block_manager import BlockManager, blocks_for, slot
from ramet.models.attention import common_prefix
from ramet.types import Tokens

ROW_SAMPLES = 16
"""The most samples in one row."""


@dataclass(slots=True)
class Row:
    """One sequence of the decode step: the samples of a prompt that have the same tokens so far."""

    samples: list[Sample]
    blocks: list[int]

    @property
    def num_cached_tokens(self) -> int:
        """How much of its suffix is in the cache: as many tokens as follow its prompt."""
        return len(self.samples[0].params.history) + len(self.samples[0].tokens)

    @property
    def last_token(self) -> int:
        """The one that the next step reads."""
        first = self.samples[0]
        return (first.tokens or first.params.history or first.prompt)[-1]


@dataclass(slots=True)
class PromptGroup:
    """The running rows of one prompt."""

    prompt: Tokens
    blocks: list[int]
    rows: list[Row] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Prefill:
    """A sequence to read. The keys of its last tokens go to `slots`."""

    tokens: Tokens
    slots: list[int]


NewToken = tuple[PromptGroup, Row, int, int]
"""A token to read: its group, its row, its index in the row's suffix, and its id."""


@dataclass(frozen=True, slots=True)
class Parked:
    """The blocks of a turn that has ended, and the tokens of its suffix whose keys they hold."""

    prompt: Tokens
    prompt_blocks: list[int]
    tokens: Tokens
    blocks: list[int]


@dataclass(slots=True)
class Schedule:
    """One step: the copies of blocks, the prefills, the extensions, and one token for each row."""

    copies: list[tuple[int, int]]
    prefills: list[Prefill] = field(default_factory=list)
    extensions: list[NewToken] = field(default_factory=list)
    """Tokens of observations. They follow keys that are in the cache."""
    groups: list[PromptGroup] = field(default_factory=list)


def max_suffix_tokens(params: SamplingParams) -> int:
    return len(params.history) + params.max_tokens + params.later_tokens


def max_blocks(sample: Sample) -> int:
    """What a sample takes at its longest, if it shares nothing."""
    return blocks_for(len(sample.prompt) - 1) + blocks_for(max_suffix_tokens(sample.params))


class Scheduler:
    """Admits requests in their order. When blocks run out, the newest wait and are recomputed.

    `blocks` must have `max_blocks` for each request by itself.
    """

    def __init__(self, max_samples: int) -> None:
        self.max_samples = max_samples
        self.blocks = BlockManager(0)
        self.waiting: deque[Sample] = deque()
        self.running: dict[Tokens, PromptGroup] = {}
        self.parked: dict[int, Parked] = {}
        """The turns that have ended, by their requests' ids and the oldest first."""

    def add(self, sample: Sample) -> None:
        """A later turn goes first, before its parked blocks are needed for others."""
        if sample.id in self.parked:
            self.waiting.appendleft(sample)
        else:
            self.waiting.append(sample)

    def rows(self) -> Iterator[Row]:
        for group in self.running.values():
            yield from group.rows

    def schedule(self) -> Schedule:
        blocks = self.blocks
        while True:
            writing = [r for r in self.rows() if blocks.needs_block(r.blocks, r.num_cached_tokens)]
            if len(writing) <= blocks.num_free_blocks:
                break
            if self.parked:
                self._unpark(next(iter(self.parked)))
            else:
                self._preempt()
        copies = [blocks.prepare_write(row.blocks, row.num_cached_tokens) for row in writing]
        schedule = Schedule(list(filter(None, copies)))
        if self.waiting:
            self._admit(schedule)
        schedule.groups = list(self.running.values())
        return schedule

    def advance(self) -> list[Sample]:
        """After each sample has a new token: forks the rows, and returns the finished samples."""
        finished: list[Sample] = []
        for group in list(self.running.values()):
            rows = []
            for row in group.rows:
                if len(row.samples) == 1 and not row.samples[0].finished:
                    rows.append(row)
                    continue
                by_token: dict[int, list[Sample]] = {}
                for sample in row.samples:
                    if sample.finished:
                        finished.append(sample)
                        self._park(sample, group, row)
                    else:
                        by_token.setdefault(sample.tokens[-1], []).append(sample)
                rows += [
                    Row(samples, self.blocks.fork(row.blocks)) for samples in by_token.values()
                ]
                self.blocks.release(row.blocks)
            group.rows = rows
            self._release_if_empty(group)
        return finished

    def preempt_all(self) -> None:
        while self.running:
            self._preempt()
        for id in list(self.parked):
            self._unpark(id)

    def _park(self, sample: Sample, group: PromptGroup, row: Row) -> None:
        if sample.params.later_tokens:
            prompt_blocks, blocks = self.blocks.fork(group.blocks), self.blocks.fork(row.blocks)
            cached = sample.suffix()[:-1]
            self.parked[sample.id] = Parked(group.prompt, prompt_blocks, cached, blocks)

    def _unpark(self, id: int) -> None:
        if parked := self.parked.pop(id, None):
            self.blocks.release(parked.prompt_blocks)
            self.blocks.release(parked.blocks)

    def _preempt(self) -> None:
        group = next(reversed(self.running.values()))
        row = group.rows.pop()
        self.blocks.release(row.blocks)
        self.waiting.extendleft(reversed(row.samples))
        self._release_if_empty(group)

    def _release_if_empty(self, group: PromptGroup) -> None:
        if not group.rows:
            self.blocks.release(self.running.pop(group.prompt).blocks)

    def _admit(self, schedule: Schedule) -> None:
        running = [sample for row in self.rows() for sample in row.samples]
        room = self.max_samples - len(running)
        if room < len(self.waiting) and 4 * room < self.max_samples:
            return  # A prefill is not worth its pass for so few.
        distribution = (running or self.waiting)[0].params.distribution
        reserved_blocks = sum(map(_expected_growth, running))
        new_rows: dict[tuple[Tokens, Tokens], Row] = {}
        while self.waiting and room:
            sample = self.waiting[0]
            reserved_blocks += _expected_growth(sample)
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
        parked = self.parked.get(sample.id)
        return parked if parked and parked.prompt == sample.prompt else None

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
        row = Row([], self.blocks.fork(parked.blocks[: blocks_for(cached)]))
        self._unpark(sample.id)  # Now, so that a block which only it held needs no copy.
        for index in range(cached, len(suffix)):
            if copy := self.blocks.prepare_write(row.blocks, index):
                schedule.copies.append(copy)
        group, unread = self.running[prompt], enumerate(suffix[cached:-1], cached)
        schedule.extensions += [(group, row, index, token) for index, token in unread]
        group.rows.append(row)
        return row

    def _start_row(self, prompt: Tokens, suffix: Tokens, prefills: list[Prefill]) -> Row:
        slots = []
        if prompt not in self.running:
            blocks = self.blocks.allocate(len(prompt) - 1)
            self.running[prompt] = PromptGroup(prompt, blocks)
            slots += [slot(blocks, index) for index in range(len(prompt) - 1)]
        row = Row([], self.blocks.allocate(len(suffix)))
        slots += [slot(row.blocks, index) for index in range(len(suffix) - 1)]
        if slots:
            prefills.append(Prefill(prompt[:-1] + suffix[:-1], slots))
        self.running[prompt].rows.append(row)
        return row


def _expected_growth(sample: Sample) -> int:
    """Blocks for half of what it may yet write. Reserving all would leave most of them idle."""
    return blocks_for((sample.params.max_tokens - len(sample.tokens)) // 2)
