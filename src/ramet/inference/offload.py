"""The engine and the learner take turns, so each can lend its memory to the other."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, UntypedStorage

from ramet.distributed.fsdp import to_local
from ramet.inference.tables import next_power_of_two
from ramet.models.policy import Policy


@dataclass(slots=True)
class Offloader:
    """Moves tensors to main memory and back.

    It empties their storages, so every view of them lets go, a shard's included. None of them may
    be used until `restore`.
    """

    tensors: Callable[[], Iterable[Tensor]]
    policy: Policy
    """The one that generates. What it shares with the tensors stays."""
    host_bytes: Callable[[], float]
    """How much main memory the copies may take."""
    moved: list[tuple[UntypedStorage, Tensor]] = field(default_factory=list)

    def movable_bytes(self) -> int:
        return sum(storage.nbytes() for storage in self._movable())

    def offload(self) -> None:
        for storage in self._movable():
            # Torch keeps a pinned buffer for the next time, so only the first is slow to make.
            pins = storage.device.type == "cuda"
            copy = torch.empty(storage.nbytes(), dtype=torch.uint8, device="cpu", pin_memory=pins)
            copy.untyped_storage().copy_(storage)
            self.moved.append((storage, copy))
            storage.resize_(0)
        torch.cuda.empty_cache()

    def restore(self) -> None:
        """If it is interrupted, it can be called again."""
        while self.moved:
            storage, copy = self.moved[-1]
            storage.resize_(copy.nbytes)
            storage.copy_(copy.untyped_storage())
            self.moved.pop()

    def _movable(self) -> list[UntypedStorage]:
        """Each storage once, as far as main memory has room."""
        seen = {weight.untyped_storage().data_ptr() for weight in self.policy.parameters()}
        room_bytes = self.host_bytes() - sum(next_power_of_two(c.nbytes) for _, c in self.moved)
        movable = []
        for tensor in map(to_local, self.tensors()):
            storage = tensor.untyped_storage()
            pinned_bytes = next_power_of_two(storage.nbytes())  # As torch rounds them.
            is_new = storage.nbytes() and storage.data_ptr() not in seen
            is_on_card = storage.device == self.policy.device and storage.resizable()
            if is_new and is_on_card and pinned_bytes <= room_bytes:
                seen.add(storage.data_ptr())
                room_bytes -= pinned_bytes
                movable.append(storage)
        return movable


class WeightMirror:
    """An engine's copy of the trained weights on a CPU, which takes no memory while it sleeps.

    The copy may be used only between `fill` and `empty`.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.source: list[tuple[str, Tensor]] = []
        """The learner's own tensors. They must not change before the engine's next update."""
        storages = (weight.untyped_storage() for weight in policy.weights().values())
        self._storages = [(storage, storage.nbytes()) for storage in storages]

    def fill(self) -> None:
        for storage, nbytes in self._storages:
            if not storage.nbytes():
                storage.resize_(nbytes)
        self._policy.update(self.source)

    def empty(self) -> None:
        for storage, _ in self._storages if self.source else ():
            storage.resize_(0)
