"""Rollouts from Ray actors, which generate and grade while the learner trains."""

import itertools
import logging
import os
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ramet.config import Config
from ramet.distributed.group import on_loopback
from ramet.distributed.weight_sync import WeightSender, WeightStream
from ramet.errors import UsageError, first_line
from ramet.execution.objects import providing, unpack_objects
from ramet.inference.build import Probe
from ramet.launch.actor_pool import RETRIES, ActorPool, Order, Report, VllmActorPool
from ramet.launch.allocator import keep_freed_memory
from ramet.launch.captured import capturing
from ramet.launch.local import ModelSetup
from ramet.launch.memory import trains_adapter
from ramet.launch.process import local_rank_count
from ramet.launch.shipping import code_files, path_under, real_specs, relocate
from ramet.models.device import GIGABYTE
from ramet.rollout.mix import open_mix
from ramet.rollout.worker import LocalRolloutWorker
from ramet.types import GroupRequest, Stream
from ramet.version import VERSION

log = logging.getLogger(__name__)

SHARED_MEMORY = Path("/dev/shm")
SLICE_SECONDS = 0.1
"""How long an actor generates before it reports, and can take new weights and requests."""
PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Whatever its name says, this means loopback only.
    "RAY_OBJECT_STORE_ALLOW_SLOW_STORAGE": "1",
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
}
"""Ray reads these as it is imported, and its own processes inherit them."""


@dataclass
class RolloutActor:
    """A Ray actor that generates and grades, on any machine. Its first order loads its model."""

    config: Config
    files: dict[str, bytes]
    """The user's code, by absolute path."""
    specs: dict[str, str]
    """Each file.py:name of the settings, with the path that its file has in `files`."""
    objects: bytes
    """The user's Python objects, from `pack_objects`."""
    choices: dict[str, Any]
    threads: int
    gpus: str | None
    """Its CUDA_VISIBLE_DEVICES, unless Ray sets that."""
    ramet_version: str

    def __post_init__(self) -> None:
        if self.gpus is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = self.gpus
        self._workers: dict[Stream, LocalRolloutWorker] = {}
        self._stream = Stream.TRAIN
        self._weights_id: str | None = None
        self._open = ExitStack()

    @capturing
    def advance(self, order: Order) -> Report:
        """Grades the groups that are wanted, or else generates for a moment."""
        self._workers = self._workers or self._load()
        worker = self._workers[order.stream]
        if order.stream != self._stream:  # The two share the engine.
            self._workers[self._stream].pause()
            self._stream = order.stream
        worker.submit([self._here(request) for request in order.requests], {})
        wanted = [number for number in order.wanted if number in worker.ended]
        if not wanted:
            self._take_weights(order.weights)
            end = time.monotonic() + SLICE_SECONDS
            # It takes a step even if environments have used up the time.
            asked = itertools.count()
            worker.play(until=lambda: next(asked) > 0 and time.monotonic() > end)
        if len(worker.ended) == len(worker.open):  # Waiting for a grader then holds up nothing.
            worker.pause()
            wanted = wanted or sorted(worker.ended)
        graded = worker.finish(wanted) if wanted else []
        return Report(graded, set(worker.open), worker.ended)

    @capturing
    def ready(self) -> None:
        """Returns once the model is loaded."""
        self._workers = self._workers or self._load()

    @capturing
    def receive(self, stream: WeightStream) -> None:
        self._workers[Stream.TRAIN].engine.update_weights(stream)

    @capturing
    def probe(self) -> Probe:
        return self._setup.probe(self._workers[Stream.TRAIN].engine)

    def _take_weights(self, reference: Any) -> None:
        import ray

        if reference is not None and reference.hex() != self._weights_id:
            fitted, arrays = self._setup.device_config, ray.get(reference)
            weights = (
                (name, _upload(data, fitted.device).view(fitted.dtype))
                for name, data in arrays.items()
            )
            self._workers[Stream.TRAIN].engine.update_weights(weights)
            self._weights_id = reference.hex()

    def _here(self, request: GroupRequest) -> GroupRequest:
        kind = self._places.get(request.problem.kind, request.problem.kind)
        return replace(request, problem=replace(request.problem, kind=kind))

    def _load(self) -> dict[Stream, LocalRolloutWorker]:
        import ray

        if self.ramet_version != VERSION:
            raise UsageError(
                f"A node of the Ray cluster has ramet {VERSION}, and this run "
                f"{self.ramet_version}. Install the same on every node."
            )
        if ray.get_runtime_context().was_current_actor_reconstructed:
            log.warning("A rollout worker died. Ray has replaced it, and its prompts are redone.")
        keep_freed_memory()
        torch.set_num_threads(self.threads)
        root = Path(self._open.enter_context(tempfile.TemporaryDirectory(prefix="ramet-")))
        for path, data in self.files.items():
            file = Path(path_under(root, path))
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
        self._places = {spec: path_under(root, real) for spec, real in self.specs.items()}
        self._open.enter_context(providing(unpack_objects(self.objects)))
        config = relocate(self.config, self._places)
        mix = self._open.enter_context(open_mix(config, Path(config.out)))
        setup = self._setup = ModelSetup(config, mix, self.choices)
        if setup.has_external_engine:
            return setup.build_rollouts(self._open.enter_context(setup.open_external(None)))
        return setup.build_rollouts(setup.build_engine(setup.load_for_generation()))


