"""A hybrid's recurrent states, which the engine holds beside its KV cache.

A seat is the index of one sequence's states in every layer. Unlike keys, a state is overwritten by
each token. So a fork copies it, and it cannot go back to an earlier token.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from ramet.kernels import recurrent
from ramet.kernels.convolution import convolve_windows
from ramet.kernels.recurrent import ScanInputs
from ramet.models.recurrent import Mixers, TreeMixer, gather_windows

SPARE_SEAT = 0
"""The seat of all rows of padding. What it holds means nothing."""
EMPTY_SEAT = 1
"""The states before any token. It is only ever read."""
FIRST_SEAT = 2


class RecurrentStates:
    """The states of every convolution and recurrence, by seat and in fp32."""

    def __init__(self, mixers: Mixers, device: torch.device) -> None:
        self._mixers, self._device = mixers, device
        self.tensors: list[Tensor] = []
        self._aliases: list[Tensor] = []
        """Other tensors on the same memory, for `recurrent.step`."""

    @property
    def seat_bytes(self) -> int:
        return sum(map(prod, self._mixers.state_shapes)) * torch.float32.itemsize

    def allocate(self, num_seats: int) -> None:
        """Makes so many seats, from `FIRST_SEAT` on. Each must be written before it is read."""
        self.free()
        for shape in self._mixers.state_shapes:
            self.tensors.append(torch.empty(FIRST_SEAT + num_seats, *shape, device=self._device))
            self.tensors[-1][:FIRST_SEAT] = 0
        self._aliases = [x if x.is_meta else torch.from_dlpack(x) for x in self.tensors]

    def free(self) -> None:
        self.tensors, self._aliases = [], []

    def copy(self, copies: Sequence[tuple[int, int]]) -> None:
        """Copies from the first seat of each pair to the second. All are read before any write."""
        sources, targets = torch.tensor(copies, device=self._device).T
        for states in self.tensors:
            states.index_copy_(0, targets, states.index_select(0, sources))

    def for_decode(self, seats: Tensor) -> "DecodeMixer":
        """For one pass of one token a row. It reads no value on the host."""
        return DecodeMixer(list(zip(self.tensors, self._aliases, strict=True)), seats)

    def for_prefill(
        self, depths: Sequence[int], saves: Mapping[int, int], starts: Sequence[int] | None = None
    ) -> "PrefillMixer":
        """For one pass over a tree, whose tokens have these depths, as `Tree.positions` are.

        `saves` has, for each seat to write, the token whose states go there. `starts` has the seat
        that each root continues from, if they do not begin their sequences.
        """
        tree = TreeMixer(depths, self._mixers, self._device, saves.values())
        return PrefillMixer(list(self.tensors), tree, saves, starts)


@dataclass(slots=True)
class DecodeMixer:
    """Each call takes the next tensor of states, and moves those of `seats` on by one token."""

    tensors: list[tuple[Tensor, Tensor]]
    """The states, each with its alias."""
    seats: Tensor

    def convolve(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        states, _ = self.tensors.pop(0)
        window = [*states[self.seats].to(input.dtype).unbind(1), input]
        states[self.seats] = torch.stack(window, 1)[:, 1:].float()
        return convolve_windows(window, weight, bias)

    def scan(self, inputs: ScanInputs) -> Tensor:
        return recurrent.step(inputs, *self.tensors.pop(0), self.seats)

    def for_compiled_layer(self, num_calls: int) -> "DecodeMixer":
        return DecodeMixer([self.tensors.pop(0) for _ in range(num_calls)], self.seats)


class PrefillMixer:
    """Mixes within a tree. Each call takes the next tensor of states, and saves some into it."""

    def __init__(
        self,
        tensors: list[Tensor],
        tree: TreeMixer,
        saves: Mapping[int, int],
        starts: Sequence[int] | None,
    ) -> None:
        self._tensors, self._tree = tensors, tree
        device = tensors[0].device
        self._starts = None if starts is None else torch.tensor(starts, device=device)
        self._seats = torch.tensor(list(saves), dtype=torch.long, device=device)
        self._windows = tree.windows(list(saves.values()))[1:].to(device)
        self._saves_by_level = []
        for level in tree.levels:
            segments = {segment.tokens[-1]: index for index, segment in enumerate(level)}
            pairs = [(seat, segments[token]) for seat, token in saves.items() if token in segments]
            self._saves_by_level.append(torch.tensor(pairs, device=device).T if pairs else None)

    def convolve(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        states, before = self._next()
        if len(self._seats):
            states[self._seats] = (
                gather_windows(input, self._windows, before).transpose(0, 1).float()
            )
        return self._tree.convolve(input, weight, bias, before)

    def scan(self, inputs: ScanInputs) -> Tensor:
        states, before = self._next()
        layout, kernel = self._tree.segments, self._tree.mixers.scan_kernel
        levels = recurrent.scan_levels(inputs, layout, kernel, before, keeps_last=True)
        outputs = []
        for (output, last), saves in zip(levels, self._saves_by_level, strict=True):
            outputs.append(output)
            if saves is not None and last is not None:
                seats, segments = saves
                states[seats] = last[segments]
        return torch.cat(outputs)[layout.places]

    def for_compiled_layer(self, num_calls: int) -> None:
        """Prefills are too few to repay compiling."""

    def _next(self) -> tuple[Tensor, Tensor | None]:
        """This call's states, and a copy of those that the roots start from."""
        states = self._tensors.pop(0)
        return states, None if self._starts is None else states[self._starts]
