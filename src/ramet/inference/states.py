"""A hybrid's recurrent states, which the engine holds beside its KV cache.

A seat is the index of one sequence's states in every layer. Unlike keys, a state is overwritten by
each token. So a fork copies it, and it cannot go back to an earlier token.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from ramet.kernels.convolution import convolve_windows
from ramet.kernels.recurrent import ScanInputs, scan_levels, step
from ramet.models.device import upload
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
        """Other tensors on the same memory, for `step`."""

    @property
    def seat_bytes(self) -> int:
        return sum(map(prod, self._mixers.state_shapes)) * torch.float32.itemsize

    def allocate(self, num_seats: int) -> None:
        """Makes so many seats, from `FIRST_SEAT` on. Each must be written before it is read."""
        self.free()
        for shape in self._mixers.state_shapes:
            self.tensors.append(torch.empty(FIRST_SEAT + num_seats, *shape, device=self._device))
            self.tensors[-1][:FIRST_SEAT] = 0
        self._aliases = [x if x.is_meta else from_dlpack(x) for x in self.tensors]

    def free(self) -> None:
        self.tensors, self._aliases = [], []

    def copy(self, copies: Sequence[tuple[int, int]]) -> None:
        """Copies from the first seat of each pair to the second. All are read before any write."""
        sources, targets = upload(torch.tensor(copies), self._device).T
        for states in self.tensors:
            states.index_copy_(0, targets, states.index_select(0, sources))

    def for_decode(self, seats: Tensor) -> "DecodeMixer":
        """For one pass of one token a row. It reads no value on the host."""
        return DecodeMixer(list(zip(self.tensors, self._aliases, strict=True)), seats)

    def for_prefill(self, depths: Sequence[int], saves: Mapping[int, int]) -> "PrefillMixer":
        """For one pass over a tree, whose tokens have these depths, as `Tree.positions` are.

        `saves` has, for each seat to write, the token after which its states are taken.
        """
        tree = TreeMixer(depths, self._mixers, self._device, saves.values())
        return PrefillMixer(list(self.tensors), tree, saves)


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
        return step(inputs, *self.tensors.pop(0), self.seats)

    def for_compiled_layer(self, num_calls: int) -> "DecodeMixer":
        return DecodeMixer([self.tensors.pop(0) for _ in range(num_calls)], self.seats)


class PrefillMixer:
    """Mixes within a tree. Each call takes the next tensor of states, and saves some into it."""

    def __init__(self, tensors: list[Tensor], tree: TreeMixer, saves: Mapping[int, int]) -> None:
        self._tensors, self._tree = tensors, tree
        device = tensors[0].device
        self._seats = upload(torch.tensor(list(saves)), device)
        self._windows = upload(tree.windows(list(saves.values()))[1:], device)
        self._saves_by_level = []
        for level in tree.levels:
            segments = {segment.tokens[-1]: index for index, segment in enumerate(level)}
            pairs = [(seat, segments[token]) for seat, token in saves.items() if token in segments]
            self._saves_by_level.append(upload(torch.tensor(pairs), device).T if pairs else None)

    def convolve(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        states = self._tensors.pop(0)
        states[self._seats] = gather_windows(input, self._windows).transpose(0, 1).float()
        return self._tree.convolve(input, weight, bias)

    def scan(self, inputs: ScanInputs) -> Tensor:
        states, tree = self._tensors.pop(0), self._tree
        levels = scan_levels(inputs, tree.segments, tree.mixers.scan_kernel, keeps_last=True)
        outputs = []
        for (output, last), saves in zip(levels, self._saves_by_level, strict=True):
            outputs.append(output)
            if saves is not None and last is not None:
                seats, segments = saves
                states[seats] = last[segments]
        return torch.cat(outputs)[tree.segments.places]

    def for_compiled_layer(self, num_calls: int) -> None:
        """Prefills are too few to repay compiling."""
