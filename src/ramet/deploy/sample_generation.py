"""Generates and grades what the store of `ramet sample` lacks, with an evaluation's worker."""

import logging
import time
from collections import deque
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from ramet.launch.local import ModelSetup
from ramet.launch.memory import explain_out_of_memory
from ramet.metrics.console import Display, duration
from ramet.rewards.referee import Referee
from ramet.rollout.stream import stream_groups
from ramet.runs.sample_store import SampleStore
from ramet.types import Group, GroupRequest, Stream

log = logging.getLogger(__name__)

RECENT_GROUPS = 64
"""task.max_failures is a share of so many groups, since a few failures can fill a small round."""


@explain_out_of_memory()
def generate_missing(
    setup: ModelSetup,
    checkpoint: Path | None,
    requests: Sequence[GroupRequest],
    referee: Referee,
    store: SampleStore,
    display: Display,
) -> None:
    missing = [request for request in requests if request.number not in store]
    store.keep_choices(setup.device_config.choices())
    referee.how_to_go_on = "sample again"
    setup.on_tokens = display.count_tokens
    policy = setup.load_for_generation(checkpoint)
    recent: deque[Group] = deque(maxlen=min(RECENT_GROUPS, len(missing)))
    with (
        setup.open_engine(policy) as engine,
        closing(setup.build_rollouts(engine)[Stream.EVAL]) as worker,
        display.phase("Sampling", len(requests), len(store)) as phase,
    ):
        worker.update_weights(policy.weights())
        start, tokens_before = time.monotonic(), engine.generated
        for groups in stream_groups(worker, missing, setup.limits.max_rows):
            recent += groups
            if len(recent) == recent.maxlen:
                referee.check_failures(groups if len(groups) > len(recent) else recent)
            store.add(groups)
            referee.settle(groups)  # It refuses a filter that these rewards cannot serve.
            tokens, seconds = engine.generated - tokens_before, time.monotonic() - start
            phase.reached(len(store), f"{tokens / seconds:.0f} tokens/s")
    log.info(f"Sampled {len(missing)} rows, with {tokens:,} tokens, in {duration(seconds)}.")
