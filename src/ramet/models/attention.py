"""The one hook into transformers, and the attention backends for a prefix tree.

The model sees one flat row of tokens with explicit positions. Only the backend that comes with the
call knows which token attends to which, so it applies causality, windows, soft-capping and sinks.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from ramet.kernels import attention, cpp
from ramet.kernels.attention import Layer, additive_mask
from ramet.types import Tokens

MIN_TILE = 64
IMPLEMENTATION = "ramet"


class AttentionBackend(Protocol):
    """Computes attention for one forward pass, in place of the model's own kernel."""

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All are [tokens, heads, head_dim]. Key and value may have fewer heads."""
        ...

    def for_compiled_layer(self) -> "AttentionBackend | None":
        """What the next layer needs, in a form that is the same for every layer.

        None has the layer run eagerly.
        """
        ...


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    ramet_backend: AttentionBackend,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        raise NotImplementedError("the model makes an attention mask of its own")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    layer = Layer(scale, sliding_window, softcap, s_aux)
    # Under autocast the rotary embedding leaves queries and keys in fp32, and values not.
    query, key, value = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
    return ramet_backend.attend(layer, query, key, value).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _attend)


class Tree:
    """Sequences as a prefix tree: each adds the tokens that it does not share with the last.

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
            shared = common_prefix(previous, sequence)
            start = len(self.tokens)
            self.tokens += sequence[shared:]
            self.positions += range(shared, len(sequence))
            self.ends += [0] * (len(sequence) - shared)
            path = path[:shared] + list(range(start, len(self.tokens)))
            for index in path:
                self.ends[index] = len(self.tokens)
            self.paths.append(path)
            previous = sequence


def common_prefix(first: Tokens, second: Tokens) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


class TiledBackend:
    """Attention within a tree: each token attends to its ancestors.

    One mask over the whole tree would be quadratic in the size of the group. So the queries are cut
    into tiles, and a tile is given only its own keys and those of its first token's ancestors.
    """

    def __init__(self, tree: Tree, device: torch.device) -> None:
        num_tokens = len(tree.tokens)
        # Tiles grow with the longest sequence, which bounds how often a key is copied.
        tile = min(num_tokens, max(MIN_TILE, max(tree.positions) // 4))
        positions, ends = torch.tensor(tree.positions), torch.tensor(tree.ends)
        starts = torch.arange(0, num_tokens, tile)[:, None]
        queries = (starts + torch.arange(tile)).clamp(max=num_tokens - 1)
        needed = (torch.arange(num_tokens) < starts + tile) & (ends > starts)
        # Shorter key lists are filled up with unneeded keys, which `allowed` then rules out.
        keys = (~needed).byte().argsort(dim=1, stable=True)[:, : int(needed.sum(1).max())]
        self._queries, self._keys = queries.to(device), keys.to(device)
        self._positions, self._ends = positions.to(device), ends.to(device)
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        num_tokens = query.shape[0]
        mask = self._mask(layer.window, query.dtype)
        query = _gather_tiles(query, self._queries)
        key, value = _gather_tiles(key, self._keys), _gather_tiles(value, self._keys)
        tiles = attention.masked_attention(layer, query, key, value, mask)
        return tiles.transpose(1, 2).flatten(0, 1)[:num_tokens]

    def for_compiled_layer(self) -> "TiledBackend | None":
        """Torch would compile again for a single tile, which is too little work to repay it."""
        return self if len(self._queries) > 1 else None

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """[tiles, 1, queries, keys]. Eager layers with the same window share one."""
        if torch.compiler.is_compiling():
            return self._new_mask(window, dtype)
        if window not in self._masks:
            self._masks[window] = self._new_mask(window, dtype)
        return self._masks[window]

    def _new_mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        queries, keys = self._queries[:, None, :, None], self._keys[:, None, None, :]
        allowed = (keys <= queries) & (queries < self._ends[keys])
        distance = self._positions[queries] - self._positions[keys]
        return additive_mask(allowed, distance, window, dtype)


class VarlenBackend:
    """Attention within a tree by FlashAttention, which needs no mask.

    The tokens that a sequence adds to the tree are its queries, and its whole path gives its keys.
    """

    def __init__(self, tree: Tree, device: torch.device) -> None:
        query_starts, paths = [0], []
        for path in tree.paths:
            if path and path[-1] >= query_starts[-1]:
                query_starts.append(path[-1] + 1)
                paths.append(path)
        key_starts = [0, *accumulate(map(len, paths))]
        self._query_starts = torch.tensor(query_starts, dtype=torch.int32, device=device)
        self._key_starts = torch.tensor(key_starts, dtype=torch.int32, device=device)
        self._keys = torch.tensor([index for path in paths for index in path], device=device)
        # Kept as a tensor's size, which a compiled layer lets vary.
        self._longest = torch.empty(max(map(len, paths)), device=device)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value = key.index_select(0, self._keys), value.index_select(0, self._keys)
        return attention.varlen_attention(
            layer, query, key, value, self._query_starts, self._key_starts, self._longest.shape[0]
        )

    def for_compiled_layer(self) -> "VarlenBackend | None":
        return self if len(self._longest) > 1 else None


class CppBackend:
    """Attention within a tree by ramet's kernel for a CPU, which takes the tree as it is."""

    def __init__(self, tree: Tree) -> None:
        self._positions = torch.tensor(tree.positions, dtype=torch.int32)
        self._ends = torch.tensor(tree.ends, dtype=torch.int32)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        settings = self._positions, self._ends, layer.scale, layer.window or 0
        result: Tensor = cpp.tree_attention(query, key, value, *settings)[0]
        return result

    def for_compiled_layer(self) -> "CppBackend | None":
        return self if len(self._ends) > 1 else None


def tree_backend(tree: Tree, device: torch.device, kernel: str) -> AttentionBackend:
    """`kernel` is that of `Kernels.packs`."""
    if kernel == "cpp":
        return CppBackend(tree)
    if kernel == "varlen":
        return VarlenBackend(tree, device)
    return TiledBackend(tree, device)


def _gather_tiles(states: Tensor, index: Tensor) -> Tensor:
    """From [tokens, heads, head_dim], by [tiles, width], to [tiles, heads, width, head_dim]."""
    gathered = states.index_select(0, index.flatten())
    return gathered.view(*index.shape, *states.shape[1:]).transpose(1, 2)
