"""Broadcasts the learner's weights to other processes, one tensor at a time.

On GPUs it is NCCL, from device to device. The group is apart from the default one, which the
learner's ranks and the receivers each have for their own purposes.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, distributed

TIMEOUT = timedelta(minutes=30)
HEADER_BYTES = 512
"""A tensor's name, shape and type are sent ahead of it, as JSON that is padded to this length."""


@dataclass(frozen=True, slots=True)
class WeightStream:
    """The receiving end. It can be sent to a process, and each pass over it receives one update."""

    place: str
    """Where the processes meet: a file if the port is None, else a host."""
    port: int | None
    receivers: int
    cuda: bool

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        group = _join(self)
        device = "cuda" if self.cuda else "cpu"
        header = torch.empty(HEADER_BYTES, dtype=torch.uint8, device=device)
        while described := json.loads(bytes(_broadcast(group, header).tolist())):
            name, shape, dtype = described
            weight = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
            yield name, _broadcast(group, weight)


class WeightSender:
    """The sending end. `stream` is for the receivers, which must all read while it sends."""

    def __init__(self, stream: WeightStream, device: torch.device) -> None:
        """A port of 0 is any free one."""
        self._store = _open_store(stream, is_server=True)
        self._device = device
        self.stream = stream if stream.port is None else replace(stream, port=self._store.port)

    def send(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, weight in weights:
            self._send_header([name, list(weight.shape), str(weight.dtype).removeprefix("torch.")])
            _broadcast(self._group, weight.contiguous())
        self._send_header([])

    @cached_property
    def _group(self) -> Any:
        return _new_group(self.stream, self._store, 0)

    def _send_header(self, value: list[Any]) -> None:
        text = json.dumps(value).encode().ljust(HEADER_BYTES)
        _broadcast(self._group, torch.tensor(list(text), dtype=torch.uint8, device=self._device))


@cache
def _join(stream: WeightStream) -> Any:
    store = _open_store(stream, is_server=False)
    return _new_group(stream, store, store.add("receivers", 1))


def _open_store(stream: WeightStream, *, is_server: bool) -> Any:
    stores: Any = distributed
    if stream.port is None:
        return stores.FileStore(stream.place, -1)
    return stores.TCPStore(stream.place, stream.port, is_master=is_server, timeout=TIMEOUT)


def _new_group(stream: WeightStream, store: Any, rank: int) -> Any:
    backends: Any = distributed
    kind = backends.ProcessGroupNCCL if stream.cuda else backends.ProcessGroupGloo
    return kind(store, rank, 1 + stream.receivers, TIMEOUT)


def _broadcast(group: Any, tensor: Tensor) -> Tensor:
    group.broadcast(tensor, 0).wait()
    return tensor
