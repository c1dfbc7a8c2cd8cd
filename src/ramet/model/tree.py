"""Sequences laid out as a prefix tree, so that tokens they share are computed once.

A group becomes `[prompt | c1 | c2 ...]`, with each completion's positions restarting after the
prompt. The same rule shares a system prompt between groups, and merges equal completions.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ramet.model.attention import Layer, additive_mask, masked_attention
from ramet.records import Tokens

MIN_TILE = 64


def common_prefix(first: Tokens, second: Tokens) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def split_trees(sequences: Sequence[Tokens], budget: int) -> Iterator[list[int]]:
    """Indices of the sequences, in sorted runs whose tree has at most `budget` tokens.

    What a run shares with the one before is computed twice, so once a run is half full it ends
    where that is least: between groups, if it can. A sequence over the budget is never cut.
    """
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    shared = [0, *(common_prefix(sequences[a], sequences[b]) for a, b in pairwise(order)), 0]
    start = 0
    while start < len(order):
        end, size = start + 1, len(sequences[order[start]])
        cuts = []
        while end < len(order):
            added = len(sequences[order[end]]) - shared[end]
            if added and size + added > budget:
                break
            if 2 * size >= budget:
                cuts.append(end)
            end, size = end + 1, size + added
        end = min([end, *reversed(cuts)], key=shared.__getitem__)
        yield order[start:end]
        start = end


class Tree:
    """Each sequence adds the tokens that follow what it shares with the one before it.

    That is depth-first order, so token j is an ancestor of token i (or i itself) exactly when
    `j <= i < ends[j]`.
    """

    def __init__(self, sequences: Sequence[Tokens]) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.ends: list[int] = []
        self.paths: list[list[int]] = []
        """For each sequence, where each of its tokens is."""
        previous: Tokens = ()
        path: list[int] = []
        for sequence in sequences:
            shared, start = common_prefix(previous, sequence), len(self.tokens)
            self.tokens += sequence[shared:]
            self.positions += range(shared, len(sequence))
            self.ends += [0] * (len(sequence) - shared)
            path = path[:shared] + list(range(start, len(self.tokens)))
            for index in path:
                self.ends[index] = len(self.tokens)
            self.paths.append(path)
            previous = sequence


class TreeLayout:
    """Attention within a tree: each token attends to its ancestors.

    One mask over the whole tree would be quadratic in the size of the group. So the queries are cut
    into tiles, and a tile is given only its own keys and those of its first token's ancestors.
    """

    def __init__(self, tree: Tree, device: torch.device) -> None:
        size = len(tree.tokens)
        # Tiles grow with the longest sequence, which bounds how often a key is copied.
        tile = min(size, max(MIN_TILE, max(tree.positions) // 4))
        positions, ends = torch.tensor(tree.positions), torch.tensor(tree.ends)
        starts = torch.arange(0, size, tile)[:, None]
        queries = (starts + torch.arange(tile)).clamp(max=size - 1)
        needed = (torch.arange(size) < starts + tile) & (ends > starts)
        # Shorter key lists are filled up with unneeded keys, which `allowed` then rules out.
        keys = (~needed).byte().argsort(dim=1, stable=True)[:, : int(needed.sum(1).max())]
        self._queries, self._keys = queries.to(device), keys.to(device)
        self._positions, self._ends = positions.to(device), ends.to(device)
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        size = len(query)
        mask = self._mask(layer.window, query.dtype)
        query = gather_tiles(query, self._queries)
        key, value = gather_tiles(key, self._keys), gather_tiles(value, self._keys)
        result = masked_attention(layer, query, key, value, mask)
        return result.transpose(1, 2).flatten(0, 1)[:size]

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """[tiles, 1, queries, keys], made once for all the layers with this window."""
        if window not in self._masks:
            queries, keys = self._queries[:, None, :, None], self._keys[:, None, None, :]
            allowed = (keys <= queries) & (queries < self._ends[keys])
            distance = self._positions[queries] - self._positions[keys]
            self._masks[window] = additive_mask(allowed, distance, window, dtype)
        return self._masks[window]


def gather_tiles(states: Tensor, index: Tensor) -> Tensor:
    """[tokens, heads, size] gathered by a [tiles, width] index into [tiles, heads, width, size]."""
    gathered = states.index_select(0, index.flatten())
    return gathered.view(*index.shape, *states.shape[1:]).transpose(1, 2)
