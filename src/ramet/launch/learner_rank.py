"""One rank of the learner, and the calls in which all the ranks take part."""

import gc
import logging
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ramet.config import Config
from ramet.config.load import load_config
from ramet.distributed.group import WorkerGroup
from ramet.inference.base import Generator
from ramet.inference.build import Probe
from ramet.inference.engine import Engine
from ramet.inference.offload import Offloader, WeightMirror
from ramet.launch.device import CHECKPOINTING
from ramet.launch.local import ModelSetup
from ramet.launch.memory import available_memory
from ramet.launch.rank_rollouts import RankRollouts
from ramet.learner.build import build_learner
from ramet.learner.microbatch import MicroBatchRunner
from ramet.models.loading import checkpoint_weights
from ramet.models.policy import Policy
from ramet.models.saving import save_model
from ramet.models.verify import enable_compiling
from ramet.models.weights import assign
from ramet.rollout.worker import LocalRolloutWorker, RolloutWorker
from ramet.types import Stream

log = logging.getLogger(__name__)

COLLECTIVE = ("step", "sft_step", "full_weights", "save", "restore", "start_from")
"""The learner's methods in which every rank takes part."""

OFFLOADED_SHARE = 0.7
"""How much of the main memory the ranks may fill with what they move off their GPUs."""


@dataclass(frozen=True, slots=True)
class WorkerInit:
    """What rank 0 has worked out, so that the other ranks need not read the data."""

    config: Config
    steps: int
    choices: dict[str, Any]
    generates: bool
    """False if Ray actors generate."""
    objects: bytes
    """The user's Python objects, from `pack_objects`."""


class LearnerRank:
    """One rank's learner and rollout workers. On rank 0, their methods drive all the ranks."""

    def __init__(
        self, setup: ModelSetup, init: WorkerInit, workers: WorkerGroup, stack: ExitStack
    ) -> None:
        """`stack` is given what has to be closed."""
        self._setup, self._workers = setup, workers
        policy, fitted = setup.build_policy(), setup.device_config
        runner = MicroBatchRunner(setup.limits.pack_tokens, fitted.dtype, workers)
        # Several ranks leave it on the meta device, and each reads its shards of every copy.
        if workers.size == 1:
            policy.materialize()
        else:
            self._unsharded = policy.trained_copy()
            self._unsharded.base = None
        self.local: dict[Stream, LocalRolloutWorker] = {}
        engine: Generator | None = None
        if init.generates and not setup.has_external_engine:
            # One that is to be sharded, or computes in half precision, generates through a copy.
            as_it_is = workers.size == 1 and fitted.precision == "fp32"
            generating = policy if as_it_is else policy.frozen_copy(fitted.dtype).materialize()
            engine = setup.build_engine(generating)
            if isinstance(engine, Engine):
                engine.offloader = Offloader(self._learners_tensors, generating, self._host_bytes)
                if workers.size == 1 and not as_it_is and fitted.device.type == "cpu":
                    engine.mirror = WeightMirror(generating)
            self.local = setup.build_rollouts(engine)
        if fitted.compile and policy.fast:
            self._compile(policy, runner)
        config = load_config(init.config, {CHECKPOINTING: fitted.memory.checkpointing})
        self.learner = build_learner(config, policy, runner, init.steps)
        if isinstance(engine, Engine):
            self._restore_before_saving(engine)
        if init.generates and setup.has_external_engine:
            engine = stack.enter_context(setup.open_external(policy))
            self._check_probe(workers.broadcast(setup.probe(engine)))
            self.local = setup.build_rollouts(engine)
        for worker in self.local.values():
            stack.callback(worker.close)
        self.rollouts: Mapping[Stream, RolloutWorker] = self.local
        self.sink: Callable[[Iterable[tuple[str, Tensor]]], object] = partial(deque, maxlen=0)
        """Where `send_weights` puts them. The other ranks only help to gather each."""
        self.send_weights = workers.collective(self._send_weights)
        self.check_probe = workers.collective(self._check_probe)
        self.seen_by_all = workers.collective(lambda path: all(workers.all_gather(path.exists())))
        if workers.size > 1:
            for name in COLLECTIVE:
                setattr(self.learner, name, workers.collective(getattr(self.learner, name)))
            self.rollouts = {
                stream: RankRollouts(worker, workers, self.learner.weights)
                for stream, worker in self.local.items()
            }

    def export(self, usage: Mapping[str, Any], path: Path) -> None:
        """Saves the policy as a model for stock transformers."""
        policy = self.learner.policy
        if self._workers.size > 1:  # Of an adapter's base, nothing is read or saved.
            policy = self._unsharded.trained_copy()
            assign(policy.model, self.learner.full_weights())
        info = self._setup.info
        save_model(policy.model, info.tokenizer, usage, path, info.processor, policy.frozen)

    def _restore_before_saving(self, engine: Engine) -> None:
        """Ctrl-C can come while the learner's tensors are on their way back from main memory."""
        save = self.learner.save

        def restore_and_save(folder: Path) -> None:
            engine.sleep()
            save(folder)

        self.learner.save = restore_and_save  # type: ignore[method-assign]

    def _learners_tensors(self) -> list[Tensor]:
        """The trained weights and their moments, and those of a critic or a reference."""
        return [tensor for part in self.learner.state_dict().values() for tensor in part.values()]

    def _host_bytes(self) -> float:
        return OFFLOADED_SHARE * available_memory(torch.device("cpu")) / self._workers.size

    def _compile(self, policy: Policy, runner: MicroBatchRunner) -> None:
        log.info("Compiling the update. Torch keeps the result for later runs.")
        # A sharded model cannot be copied afterwards, or used again after a failed pass.
        tried = policy if self._workers.size == 1 else runner.sharded(policy.trained_copy())
        reasons = [*filter(None, self._workers.all_gather(enable_compiling(tried, runner.dtype)))]
        policy.set_compiled(not reasons)
        if reasons:
            log.warning("The update cannot be compiled (%s). It runs eagerly.", reasons[0])
        del tried
        gc.collect()

    def _check_probe(self, probe: Probe) -> None:
        self._setup.check_probe(probe, self.learner.policy, self.learner.runner)

    def _send_weights(self) -> None:
        self.sink(checkpoint_weights(self.learner.policy, self.learner.runner.dtype))
