"""How much memory and disk there is, and what to say when a run needs more."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from ramet.config import Config
from ramet.errors import UsageError
from ramet.learner.learner import Learner
from ramet.models.device import GIGABYTE, is_out_of_memory
from ramet.models.size import ModelSize

FP32_BYTES = 4
OPTIMIZER_BYTES = {"fp32": 8, "8bit": 2}
"""AdamW's two moments of one parameter, by optim.states."""
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def adapter_rank(config: Config, size: ModelSize) -> int:
    """The rank of the adapter that is trained, or 0 if all the weights are."""
    return size.adapter_rank if config.lora.rank == "auto" else config.lora.rank


def trains_adapter(config: Config, size: ModelSize) -> bool:
    return bool(adapter_rank(config, size))


@dataclass(frozen=True, slots=True)
class Requirement:
    """How much memory or disk a run needs, against what there is."""

    what: str
    needed_bytes: float
    available_bytes: float
    fix: str

    def __str__(self) -> str:
        return f"{self.needed_bytes / GIGABYTE:.2f} GB of {self.available_bytes / GIGABYTE:.1f} GB"

    def problem(self) -> str | None:
        if self.needed_bytes <= self.available_bytes:
            return None
        return (
            f"The run needs {self.needed_bytes / GIGABYTE:.1f} GB of {self.what}, and there are "
            f"{self.available_bytes / GIGABYTE:.1f}. {self.fix}"
        )


@contextmanager
def explain_out_of_memory() -> Iterator[None]:
    try:
        yield
    except Exception as cause:
        if not is_out_of_memory(cause):
            raise
        error = UsageError(
            "The device is out of memory. Lower optim.pack_tokens, rollout.cache_gb or "
            "rollout.max_rows, or set optim.activation_checkpointing, none of which changes what "
            "is learned. Or use more GPUs, an adapter (lora.rank), a 4-bit base (lora.quantize) "
            "or a smaller model."
        )
        error.__notes__ = getattr(cause, "__notes__", [])
        raise error from cause


def disk_need(config: Config, learner: Learner, folder: Path) -> Requirement:
    """Beside the checkpoints that are kept, there are the best and the one being written."""
    counts = {
        name: sum(tensor.numel() for tensor in tensors.values())
        for name, tensors in learner.state_dict().items()
        if "optimizer" not in name
    }
    num_trained = counts["model"] + counts.get("critic", 0)
    optimizer_bytes = num_trained * OPTIMIZER_BYTES[config.optim.states]
    checkpoint_bytes = sum(counts.values()) * FP32_BYTES + optimizer_bytes
    model_bytes = (1 + config.checkpoint.best) * counts["model"] * FP32_BYTES
    total_bytes = (config.checkpoint.keep + 2) * checkpoint_bytes + model_bytes
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    fix = "Make room, choose another disk with --out, or lower checkpoint.keep."
    return Requirement("disk", total_bytes, shutil.disk_usage(existing).free, fix)


def available_memory(device: torch.device) -> int:
    """The bytes that are free, plus those that this process holds already."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    free = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    return int(min(free, total_memory()))


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024)


def total_memory() -> int:
    """The bytes of main memory that the machine has, or the container that this runs in."""
    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return int(min(limits))
