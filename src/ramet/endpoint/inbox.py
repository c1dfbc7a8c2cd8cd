"""The calls that arrive under one key, on their way from the server's thread to the model's."""

import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field

from ramet.endpoint.protocol import Answer, ApiError, ChatRequest


@dataclass(slots=True, eq=False)
class Call:
    request: ChatRequest
    answer: Future[Answer] = field(default_factory=Future)
    is_abandoned: bool = False
    """Whether its caller has hung up before the answer."""


def ended() -> ApiError:
    return ApiError(
        "This key is not valid, or its episode has ended.", "invalid_api_key", status=401
    )


class Inbox:
    """Calls in the order of their arrival."""

    def __init__(self, *, remembers: bool) -> None:
        """If it `remembers`, a call that is tried again gets the answer to its first attempt."""
        self._lock = threading.Lock()
        self._waiting: deque[Call] = deque()
        self._earlier: list[Call] | None = [] if remembers else None
        self._arrival = Future[None]()
        self.is_closed = False

    def put(self, request: ChatRequest, *, is_retry: bool) -> Call:
        """An equal request is a new sample, unless it says otherwise or its twin got no answer."""
        with self._lock:
            if self.is_closed:
                raise ended()
            twins = [call for call in self._earlier or () if call.request == request]
            repeated = [call for call in twins if call.is_abandoned] or (twins if is_retry else [])
            if repeated:
                repeated[-1].is_abandoned = False
                return repeated[-1]
            self._waiting.append(call := Call(request))
            if self._earlier is not None:
                self._earlier.append(call)
            self._announce()
            return call

    def arrival(self) -> Future[None]:
        """It is done once there is a call to take, or the inbox has been closed."""
        with self._lock:
            if self._arrival.done() and not (self._waiting or self.is_closed):
                self._arrival = Future()
            return self._arrival

    def take(self) -> Call | None:
        with self._lock:
            return self._waiting.popleft() if self._waiting else None

    def close(self) -> None:
        """Refuses the calls that have not been taken, and all later ones."""
        with self._lock:
            self.is_closed = True
            while self._waiting:
                self._waiting.popleft().answer.set_exception(ended())
            self._announce()

    def _announce(self) -> None:
        if not self._arrival.done():
            self._arrival.set_result(None)
