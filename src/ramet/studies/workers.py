"""Does a study's runs side by side, each in a process with its own share of the cores or GPUs."""

import logging
import multiprocessing
import os
import runpy
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from ramet.errors import UsageError
from ramet.runs.folder import runs_of_study
from ramet.studies.spec import Job
from ramet.utils.signals import Interrupts

log = logging.getLogger(__name__)

PRELOADED = ["ramet.trainer.build", "matplotlib.figure", "transformers.models.llama.modeling_llama"]
"""Importing these takes longer than a small run does, so on a CPU it is done once for all."""
SHOWN_LINES = 12
KILLED = -9


@dataclass(frozen=True, slots=True)
class Slot:
    """The share of the machine that one run has."""

    threads: int
    gpus: tuple[str, ...] = ()
    """For CUDA_VISIBLE_DEVICES. With none, the run sees what the study does."""


@dataclass(frozen=True, slots=True)
class Need:
    """What a run takes."""

    processes: int
    """Its ranks and rollout workers, each of which has a GPU if the run is on GPUs."""
    memory: float
    """Bytes of main memory, on a CPU."""
    device: str
    """cpu; cuda for any GPU; or the one device that the settings name."""


def plan_slots(
    need: Need, cores: int, gpus: Sequence[str], memory: float, jobs: int | None = None
) -> list[Slot]:
    """One for each run at a time: `jobs` of them, or else as many as the machine has room for."""
    if need.device == "cuda":
        starts = range(0, len(gpus) - need.processes + 1, need.processes)
        shares = [tuple(gpus[start : start + need.processes]) for start in starts] or [()]
        count = jobs or len(shares)
    else:
        room = min(cores // need.processes, int(memory // need.memory))
        shares, count = [()], jobs or (max(1, room) if need.device == "cpu" else 1)
    threads = max(1, cores // (count * need.processes))
    return [Slot(threads, shares[i % len(shares)]) for i in range(count)]


def parse_jobs(text: str | None) -> int | None:
    if text is not None and not (text.isdecimal() and 0 < int(text[:9]) <= 1024):
        raise UsageError(f"--jobs is {text!r}. Give the number of runs at a time, such as 2.")
    return int(text) if text else None


def launch(
    runs: Sequence[Job],
    needs: Sequence[Need],
    interrupts: Interrupts,
    jobs: int | None = None,
    after_run: Callable[[], None] = lambda: None,
) -> list[str]:
    """Does the runs in order, each once any warm start that it takes over is done.

    Returns the names of those that failed, or whose warm start did.
    """
    import torch

    from ramet.launch.memory import total_memory

    devices = {need.device for need in needs}  # Arms on different devices run one at a time.
    device = devices.pop() if len(devices) == 1 else "several"
    most = Need(max(need.processes for need in needs), max(need.memory for need in needs), device)
    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",")[:count] if visible else [str(index) for index in range(count)]
    share_out = partial(plan_slots, most, torch.get_num_threads(), gpus, 0.8 * total_memory())
    reused = {job.config.warmstart.reuse for job in runs}
    slots = share_out(min(sum(job.config.out not in reused for job in runs), len(share_out(jobs))))
    if len(slots) > 1:
        log.info("%d runs go at a time. --jobs sets another number.", len(slots))
    with closing(Workers(slots, interrupts, on_cpu=device == "cpu")) as workers:
        return workers.run(runs, after_run)


class Workers:
    """Runs jobs in processes that give their memory back, and take no other run along if they die.

    One run at a time shows its progress. Several write theirs to files, from which their warnings
    and errors are shown when they end.
    """

    def __init__(self, slots: Sequence[Slot], interrupts: Interrupts, *, on_cpu: bool) -> None:
        self._interrupts = interrupts
        self._free = list(slots)
        self._alone = len(slots) == 1
        self._running: dict[BaseProcess, tuple[Job, Slot]] = {}
        self._warned: set[str] = set()
        # A process that has touched CUDA cannot be forked.
        forks = on_cpu and sys.platform == "linux"
        self._context: Any = multiprocessing.get_context("forkserver" if forks else "spawn")
        if forks:
            self._context.set_forkserver_preload(PRELOADED)

    def run(self, jobs: Sequence[Job], after_run: Callable[[], None]) -> list[str]:
        waiting, failed = list(jobs), []
        unfinished = {job.config.out for job in jobs}
        while waiting or self.busy:
            ready = [job for job in waiting if job.config.warmstart.reuse not in unfinished]
            if ready and self._free and (not self.busy or _has_begun(ready[0])):
                waiting.remove(ready[0])
                log.info("Run %d of %d: %s.", len(jobs) - len(waiting), len(jobs), ready[0].name)
                self.start(ready[0])
                continue
            for job, succeeded in self.collect(seconds=1):
                unfinished.remove(job.config.out)
                if not succeeded:
                    lost = [run for run in waiting if run.config.warmstart.reuse == job.config.out]
                    waiting = [run for run in waiting if run not in lost]
                    failed += [run.name for run in lost or [job]]
                    log.warning("%s failed. Only the runs that need it are given up.", job.name)
                after_run()
        return failed

    def close(self) -> None:
        """Stops the runs that are still going. Each saves a checkpoint before it ends."""
        for process in self._running:
            process.terminate()
        for process in self._running:
            process.join()

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def start(self, job: Job) -> None:
        slot = self._free.pop(0)
        output = None if self._alone else _output_file(job)
        environment = dict(os.environ, OMP_NUM_THREADS=str(slot.threads))
        if slot.gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(slot.gpus)
        process = self._context.Process(target=_train, args=(job.settings, environment, output))
        # A stop in between would leave a run going that nothing knows of.
        with self._interrupts.deferring(), _safe_path():
            process.start()
            self._running[process] = job, slot

    def collect(self, seconds: float) -> list[tuple[Job, bool]]:
        """Waits at most so long for runs to end, and returns each with whether it succeeded."""
        ready = wait([process.sentinel for process in self._running], seconds)
        ended = []
        for process in [p for p in self._running if p.sentinel in ready or not p.is_alive()]:
            process.join()  # Its sentinel closes a moment before it has an exit code.
            job, slot = self._running.pop(process)
            self._free.append(slot)
            if not self._alone:
                self._relay(job, failed=bool(process.exitcode))
            if process.exitcode == KILLED:
                log.warning("%s was killed, perhaps for lack of memory. Lower --jobs.", job.name)
            ended.append((job, not process.exitcode))
        return ended

    def _relay(self, job: Job, *, failed: bool) -> None:
        path = _output_file(job)
        lines = path.read_text("utf-8", "replace").splitlines() if path.exists() else []
        for line in lines:
            if line.startswith("Warning: ") and line not in self._warned:
                self._warned.add(line)
                log.warning("%s: %s", job.name, line.removeprefix("Warning: "))
        if failed:
            log.info("The end of %s:\n%s", path, "\n".join(lines[-SHOWN_LINES:]))


@contextmanager
def _safe_path() -> Iterator[None]:
    """Keeps a user's own files, such as a torch.py, from standing in for packages at the start."""
    before = os.environ.get("PYTHONSAFEPATH", "")
    os.environ["PYTHONSAFEPATH"] = "1"
    try:
        yield
    finally:
        os.environ["PYTHONSAFEPATH"] = before  # Python takes an empty value for none.


def _has_begun(job: Job) -> bool:
    """Whether its study's first run has chosen the precision, which the others must follow."""
    return any(run.info() for run in runs_of_study(Path(job.config.out)))


def _output_file(job: Job) -> Path:
    return job.settings.with_suffix(".log")


def _end_with_study() -> None:
    """A study that is killed outright cannot stop its runs, so each watches for that itself."""
    study = multiprocessing.parent_process()
    assert study is not None
    study.join()
    os.kill(os.getpid(), signal.SIGTERM)


def _train(settings: Path, environment: Mapping[str, str], output: Path | None) -> None:
    """`ramet train`, in the new process. It sets the environment before torch reads it."""
    threading.Thread(target=_end_with_study, daemon=True).start()
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    if output is not None:
        os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666), 2)
    import torch

    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    sys.argv = ["ramet", "train", str(settings)]
    runpy.run_module("ramet", run_name="__main__")
