"""Convolutions and recurrences within a prefix tree: each token follows its parent.

A recurrence runs over segments, level by level. Each starts from the last state of a segment in
the level before, so a prompt is read once, and its responses' gradients meet in its state.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ramet.kernels.recurrent import (
    ScanInputs,
    convolve_row,
    convolve_windows,
    scan_padded,
    scan_varlen,
)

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
    """The index of its parent in the level before. In the first level, its root's number."""


class Level(NamedTuple):
    """Segments that are read in one call."""

    lengths: list[int]
    sources: Tensor
    is_real: Tensor
    """[segments, longest]."""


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
        self._mixers, self._parents = mixers, _parents(depths)
        seams = _seams(self._parents, mixers.reach)
        self._seams = torch.tensor(seams, dtype=torch.long, device=device)
        self._windows = self.windows(seams).to(device)
        self.ends: list[list[int]] = []
        """The last token of each segment, by level."""
        self._levels: list[Level] = []
        if any(isinstance(call, ScanShape) for call in mixers.calls):
            self._lay_out(device, kept)

    def _lay_out(self, device: torch.device, kept: Collection[int]) -> None:
        is_padded = self._mixers.scan_kernel == "torch"
        limit = PADDED_SEGMENT.get(device.type, 64) if is_padded else len(self._parents)
        order: list[int] = []
        places = [0] * len(self._parents)
        self._sizes = []
        for segments in _levels(self._parents, set(kept), limit):
            lengths, start = [len(segment.tokens) for segment in segments], len(order)
            longest = max(lengths)
            for tokens, _ in segments:
                for place, token in enumerate(tokens, len(order)):
                    places[token] = place
                order += tokens + tokens[-1:] * (longest - len(tokens) if is_padded else 0)
            sources = torch.tensor([segment.source for segment in segments], device=device)
            is_real = torch.arange(longest) < torch.tensor(lengths)[:, None]
            self._levels.append(Level(lengths, sources, is_real.to(device)))
            self._sizes.append(len(order) - start)
            self.ends.append([segment.tokens[-1] for segment in segments])
        self._order = torch.tensor(order, device=device)
        self._places = torch.tensor(places, device=device)

    def windows(self, tokens: Sequence[int]) -> Tensor:
        """[reach + 1, tokens]: these tokens, after their ancestors, the oldest first.

        What precedes the roots is counted down from -1, with `reach` places for each root.
        """
        parents, reach = self._parents, self._mixers.reach
        roots = [token for token, parent in enumerate(parents) if parent < 0]
        before = {root: -1 - number * reach for number, root in enumerate(roots)}
        rows = [list(tokens)]
        for _ in range(reach):
            rows.append([t - 1 if t < 0 else before.get(t, parents[t]) for t in rows[-1]])
        return torch.tensor(rows[::-1], dtype=torch.long)

    def convolve(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, before: Tensor | None = None
    ) -> Tensor:
        """Convolves the flat row, and then again the few tokens whose ancestors lie elsewhere."""
        flat = convolve_row(input, weight, bias, self._mixers.conv_kernel)
        windows = gather_windows(input, self._windows, before)
        return flat.index_copy(0, self._seams, convolve_windows([*windows], weight, bias))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def scan(self, inputs: ScanInputs) -> Tensor:
        """It is left out of a compiled layer, since every tree has other levels."""
        return self.gather([output for output, _ in self.scan_levels(inputs)])

    def scan_levels(
        self, inputs: ScanInputs, state: Tensor | None = None, *, keeps_last: bool = False
    ) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Each level's outputs and last states. `state` has the one before each root."""
        parts = [
            [None] * len(self._sizes)
            if tensor is None
            else tensor.index_select(0, self._order).split_with_sizes(self._sizes)
            for tensor in inputs
        ]
        for level, *tensors in zip(self._levels, *parts, strict=True):
            part, keeps = ScanInputs(*tensors), keeps_last or level is not self._levels[-1]
            state = None if state is None else state.index_select(0, level.sources)
            with torch.autocast(inputs.value.device.type, enabled=False):
                if self._mixers.scan_kernel == "fla":
                    output, state = scan_varlen(part, level.lengths, state, keeps_state=keeps)
                else:
                    output, state = scan_padded(part, level.is_real, state, keeps_state=keeps)
            yield output, state

    def gather(self, outputs: list[Tensor]) -> Tensor:
        """The levels' outputs, in the order of the tree."""
        return torch.cat(outputs).index_select(0, self._places)

    def for_compiled_layer(self, num_calls: int) -> "TreeMixer | None":
        return self if len(self._seams) > 1 else None


def gather_windows(input: Tensor, windows: Tensor, before: Tensor | None) -> Tensor:
    """The inputs at `windows`. `before` is [roots, reach, channels], or None for zeros."""
    if before is not None:
        return torch.cat([input, before.flip(0).flatten(0, 1).to(input.dtype)])[windows]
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
    num_children, num_roots = Counter(parents), 0
    levels: list[list[Segment]] = []
    # For each token, the segment that its children continue: its level, source and length so far.
    open_segments: list[tuple[int, int, int]] = []
    for token, parent in enumerate(parents):
        level, source, length = (0, num_roots, 0) if parent < 0 else open_segments[parent]
        num_roots, length = num_roots + (parent < 0), length + 1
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
