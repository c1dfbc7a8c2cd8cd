"""Cuts attention within a prefix tree into batches of tiles.

Query i sees key j if `j <= i < ends[j]` and it is within the window. With `reaches`, it also sees
the keys up to `reaches[i]`. A tile is some consecutive queries, with only the keys that one of them
sees. Tiles with about as many keys form a batch.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

CPU_BATCH_PAIRS, BATCH_PAIRS = 2**17, 2**21
"""The most pairs of a query and a key in a batch. A CPU's scores then stay in its cache."""
MOST_PADDING = 0.25
KEY_MULTIPLE = 16
"""With fewer shapes, oneDNN makes fewer plans."""


class TileBatch(NamedTuple):
    """Its indices are of lines. A line is what one token has for one KV head."""

    query_lines: Tensor
    """[tiles, KV heads, queries]. A short tile repeats its last query."""
    is_query: Tensor
    """[tiles, 1, queries, 1]: false for those repeats."""
    key_lines: Tensor
    """[tiles, KV heads, keys]."""
    mask: Tensor
    """[tiles, 1, queries, 1, last keys]: 0 or -inf. The keys before those are seen by all."""


class LineSums(NamedTuple):
    """Adds up the batches' results by the lines that they are for."""

    order: Tensor
    starts: Tensor

    def __call__(self, results: list[Tensor], like: Tensor) -> Tensor:
        lines = torch.cat([result.view(-1, like.numel() // len(self.starts)) for result in results])
        return functional.embedding_bag(self.order, lines, self.starts, mode="sum").view(like.shape)


class TilePlan(NamedTuple):
    batches: list[TileBatch]
    by_query: LineSums
    by_key: LineSums


def plan_tiles(layout: Tensor, window: int | None, key: Tensor) -> TilePlan:
    """All the layers of a pack that have this window and as many KV heads share one."""
    return _plan(layout.numpy().tobytes(), len(layout), window, key.shape[1], key.device)


@lru_cache(maxsize=2)
def _plan(
    layout: bytes, num_rows: int, window: int | None, num_kv_heads: int, device: torch.device
) -> TilePlan:
    positions, ends, *given = np.frombuffer(layout, np.int32).reshape(num_rows, -1)
    reaches = given[0] if given else np.arange(len(ends))
    # Tiles grow with the longest sequence, which bounds how often a key is copied.
    size = min(len(ends), 64 * int(np.clip(positions.max() // 512, 1, 8)))
    tiles = []
    for start, stop in pairwise([0, *_tile_ends(positions, size)]):
        queries = np.minimum(np.arange(start, start + size), stop - 1)
        keys = np.flatnonzero(ends[: reaches[stop - 1] + 1] > start)
        seen = (keys <= reaches[queries, None]) & (queries[:, None] < ends[keys])
        if window is not None:
            seen &= positions[queries, None] - positions[keys] < window
        tiles.append((queries, keys[seen.any(0)], seen[:, seen.any(0)]))
    most_keys = (CPU_BATCH_PAIRS if device.type == "cpu" else BATCH_PAIRS) // size
    batches = [_batch(members, num_kv_heads) for members in _similar(tiles, most_keys)]
    real_queries = [np.where(b.is_query[..., 0], b.query_lines, -1) for b in batches]
    by_query = _line_sums(real_queries, device)
    by_key = _line_sums([batch.key_lines.numpy() for batch in batches], device)
    sent = [TileBatch(*(_send(tensor, device) for tensor in batch)) for batch in batches]
    return TilePlan(sent, by_query, by_key)


_Tile = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Its queries, its keys, and which query sees which key."""


def _tile_ends(positions: np.ndarray, size: int) -> Iterator[int]:
    """A tile that is half full ends with a branch, since the next one has other keys."""
    branch_ends = np.flatnonzero(np.diff(positions) != 1) + 1
    end = 0
    while end + size < len(positions):
        near = branch_ends[(branch_ends >= end + size // 2) & (branch_ends <= end + size)]
        end = int(near[-1]) if len(near) else end + size
        yield end
    yield len(positions)


def _similar(tiles: list[_Tile], most_keys: int) -> Iterator[list[_Tile]]:
    members: list[_Tile] = []
    for tile in sorted(tiles, key=lambda tile: -len(tile[1])):
        width = len(members[0][1]) if members else 0
        is_full = (len(members) + 1) * width > most_keys
        if is_full or len(tile[1]) + len(tile[0]) < (1 - MOST_PADDING) * width:
            yield members
            members = []
        members.append(tile)
    yield members


def _batch(tiles: list[_Tile], num_kv_heads: int) -> TileBatch:
    width = -(-len(tiles[0][1]) // KEY_MULTIPLE) * KEY_MULTIPLE
    queries = np.stack([queries for queries, _, _ in tiles])
    keys = np.stack([np.pad(keys, (0, width - len(keys)), "edge") for _, keys, _ in tiles])
    seen = np.stack([np.pad(seen, ((0, 0), (0, width - seen.shape[1]))) for _, _, seen in tiles])
    mask = np.where(seen[..., seen.all((0, 1)).argmin() :], np.float32(0), np.float32(-np.inf))
    heads = np.arange(num_kv_heads)[:, None]
    return TileBatch(
        torch.from_numpy(queries[:, None] * num_kv_heads + heads),
        torch.from_numpy(np.diff(queries, prepend=-1)[:, None, :, None] > 0),
        torch.from_numpy(keys[:, None] * num_kv_heads + heads),
        torch.from_numpy(mask[:, None, :, None]),
    )


def _line_sums(lines_by_batch: list[np.ndarray], device: torch.device) -> LineSums:
    """A line of -1 is left out."""
    lines = np.concatenate([lines.ravel() for lines in lines_by_batch])
    order = lines.argsort(kind="stable")[(lines < 0).sum() :]
    starts = np.flatnonzero(np.diff(lines[order], prepend=-1))
    return LineSums(*(_send(torch.from_numpy(array), device) for array in (order, starts)))


def _send(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=device.type == "cuda")
