"""Where a sliding layer keeps its keys if it keeps only its window: in a ring for each seat."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ramet.inference.block_manager import blocks_for
from ramet.kernels.paged import BLOCK_SIZE, BlockTables


@dataclass(frozen=True, slots=True)
class Ring:
    """A seat's blocks are neighbours, and each new block of its row replaces the oldest.

    A ring also has what it needs of the prompt, so rows share nothing and a fork copies it.
    """

    window: int

    @property
    def num_blocks(self) -> int:
        """The most that a window can reach into."""
        return blocks_for(self.window - 1) + 1

    def prefill_slots(self, seat: int, num_tokens: int) -> list[int]:
        """Those of a sequence's last tokens, as many as the next token sees."""
        size = self.num_blocks * BLOCK_SIZE
        seen = range(max(0, num_tokens + 1 - self.window), num_tokens)
        return [seat * size + position % size for position in seen]

    def for_decode(self, seats: Tensor, positions: Tensor) -> tuple[Tensor, BlockTables]:
        """The new tokens' slots, and tables that begin with the oldest block in each window."""
        size = self.num_blocks * BLOCK_SIZE
        oldest = (positions + 1 - self.window).clamp(min=0) // BLOCK_SIZE
        in_order = oldest[:, None] + torch.arange(self.num_blocks, device=seats.device)
        blocks = (seats[:, None] * self.num_blocks + in_order % self.num_blocks).int()
        lengths = (positions + 1 - oldest * BLOCK_SIZE).int()
        no_prompt = torch.zeros_like(blocks), torch.zeros_like(lengths), torch.ones_like(lengths)
        return seats * size + positions % size, BlockTables(*no_prompt, blocks, lengths)

    def copies(self, forks: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """The blocks to copy, for seats that are copied."""
        size = self.num_blocks
        return [(source * size + i, to * size + i) for source, to in forks for i in range(size)]


def ring_for(window: int | None, suffix_tokens: int) -> Ring | None:
    """A ring, if it is smaller than a suffix of half this length."""
    if window and 2 * Ring(window).num_blocks <= blocks_for(suffix_tokens):
        return Ring(window)
    return None
