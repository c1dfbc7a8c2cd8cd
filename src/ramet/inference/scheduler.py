"""Decides what runs in each step. It is plain Python, and touches no tensor.

A prompt's keys are stored once for all its samples, up to its last token. That token is the first
of each row's own, so every token is sampled by the decode step, and a prefill only fills the cache.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from ramet.inference.base import Sample
from ramet.inference.block_manager import BlockManager, blocks_for, slot
from ramet.types import Tokens

ROW_SAMPLES = 16
"""The most samples in one row."""


@dataclass(slots=True)
class Row:
    """Samples of one prompt that have chosen the same tokens so far, and are computed as one."""

    samples: list[Sample]
    blocks: list[int]

    @property
    def written(self) -> int:
        """How many tokens it has sampled, which is also how many of its own are in the cache."""
        return len(self.samples[0].tokens)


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


@dataclass(frozen=True, slots=True)
class Schedule:
    """One step: first the prefills, then the copies of blocks, then one token for each row."""

    prefills: list[Prefill]
    copies: list[tuple[int, int]]
    groups: list[PromptGroup]


def most_blocks(sample: Sample) -> int:
    """What a sample takes at its longest, if it shares nothing."""
    return blocks_for(len(sample.prompt) - 1) + blocks_for(sample.params.max_tokens)


class Scheduler:
    """Admits requests in their order. When blocks run out, the newest wait and are recomputed.

    `blocks` must have `most_blocks` for each request by itself.
    """

    def __init__(self, max_samples: int) -> None:
        self.max_samples = max_samples
        self.blocks = BlockManager(0)
        self.waiting: deque[Sample] = deque()
        self.running: dict[Tokens, PromptGroup] = {}

    def rows(self) -> Iterator[Row]:
        for group in self.running.values():
            yield from group.rows

    def schedule(self) -> Schedule:
        needs_block = self.blocks.needs_block
        while True:
            writing = [row for row in self.rows() if needs_block(row.blocks, row.written)]
            if len(writing) <= self.blocks.free:
                break
            self._preempt()
        copies = [self.blocks.prepare_write(row.blocks, row.written) for row in writing]
        prefills = self._admit() if self.waiting else []
        return Schedule(prefills, list(filter(None, copies)), list(self.running.values()))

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

    def _preempt(self) -> None:
        group = next(reversed(self.running.values()))
        row = group.rows.pop()
        self.blocks.release(row.blocks)
        self.waiting.extendleft(reversed(row.samples))
        self._release_if_empty(group)

    def _release_if_empty(self, group: PromptGroup) -> None:
        if not group.rows:
            self.blocks.release(self.running.pop(group.prompt).blocks)

    def _admit(self) -> list[Prefill]:
        running = [sample for row in self.rows() for sample in row.samples]
        room = self.max_samples - len(running)
        if room < len(self.waiting) and 4 * room < self.max_samples:
            return []  # A prefill is not worth its pass for so few.
        distribution = (running or self.waiting)[0].params.distribution
        reserved = sum(map(_expected_growth, running))
        prefills: list[Prefill] = []
        new_rows: dict[tuple[Tokens, Tokens], Row] = {}
        while self.waiting and room:
            sample = self.waiting[0]
            reserved += _expected_growth(sample)
            needed = blocks_for(len(sample.tokens) + 1)
            if sample.prompt not in self.running:
                needed += blocks_for(len(sample.prompt) - 1)
            fits = needed + (reserved if self.running else 0) <= self.blocks.free
            if not fits or sample.params.distribution != distribution:
                break
            key = (sample.prompt, tuple(sample.tokens))
            if key not in new_rows or len(new_rows[key].samples) == ROW_SAMPLES:
                new_rows[key] = self._start_row(*key, prefills)
            new_rows[key].samples.append(self.waiting.popleft())
            room -= 1
        return prefills

    def _start_row(self, prompt: Tokens, written: Tokens, prefills: list[Prefill]) -> Row:
        slots = []
        if prompt not in self.running:
            blocks = self.blocks.allocate(len(prompt) - 1)
            self.running[prompt] = PromptGroup(prompt, blocks)
            slots += [slot(blocks, index) for index in range(len(prompt) - 1)]
        row = Row([], self.blocks.allocate(len(written) + 1))
        slots += [slot(row.blocks, index) for index in range(len(written))]
        if slots:
            prefills.append(Prefill((prompt + written)[:-1], slots))
        self.running[prompt].rows.append(row)
        return row


def _expected_growth(sample: Sample) -> int:
    """Blocks for half of what it may yet write. Reserving all would leave most of them idle."""
    return blocks_for((sample.params.max_tokens - len(sample.tokens)) // 2)
