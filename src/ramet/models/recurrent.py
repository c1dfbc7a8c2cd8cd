"""Convolutions and recurrences within a prefix tree: each token follows its parent.

A recurrence runs over segments, level by level. Each starts from the last state of a segment in
the level before, so a prompt is read once, and its responses' gradients meet in its state.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ramet.kernels.convolution import convolve_row, convolve_windows
from ramet.kernels.recurrent import ScanInputs, Segments, tree_scan
from ramet.models.device import upload

MIN_SHARED = 16
"""Fewer tokens before a fork are read again by each branch, which costs less than a level."""
PADDED_SEGMENT = {"cpu": 64, "cuda": 256}
"""The longest segment for torch's kernel. Its work is quadratic, but a GPU pays for each level."""


@dataclass(frozen=True, slots=True)
class ConvShape:
    channels: int
    width: int


@dataclass(frozen=True, slots=True)
class ScanShape:
    num_heads: int
    num_key_heads: int
    key_dim: int
    value_dim: int
    is_delta_rule: bool


@dataclass(frozen=True, slots=True)
class Mixers:
    """A hybrid's convolutions and recurrences, and the kernels that they run on in a pack."""

    calls: tuple[ConvShape | ScanShape, ...]
    """Every call in a forward pass, in order."""
    conv_kernel: str = "torch"
    """torch or causal_conv1d."""
    scan_kernel: str = "torch"
    """torch or fla."""

    @property
    def reach(self) -> int:
        """How many earlier tokens a convolution reads."""
        return max((c.width - 1 for c in self.calls if isinstance(c, ConvShape)), default=0)

    @property
    def state_shapes(self) -> list[tuple[int, ...]]:
        """For each call, what a sequence carries from one token to the next."""
        return [
            (self.reach, call.channels)
            if isinstance(call, ConvShape)
            else (call.num_heads, call.value_dim, call.key_dim)
            for call in self.calls
        ]


class Segment(NamedTuple):
    tokens: list[int]
    source: int
    """The index of its parent in the level before."""


class TreeMixer:
    """A `MixerBackend` for tokens in depth-first order, given the depth of each.

    A segment ends at each of the tokens `kept`, so that the state after it can be had.
    """

    def __init__(
        self,
        depths: Sequence[int],
        mixers: Mixers,
        device: torch.device,
        kept: Collection[int] = (),
    ) -> None:
        self.mixers, self._parents = mixers, _parents(depths)
        seams = _seams(self._parents, mixers.reach)
        self._seams = upload(torch.tensor(seams, dtype=torch.long), device)
        self._windows = upload(self.windows(seams), device)
        is_padded = mixers.scan_kernel == "torch"
        limit = PADDED_SEGMENT.get(device.type, 64) if is_padded else len(depths)
        self.levels = _levels(self._parents, set(kept), limit)
        self.segments = _as_tensors(self.levels, len(depths), is_padded, device)

    def windows(self, tokens: Sequence[int]) -> Tensor:
        """[reach + 1, tokens]: these tokens after their ancestors, with -1 for none."""
        rows = [list(tokens)]
        for _ in range(self.mixers.reach):
            rows.append([-1 if token < 0 else self._parents[token] for token in rows[-1]])
        return torch.tensor(rows[::-1], dtype=torch.long)

    def convolve(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Convolves the flat row, and then again the few tokens whose ancestors lie elsewhere."""
        flat = convolve_row(input, weight, bias, self.mixers.conv_kernel)
        windows = gather_windows(input, self._windows)
        return flat.index_copy(0, self._seams, convolve_windows([*windows], weight, bias))

    def scan(self, inputs: ScanInputs) -> Tensor:
        return tree_scan(inputs, self.segments, self.mixers.scan_kernel)

    def for_compiled_layer(self, num_calls: int) -> "TreeMixer | None":
        """Torch would compile again for a size of 1, which is too little work to repay it."""
        return self if min(len(self._seams), len(self.segments.table)) > 1 else None


def gather_windows(input: Tensor, windows: Tensor) -> Tensor:
    """The inputs at `windows`, and zeros at -1."""
    # Compiled for a CPU, the gradient of indexing adds in no fixed order. That of `gather` does.
    index = windows.clamp(min=0).view(-1, 1).expand(-1, input.shape[1])
    return input.gather(0, index).view(*windows.shape, -1) * (windows >= 0)[..., None]


def _parents(depths: Sequence[int]) -> list[int]:
    """Each token's parent, or -1."""
    latest, parents = {-1: -1}, []
    for token, depth in enumerate(depths):
        parents.append(latest[depth - 1])
        latest[depth] = token
    return parents


def _seams(parents: list[int], reach: int) -> list[int]:
    """The tokens whose `reach` nearest ancestors are not just the tokens before them."""
    seams, start = [], 0
    for token, parent in enumerate(parents):
        if parent < 0 or parent != token - 1:
            start = token
        if token - start < reach:
            seams.append(token)
    return seams


def _levels(parents: list[int], kept: set[int], limit: int) -> list[list[Segment]]:
    """Cuts the tree into segments of at most `limit` tokens."""
    num_children = Counter(parents)
    levels: list[list[Segment]] = []
    # For each token, the segment that its children continue: its level, source and length so far.
    open_segments: list[tuple[int, int, int]] = []
    for token, parent in enumerate(parents):
        level, source, length = (0, 0, 0) if parent < 0 else open_segments[parent]
        length += 1
        is_shared = num_children[token] > 1 and length >= MIN_SHARED
        if is_shared or length == limit or token in kept or not num_children[token]:
            tokens = [token]
            while len(tokens) < length:
                tokens.append(parents[tokens[-1]])
            if level == len(levels):
                levels.append([])
            levels[level].append(Segment(tokens[::-1], source))
            level, source, length = level + 1, len(levels[level]) - 1, 0
        open_segments.append((level, source, length))
    return levels


def _as_tensors(
    levels: list[list[Segment]], num_tokens: int, is_padded: bool, device: torch.device
) -> Segments:
    tokens: list[int] = []
    places, sources, table = [0] * num_tokens, [], []
    for level, segments in enumerate(levels):
        longest = max(len(segment.tokens) for segment in segments)
        for segment, source in segments:
            for place, token in enumerate(segment, len(tokens)):
                places[token] = place
            tokens += segment + segment[-1:] * (longest - len(segment) if is_padded else 0)
            sources.append(source)
            table.append((level, len(segment)))
    lengths = [length for _, length in table]
    indices = [
        upload(torch.tensor(values), device) for values in (tokens, places, sources, lengths)
    ]
    return Segments._make([*indices, torch.tensor(table)])
