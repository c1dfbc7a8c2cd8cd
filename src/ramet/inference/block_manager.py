"""Which blocks of the KV cache are in use, and by how many rows."""

import heapq

from ramet.kernels.paged import BLOCK_SIZE


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


def slot(table: list[int], index: int) -> int:
    """The place in the cache of a token of the sequence that has these blocks."""
    return table[index // BLOCK_SIZE] * BLOCK_SIZE + index % BLOCK_SIZE


class BlockManager:
    """Hands out blocks 1 to `num_blocks`. Block 0 takes what a batch's padding writes.

    A table is a list of blocks. A fork shares its parent's, and copies one only to write to it.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        # The lowest go first, so that on a CPU the rest of the cache never becomes resident.
        self._free = list(range(1, num_blocks + 1))
        self._ref_counts = [0] * (num_blocks + 1)

    @property
    def num_free_blocks(self) -> int:
        return len(self._free)

    def allocate(self, num_tokens: int) -> list[int]:
        return [self._take() for _ in range(blocks_for(num_tokens))]

    def fork(self, table: list[int]) -> list[int]:
        for block in table:
            self._ref_counts[block] += 1
        return list(table)

    def release(self, table: list[int]) -> None:
        """Empties the table."""
        while table:
            self._drop(table.pop())

    def needs_block(self, table: list[int], index: int) -> bool:
        """Whether writing the token after the table's `index` tokens takes a free block."""
        return index % BLOCK_SIZE == 0 or self._ref_counts[table[-1]] > 1

    def prepare_write(self, table: list[int], index: int) -> tuple[int, int] | None:
        """Gives that token a block that is this table's alone. Returns any (from, to) to copy."""
        if index % BLOCK_SIZE == 0:
            table.append(self._take())
        elif self._ref_counts[table[-1]] > 1:
            shared, table[-1] = table[-1], self._take()
            self._drop(shared)
            return shared, table[-1]
        return None

    def _take(self) -> int:
        block = heapq.heappop(self._free)
        self._ref_counts[block] = 1
        return block

    def _drop(self, block: int) -> None:
        self._ref_counts[block] -= 1
        if not self._ref_counts[block]:
            heapq.heappush(self._free, block)
