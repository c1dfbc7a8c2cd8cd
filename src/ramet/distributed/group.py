"""The learner's ranks. Rank 0 runs the loop, and the others join each collective call."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ParamSpec, TypeVar

import psutil
from torch import distributed

from ramet.errors import ClusterError

T = TypeVar("T")
P = ParamSpec("P")


@contextmanager
def on_loopback() -> Iterator[None]:
    """Keeps the process groups that are made meanwhile off the network, unless told otherwise."""
    loopback = next(name for name in psutil.net_if_addrs() if name.lower().startswith("lo"))
    added = {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"} - os.environ.keys()
    os.environ.update(dict.fromkeys(added, loopback))
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


class WorkerGroup:
    """The process group of the learner's ranks. With one rank, every call is a plain one."""

    def __init__(self, rank: int = 0, size: int = 1, control: Any = None) -> None:
        """`control` is the process group for Python objects, if it is not the default one."""
        self.rank, self.size, self._control = rank, size, control
        self.guard: Callable[[], AbstractContextManager[None]] = nullcontext
        """Entered around each shared call, to keep a signal from ending it halfway."""
        self._functions: list[Callable[..., Any]] = []
        self._in_call = rank > 0

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, self._control)
        return values

    def broadcast(self, value: Any = None) -> Any:
        """Rank 0's value, on every rank."""
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box, src=0, group=self._control)
        return box[0]

    def collective(self, function: Callable[P, T]) -> Callable[P, T]:
        """A function that all the ranks run when the first calls it.

        Every rank must share the same functions in the same order.
        """
        if self.size == 1:
            return function
        number = len(self._functions)
        self._functions.append(function)

        def call(*arguments: P.args, **keywords: P.kwargs) -> T:
            if self._in_call:  # The one before did not return.
                raise ClusterError("The ranks are out of step, after a failure in one of them.")
            with self.guard():
                self._in_call = True
                self.broadcast((number, arguments, keywords))
                result = function(*arguments, **keywords)
                self._in_call = False
            return result

        return call

    def serve(self) -> None:
        while (order := self.broadcast()) is not None:
            number, arguments, keywords = order
            self._functions[number](*arguments, **keywords)

    def shutdown(self) -> None:
        if not self._in_call:
            self.broadcast(None)
