"""What the engine has written for a rollout: all that a checkpoint keeps of an unfinished one.

An agent's state cannot be saved. So a resume plays the rollout again from its start, and answers
its requests from the log for as long as they are the same as before.
"""

import zlib
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from ramet.inference.base import SamplingParams
from ramet.types import Completion, Tokens


@dataclass(frozen=True, slots=True)
class Reply:
    """The engine's answer to one request, or as much as it has written of it."""

    request_checksum: int
    completion: Completion
    is_finished: bool = False

    def to_json(self) -> dict[str, Any]:
        written = self.completion
        return {
            "request_checksum": self.request_checksum,
            "token_ids": written.token_ids,
            "logprobs": written.logprobs,
            "entropy": written.entropy,
            "truncated": written.truncated,
            "is_finished": self.is_finished,
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Reply":
        token_ids, logprobs = tuple(saved["token_ids"]), tuple(saved["logprobs"])
        completion = Completion(token_ids, logprobs, saved["entropy"], saved["truncated"])
        return cls(saved["request_checksum"], completion, saved["is_finished"])


GroupReplies = dict[int, list[list[Reply]]]
"""By the number of a group's request, the replies of each of its rollouts."""


@dataclass(frozen=True, slots=True)
class CarriedGroup:
    """A group that one step leaves to a later one."""

    first_step: int
    replies: list[list[Reply]]

    def num_tokens(self) -> int:
        return sum(len(reply.completion.token_ids) for log in self.replies for reply in log)

    def to_json(self) -> dict[str, Any]:
        replies = [[reply.to_json() for reply in log] for log in self.replies]
        return {"first_step": self.first_step, "replies": replies}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "CarriedGroup":
        return cls(saved["first_step"], [[*map(Reply.from_json, log)] for log in saved["replies"]])


class ReplyLog:
    """One rollout's replies, in the order of its requests."""

    def __init__(self, saved: Iterable[Reply] = ()) -> None:
        self.replies = list(saved)
        self._index = -1

    @property
    def current(self) -> Reply:
        return self.replies[self._index]

    def begin(self, prompt: Tokens, params: SamplingParams) -> None:
        """Moves on to this request. If it is not the saved one, no later reply holds either."""
        self._index += 1
        checksum = _checksum(prompt, params)
        if self._index == len(self.replies) or self.current.request_checksum != checksum:
            self.replies[self._index :] = [Reply(checksum, params.written)]

    def update(self, completion: Completion, *, is_finished: bool) -> None:
        updated = replace(self.current, completion=completion, is_finished=is_finished)
        self.replies[self._index] = updated


def _checksum(prompt: Tokens, params: SamplingParams) -> int:
    context = array("q", prompt + params.history + params.written.token_ids)
    settings = f"{params.max_tokens} {params.distribution.temperature}"
    return zlib.crc32(context, zlib.crc32(settings.encode()))