@contextmanager
def start_actors(config: Config, setup: ModelSetup, objects: bytes) -> Iterator[ActorPool]:
    """Starts the rollout actors. On a private Ray, they have the GPUs after the learner's."""
    cluster, fitted = config.cluster, setup.device_config
    cuda, split = fitted.device.type == "cuda", config.rollout.tensor_parallel
    share = 0 if setup.has_external_engine else 0.05 if trains_adapter(config, setup.size) else 1
    # The weights that an actor may still be reading, the newest, and those being sent.
    sent = 4 * share * setup.size.parameters * fitted.dtype.itemsize
    with ExitStack() as stack:
        if not cluster.address:
            stack.enter_context(on_loopback())
        ray, private = stack.enter_context(_connected(config, int(sent) + 2**28))
        wanted = {"CPU": 1} | ({"GPU": split} if cuda and not private else {})
        for name, each in wanted.items():
            if ray.cluster_resources().get(name, 0) < each * cluster.rollout_workers:
                log.warning(
                    "The Ray cluster has no %s for some rollout workers. The run waits until it "
                    "has; or lower cluster.rollout_workers.",
                    name,
                )
        options = {"num_cpus": 1, "num_gpus": wanted.get("GPU", 0)}
        if not setup.has_external_engine:
            options |= {"max_restarts": -1, "max_task_retries": RETRIES}
        actor = ray.remote(**options)(RolloutActor)
        files = {path: Path(path).read_bytes() for path in code_files(config)}
        choices = fitted.choices()
        if not private:  # Another machine may have another processor.
            del choices["kernels"]
        placed = config.model_copy(
            update={"device": fitted.device.type, "precision": fitted.precision}
        )
        arguments = placed, files, real_specs(config), objects, choices, torch.get_num_threads()
        workers = []
        for index in range(cluster.rollout_workers):
            first = local_rank_count(cluster) + index * split
            gpus = _visible_gpus(first, split) if cuda and private else None
            workers.append(actor.remote(*arguments, gpus, VERSION))
            stack.callback(ray.kill, workers[-1])
        if not setup.has_external_engine:
            yield stack.enter_context(closing(ActorPool(ray, workers)))
            return
        if private:
            place, port = f"{stack.enter_context(tempfile.TemporaryDirectory())}/store", None
        else:
            place, port = ray.util.get_node_ip_address(), 0
        stream = WeightStream(place, port, len(workers) * split, cuda)
        sender = WeightSender(stream, fitted.device)
        yield stack.enter_context(closing(VllmActorPool(ray, workers, sender)))


def _upload(data: Any, device: torch.device) -> torch.Tensor:
    """Bytes from Ray's store. A GPU reads one pinned buffer while the next is filled."""
    buffer = torch.empty(data.shape, dtype=torch.uint8, pin_memory=device.type == "cuda")
    buffer.numpy()[...] = data
    return buffer.to(device, non_blocking=device.type == "cuda")


def _visible_gpus(first: int, count: int) -> str:
    """CUDA_VISIBLE_DEVICES for a process that is to have so many of this one's GPUs."""
    every = ",".join(map(str, range(first + count)))
    return ",".join(os.environ.get("CUDA_VISIBLE_DEVICES", every).split(",")[first : first + count])


@contextmanager
def _connected(config: Config, store_bytes: int) -> Iterator[tuple[Any, bool]]:
    """Ray, and whether it is a private one. One that the caller has joined is used as it is."""
    address = config.cluster.address
    os.environ.update({"RAY_USAGE_STATS_ENABLED": "0"} if address else PRIVATE)
    import ray

    if ray.is_initialized():
        yield ray, False
        return
    options: dict[str, Any] = {"address": address}
    if not address:
        if SHARED_MEMORY.is_dir() and shutil.disk_usage(SHARED_MEMORY).free < store_bytes:
            log.warning(
                f"The weights need {store_bytes / GIGABYTE:.1f} GB in {SHARED_MEMORY}, which has "
                "less, so they go through the disk. In Docker, raise --shm-size."
            )
        # vLLM or the user's code may have imported Ray before `PRIVATE` was set.
        ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
        options = {
            "object_store_memory": store_bytes,
            "address": "local",
            "include_dashboard": False,
            "num_cpus": config.cluster.rollout_workers,
            "num_gpus": 0,
            "_node_ip_address": "127.0.0.1",
        }
    on_term = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(logging_level=logging.ERROR, **options)
    except (ConnectionError, ValueError, RuntimeError) as error:
        fix = " Check cluster.address, or leave it out for a private Ray." if address else ""
        raise UsageError(f"Ray did not start ({first_line(error)}).{fix}") from None
    try:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_term)  # Ray's own would exit without saving the run.
        yield ray, not address
    finally:
        ray.shutdown()
