"""Rollouts from Ray actors, which generate and grade while the learner trains."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from ramet.config import Config
from ramet.errors import ClusterError, UsageError, first_line
from ramet.model.device import Placement
from ramet.records import Draw, Group, Stream
from ramet.rollout.rollouts import Sources
from ramet.runtime.actor import RolloutWorker, Setup, as_arrays
from ramet.runtime.relay import Relay
from ramet.runtime.shipping import code_files, real_specs

log = logging.getLogger(__name__)

RETRIES = 3
"""How often a batch may outlive its worker. One that kills every worker must not do so for ever."""
PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Whatever its name says, this means loopback only.
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
}
"""Ray reads these as it is imported, and its own processes inherit them."""


class Actors:
    """A batch carries the weights that it is to be generated with, and their version.

    So a worker has no state that matters: Ray replaces a dead one, and gives it its batches again.
    """

    def __init__(self, ray: Any, workers: Sequence[Any], dtype: torch.dtype) -> None:
        self._ray, self._count, self._turns, self._dtype = ray, len(workers), cycle(workers), dtype
        self._version, self._weights = 0, None
        self._relay = Relay()

    def sources(self, weights: Callable[[], dict[str, Tensor]]) -> Sources:
        """`weights` gives the learner's, whole."""
        return {stream: _Remote(self, weights) for stream in (Stream.TRAIN, Stream.EVAL)}

    def publish(self, weights: dict[str, Tensor]) -> None:
        self._version += 1
        self._weights = self._ray.put(as_arrays(weights, self._dtype))

    def start(self, draws: Sequence[Draw]) -> list[Any]:
        shares = filter(None, (draws[i :: self._count] for i in range(self._count)))
        return [next(self._turns).generate.remote(s, self._version, self._weights) for s in shares]

    def finish(self, batch: Any) -> list[Group]:
        try:
            return self._relay.groups([self._ray.get(batch)])
        except self._ray.exceptions.RayTaskError as error:
            raise ClusterError(f"A rollout worker failed: {error}") from None
        except self._ray.exceptions.RayError as error:
            raise ClusterError(
                f"A rollout worker is lost, and Ray could not replace it ({first_line(error)}). If "
                "it ran out of memory, lower rollout.max_rows or rollout.cache_gb."
            ) from None


class _Remote:
    def __init__(self, actors: Actors, weights: Callable[[], dict[str, Tensor]]) -> None:
        self._actors, self._whole = actors, weights
        self._batches: list[Any] = []

    def load(self, weights: dict[str, Tensor]) -> None:
        self._actors.publish(self._whole())  # With several ranks, `weights` are only shards.

    def submit(self, draws: Sequence[Draw]) -> None:
        self._batches += self._actors.start(draws)

    def take(self) -> list[Group]:
        return self._actors.finish(self._batches.pop(0))


@contextmanager
def started_actors(config: Config, placement: Placement, first_gpu: int) -> Iterator[Actors]:
    """On a private Ray, the workers have the GPUs from `first_gpu` on."""
    cluster, cuda = config.cluster, placement.device.type == "cuda"
    with _connected(config) as (ray, private):
        wanted = {"CPU": 1} | ({"GPU": 1} if cuda and not private else {})
        for name in wanted:
            if ray.cluster_resources().get(name, 0) < cluster.rollout_workers:
                log.warning(
                    "The Ray cluster has no %s for some rollout workers. The run waits until it "
                    "has; or lower cluster.rollout_workers.",
                    name,
                )
        actor = ray.remote(
            num_cpus=1, num_gpus=wanted.get("GPU", 0), max_restarts=-1, max_task_retries=RETRIES
        )(RolloutWorker)
        threads, files, workers = torch.get_num_threads(), code_files(config), []
        specs, choices = real_specs(config), placement.choices()
        if not private:  # Another machine may have another processor.
            del choices["kernels"]
        for index in range(cluster.rollout_workers):
            device = f"cuda:{first_gpu + index if private else 0}" if cuda else "cpu"
            own = config.model_copy(update={"device": device, "precision": placement.precision})
            setup = Setup(own, files, specs, choices, threads)
            workers.append(actor.remote(setup, _was_restarted))
        try:
            yield Actors(ray, workers, placement.dtype)
        finally:
            for worker in workers:
                ray.kill(worker)


def _was_restarted() -> bool:
    import ray

    return bool(ray.get_runtime_context().was_current_actor_reconstructed)


@contextmanager
def _connected(config: Config) -> Iterator[tuple[Any, bool]]:
    """Ray, and whether it is a private one. One that the caller has joined is used as it is."""
    address = config.cluster.address
    os.environ.update({"RAY_USAGE_STATS_ENABLED": "0"} if address else PRIVATE)
    import ray

    if ray.is_initialized():
        yield ray, False
        return
    private: dict[str, Any] = {
        "address": "local",
        "include_dashboard": False,
        "num_cpus": config.cluster.rollout_workers,
        "num_gpus": 0,
        "_node_ip_address": "127.0.0.1",
    }
    on_term = signal.getsignal(signal.SIGTERM)
    try:
        options = {"address": address} if address else private
        ray.init(logging_level=logging.ERROR, **options)
    except (ConnectionError, ValueError, RuntimeError) as error:
        fix = "Check cluster.address, or leave it out for a private Ray."
        raise UsageError(
            f"Ray did not start ({first_line(error)}). {fix * bool(address)}"
        ) from None
    try:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_term)  # Ray's own would exit without saving the run.
        yield ray, not address
    finally:
        ray.shutdown()
