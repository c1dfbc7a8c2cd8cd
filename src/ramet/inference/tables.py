"""What the device knows of each running row, by its seat, and the message that a step sends it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ramet.inference.block_manager import blocks_for
from ramet.inference.scheduler import ROW_SAMPLES, NewToken, Row
from ramet.inference.states import FIRST_SEAT
from ramet.kernels.paged import BLOCK_SIZE, BlockTables
from ramet.models.device import upload

MAX_SHARING_ROWS = 16
"""The most rows that read a prompt's keys together. More would leave a GPU too few programs."""
SEAT, SUFFIX_LENGTH, NUM_SHARING, LAST_BLOCK, UNIFORMS = range(5)
"""The columns of a step's message. From the last on, there are the bits of `ROW_SAMPLES` floats."""


class DecodeInputs(NamedTuple):
    """One new token for each row of a bucket. Padding has seat 0, and writes to block 0."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    seats: Tensor
    uniforms: Tensor
    """[rows, ROW_SAMPLES]: a uniform number for each sample of the row."""
    tables: BlockTables


def step_message(rows: Sequence[Row], batch_size: int) -> Tensor:
    """All that a decode step needs from the host, with padding after the rows.

    It is written through numpy, which takes lists much faster than torch does.
    """
    message = np.zeros((batch_size, UNIFORMS + ROW_SAMPLES), np.int32)
    filled, padding = message[: len(rows)], message[len(rows) :]
    padding[:, SUFFIX_LENGTH] = padding[:, NUM_SHARING] = 1
    filled[:, SEAT] = [row.seat for row in rows]
    filled[:, SUFFIX_LENGTH] = [row.suffix_length for row in rows]
    filled[:, NUM_SHARING] = _num_sharing(rows)
    filled[:, LAST_BLOCK] = [row.blocks[-1] for row in rows]
    uniforms = filled[:, UNIFORMS:].view(np.float32)
    uniforms[:, 0] = [row.samples[0].uniform_after(row.suffix_length) for row in rows]
    for index, row in enumerate(rows):
        if len(row.samples) > 1:
            uniforms[index, : len(row.samples)] = [sample.next_uniform() for sample in row.samples]
    return torch.from_numpy(message)


class SeatTables:
    """Each row's blocks and next token. They are sent once, and the steps keep them up to date."""

    def __init__(self, num_seats: int, device: torch.device) -> None:
        self.device, size = device, FIRST_SEAT + num_seats
        self.tokens = torch.zeros(size, dtype=torch.long, device=device)
        self._prompt_lengths = torch.zeros(size, dtype=torch.int32, device=device)
        self.position_shifts = self._prompt_lengths.new_zeros(size)
        """What a row's pictures add to the position that the model is told."""
        self._prompt_blocks = self._prompt_lengths.new_zeros(size, 2)
        self._suffix_blocks = self._prompt_lengths.new_zeros(size, 2)

    def widen(self, prompt_tokens: int, suffix_tokens: int) -> bool:
        """Makes room for such a request. Returns whether that has moved a table."""
        prompts, suffixes = self._prompt_blocks, self._suffix_blocks
        self._prompt_blocks = _widened(prompts, prompt_tokens)
        self._suffix_blocks = _widened(suffixes, suffix_tokens)
        return self._prompt_blocks is not prompts or self._suffix_blocks is not suffixes

    def seat(self, rows: Sequence[Row]) -> None:
        """Sends what there is to know of rows that are new."""
        widths = [self._prompt_blocks.shape[1], self._suffix_blocks.shape[1]]
        message = np.zeros((len(rows), 3 + sum(widths)), np.int32)
        for line, row in zip(message, rows, strict=True):
            group = row.group
            line[:3] = row.seat, row.samples[0].last_token, len(group.prompt) - 1
            line[3:][: len(group.blocks)] = group.blocks
            line[3 + widths[0] :][: len(row.blocks)] = row.blocks
        sent = upload(torch.from_numpy(message), self.device)
        seats = sent[:, 0].long()
        self.tokens[seats], self._prompt_lengths[seats] = sent[:, 1].long(), sent[:, 2]
        self._prompt_blocks[seats] = sent[:, 3 : 3 + widths[0]]
        self._suffix_blocks[seats] = sent[:, 3 + widths[0] :]

    def decode_inputs(self, message: Tensor) -> DecodeInputs:
        """Takes in a step's message, on the device. It reads no value on the host."""
        seats, last = message[:, SEAT].long(), (message[:, SUFFIX_LENGTH].long() - 1) // BLOCK_SIZE
        self._suffix_blocks[seats, last] = message[:, LAST_BLOCK]
        # Padding repeats the first row's token, so that it depends on no earlier step.
        return self._inputs(self.tokens[torch.where(seats > 0, seats, seats[:1])], message)

    def extension_inputs(self, unread: Sequence[NewToken]) -> DecodeInputs:
        """A row for each token."""
        rows, indices, tokens = zip(*unread, strict=True)
        message = np.zeros((len(rows), UNIFORMS), np.int32)
        message[:, SEAT] = [row.seat for row in rows]
        message[:, SUFFIX_LENGTH] = [index + 1 for index in indices]
        message[:, NUM_SHARING] = _num_sharing(rows)
        sent = (upload(x, self.device) for x in (torch.tensor(tokens), torch.from_numpy(message)))
        return self._inputs(*sent)

    def _inputs(self, tokens: Tensor, message: Tensor) -> DecodeInputs:
        seats = message[:, SEAT].long()
        tables = BlockTables(
            self._prompt_blocks.index_select(0, seats),
            self._prompt_lengths.index_select(0, seats),
            message[:, NUM_SHARING].contiguous(),
            self._suffix_blocks.index_select(0, seats),
            message[:, SUFFIX_LENGTH].contiguous(),
        )
        index = tables.suffix_lengths.long() - 1
        blocks = self._suffix_blocks[seats, index // BLOCK_SIZE].long()
        slots = blocks * BLOCK_SIZE + index % BLOCK_SIZE
        uniforms = message[:, UNIFORMS:].view(torch.float32).contiguous()
        return DecodeInputs(tokens, tables.prompt_lengths + index, slots, seats, uniforms, tables)


def next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _widened(table: Tensor, num_tokens: int) -> Tensor:
    """A table that is too narrow at least doubles."""
    missing = next_power_of_two(blocks_for(num_tokens)) - table.shape[1]
    return functional.pad(table, (0, missing)) if missing > 0 else table


def _num_sharing(rows: Sequence[Row]) -> np.ndarray:
    """`BlockTables.num_sharing`: neighbours with one prompt read it together."""
    groups, places = np.array([id(row.group) for row in rows]), np.arange(len(rows))
    starts = np.ones(len(rows), bool)
    starts[1:] = groups[1:] != groups[:-1]
    in_group = places - np.maximum.accumulate(places * starts)
    leads = in_group % MAX_SHARING_ROWS == 0
    return np.bincount(np.maximum.accumulate(places * leads), minlength=len(rows))
