"""Starts the learner's other ranks, or joins those of torchrun, and ends them with the run."""

import logging
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from subprocess import PIPE, Popen

import torch
from torch import distributed

from ramet.distributed.group import WorkerGroup, on_loopback
from ramet.errors import ClusterError, StorageError, UsageError
from ramet.execution.objects import providing, unpack_objects
from ramet.launch.allocator import keep_freed_memory, return_large_blocks
from ramet.launch.learner_rank import LearnerRank, WorkerInit
from ramet.launch.local import ModelSetup
from ramet.launch.memory import explain_out_of_memory
from ramet.launch.process import python_command, torchrun_env
from ramet.models.device import is_out_of_memory
from ramet.rollout.mix import open_mix
from ramet.utils.signals import Interrupts

log = logging.getLogger(__name__)

TIMEOUT = timedelta(minutes=30)
"""For the collectives of a pass. One that takes longer has hung, and is billed while it waits."""
CONTROL_TIMEOUT = timedelta(days=7)
"""A rank may wait very long for rank 0's next call. A dead one is noticed in other ways."""
GRACE_SECONDS = 20
"""How long the first rank has to notice another's death, before it is ended from outside."""
_BYSTANDER = 75
"""The exit status of a rank that has only lost its connection to another."""


@contextmanager
def start_ranks(
    size: int, init: WorkerInit, interrupts: Interrupts, engines: ExitStack
) -> Iterator[WorkerGroup]:
    """`engines` is closed just before the process group, which they may have joined."""
    if size == 1:
        yield WorkerGroup()
        return
    followers = nullcontext("env://") if torchrun_env() else _start_followers(size)
    with followers as rendezvous, _process_group(0, size, rendezvous, engines) as workers:
        workers.broadcast(init)
        workers.guard = interrupts.deferring
        try:
            yield workers
        finally:
            with suppress(RuntimeError):  # A rank that has died needs no telling.
                workers.shutdown()


def release_torchrun(size: int) -> None:
    """For a run that has nothing to do. The other ranks would wait for it."""
    with _process_group(0, size, "env://", ExitStack()) as workers:
        workers.shutdown()


@explain_out_of_memory()
def serve(rank: int, size: int, local_rank: int, rendezvous: str = "env://") -> None:
    with ExitStack() as engines, _process_group(rank, size, rendezvous, engines) as workers:
        init: WorkerInit | None = workers.broadcast()
        if init is None:
            return
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):  # The first rank needs this one to save.
                signal.signal(number, signal.SIG_IGN)
        logging.getLogger("ramet").addHandler(logging.NullHandler())
        run = Path(init.config.out)
        with providing(unpack_objects(init.objects)), open_mix(init.config, run) as mix:
            setup = ModelSetup(init.config, mix, init.choices, local_rank)
            LearnerRank(setup, init, workers, engines)
            workers.serve()


@contextmanager
def share_cores(processes: int) -> Iterator[None]:
    """Threads that outnumber the cores spin while they wait for each other."""
    before = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, before // processes))
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def _process_group(
    rank: int, size: int, rendezvous: str, engines: ExitStack
) -> Iterator[WorkerGroup]:
    gpus = torch.cuda.is_available() and distributed.is_nccl_available()
    backend = "cpu:gloo,cuda:nccl" if gpus else "gloo"
    if not gpus:
        return_large_blocks()
    distributed.init_process_group(backend, rendezvous, TIMEOUT, size, rank)
    try:
        control = distributed.new_group(timeout=CONTROL_TIMEOUT, backend="gloo")
        yield WorkerGroup(rank, size, control)
    finally:
        if gpus and sys.exception() is not None:  # NCCL would wait for the ranks that are stuck.
            distributed.distributed_c10d._abort_process_group()
        engines.close()
        if distributed.is_initialized():
            distributed.destroy_process_group()


@contextmanager
def _start_followers(size: int) -> Iterator[str]:
    """Gives the address at which the ranks meet."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ramet-")))
        stack.enter_context(on_loopback())
        environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
        processes = {}
        for rank in range(1, size):
            command = python_command(__name__, rank, size, folder)
            process = Popen(command, stdin=PIPE, env=environment, start_new_session=True)
            processes[rank] = stack.enter_context(process)
            stack.callback(process.kill)
        over = threading.Event()
        stack.callback(over.set)
        threading.Thread(target=_watch, args=(processes, folder, over), daemon=True).start()
        try:
            yield (folder / "store").as_uri()
        except Exception as error:
            ours = isinstance(error, UsageError | StorageError) or is_out_of_memory(error)
            # What torch says of a lost connection tells less than the rank's own end does.
            if ours or not (failure := _find_failure(processes, folder, time.monotonic() + 2)):
                raise
            failure.__notes__ = getattr(error, "__notes__", [])
            raise failure from None


def _find_failure(
    processes: dict[int, Popen[bytes]], folder: Path, until: float
) -> Exception | None:
    """What became of the first rank to fail, if one has by then."""
    while True:
        for rank, process in processes.items():
            words = folder / f"error-{rank}"
            if (code := process.poll()) and words.exists():
                kind = UsageError if code == 2 else ClusterError
                return kind(f"Rank {rank} failed: {words.read_text(encoding='utf-8')}")
            if code and code != _BYSTANDER:
                how = f"signal {-code}" if code < 0 else f"status {code}"
                return ClusterError(f"Rank {rank} was ended by {how}. The same command resumes.")
        if time.monotonic() >= until:
            return None
        time.sleep(0.05)


def _watch(processes: dict[int, Popen[bytes]], folder: Path, over: threading.Event) -> None:
    """gloo fails when a rank dies, but NCCL and the first meeting of the ranks would wait."""
    while not over.wait(0.5):
        if (failure := _find_failure(processes, folder, 0)) and not over.wait(GRACE_SECONDS):
            log.error("%s", failure)
            os._exit(1)


def _end_with_first_rank() -> None:
    os.read(0, 1)
    os._exit(_BYSTANDER)


def _main(rank: int, size: int, folder: Path) -> None:
    threading.Thread(target=_end_with_first_rank, daemon=True).start()
    keep_freed_memory()
    try:
        serve(rank, size, rank, (folder / "store").as_uri())
    except Exception as error:
        if "Connection" in str(error) and "peer" in str(error):
            os._exit(_BYSTANDER)
        text = str(error) if isinstance(error, UsageError) else traceback.format_exc()
        (folder / f"error-{rank}").write_text(text.strip(), encoding="utf-8")
        os._exit(2 if isinstance(error, UsageError) else 1)


if __name__ == "__main__":
    _main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
