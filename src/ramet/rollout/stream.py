"""Any number of groups through one worker, with few of them in memory and the engine kept full."""

import time
from collections.abc import Iterable, Iterator
from itertools import islice

from ramet.rollout.worker import LocalRolloutWorker
from ramet.types import Group, GroupRequest

BATCHES_AHEAD = 3
"""The responses under way, as a multiple of those that the engine generates at a time."""
ROUND_SECONDS = 5.0


def stream_groups(
    worker: LocalRolloutWorker, requests: Iterable[GroupRequest], max_rows: int
) -> Iterator[list[Group]]:
    """Graded groups, a few at a time and in the order in which they end.

    Unlike `take`, this never pauses the engine. A group that ends in one round is given up after
    the next, so that a slow grader has had time for it and generation does not wait.
    """
    waiting, batch_size = iter(requests), max(1, max_rows // worker.sampling.samples)
    batch = list(islice(waiting, batch_size))
    in_grading: list[int] = []
    round_end = time.monotonic() + ROUND_SECONDS

    def has_room() -> bool:
        num_playing = sum(len(group.logs) - len(group.ended) for group in worker.open.values())
        return bool(batch) and num_playing < BATCHES_AHEAD * max_rows

    def needs_attention() -> bool:
        return has_room() or (bool(worker.ended) and time.monotonic() > round_end)

    while batch or worker.open:
        while has_room():
            worker.submit(batch, {})
            batch = list(islice(waiting, batch_size))
        worker.play(until=needs_attention)
        is_last = not batch and len(worker.ended) == len(worker.open)
        if is_last or time.monotonic() > round_end:
            if in_grading:
                yield worker.finish(in_grading)
            in_grading, round_end = sorted(worker.ended), time.monotonic() + ROUND_SECONDS
