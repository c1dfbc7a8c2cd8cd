"""Fits a run to the machine: its device, precision and kernels, and the plan of its memory."""

import logging
import math
import re
import timeit
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

from ramet.config import Config
from ramet.config.load import load_config
from ramet.errors import UsageError
from ramet.kernels import cpu
from ramet.launch.gpus import Card
from ramet.launch.memory import total_memory
from ramet.launch.plan import CPU, MemoryPlan, count_teacher_parameters
from ramet.launch.process import local_rank_count
from ramet.models.device import GIGABYTE
from ramet.models.size import ModelSize

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CHECKPOINTING = "optim.activation_checkpointing"
WORTH_COMPILING = {"cpu": 3e13, "cuda": 1e14}
"""The active parameters times the most tokens of a run, from which compiling pays."""
BF16_SPEEDUP = 1.5
"""How much faster a CPU's matmuls must be in bf16. The rest of a step gains less."""


@dataclass(frozen=True, slots=True)
class DeviceConfig:
    """What the settings that depend on the machine came to."""

    device: torch.device
    precision: str
    kernels: str
    compile: bool
    memory: MemoryPlan

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def name(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        if self.device.type == "cpu":
            threads = torch.get_num_threads()
            return f"CPU ({threads} thread{'s' if threads > 1 else ''})"
        return "MPS"

    def choices(self) -> dict[str, Any]:
        """What the other ranks and a resume take over, by their names in run.json."""
        return {
            "device": str(self.device),
            "precision": self.precision,
            "kernels": self.kernels,
            "rollout.compile": self.compile,
            CHECKPOINTING: self.memory.checkpointing,
        }


def resolve_device_config(
    config: Config,
    size: ModelSize,
    tokens: int = 0,
    ranks: int = 1,
    earlier: Mapping[str, Any] | None = None,
    *,
    training: bool = True,
    prompt_tokens: int = 0,
    prompt_pixels: int = 0,
) -> DeviceConfig:
    """Resolves each `auto`, for a run that generates at most so many tokens.

    `earlier` has the choices that the run began with. On the same kind of device they are kept.
    """
    device = _device(config.device)
    if not earlier or torch.device(earlier["device"]).type != device.type:
        earlier = {}
    precision: str = config.precision
    if precision == "auto":
        precision = earlier.get("precision") or _fastest_precision(config, device, size.hidden_size)
    kernels = _kernels(config, precision, earlier.get("kernels"))
    compiles = config.rollout.compile
    if compiles == "auto" and "rollout.compile" in earlier:
        compiles = bool(earlier["rollout.compile"])
    elif compiles == "auto":
        compiles = size.active_parameters * tokens >= WORTH_COMPILING.get(device.type, math.inf)
    if compiles and device.type == "cpu" and not cpu.has_compiler():
        log.warning("There is no C++ compiler, so the model runs eagerly. Install g++ to compile.")
        compiles = False
    teacher = count_teacher_parameters(config) if training else 0
    if config.optim.activation_checkpointing == "auto" and earlier.get(CHECKPOINTING):
        config = load_config(config, {CHECKPOINTING: True})
    if device.type == "cuda":
        name, total_bytes = str(device), torch.cuda.get_device_properties(device).total_memory
    else:
        name, total_bytes = CPU, total_memory() // local_rank_count(config.cluster)
    card = Card(name, round(total_bytes / GIGABYTE, 1))
    memory = MemoryPlan(
        config, card, size, precision, ranks, teacher, prompt_tokens, training, prompt_pixels
    )
    return DeviceConfig(device, precision, kernels, compiles, memory)


def check_devices(device: str, processes: int) -> None:
    """Refuses a run whose ranks and rollout workers on this machine cannot each have a device."""
    if device not in ("auto", "cpu", "cuda"):
        raise UsageError(
            f"device is {device}, and [cluster] needs a device for each process. Set device to "
            "auto, cpu or cuda, and choose GPUs with CUDA_VISIBLE_DEVICES."
        )
    if _device(device).type == "cuda" and processes > (count := torch.cuda.device_count()):
        raise UsageError(
            f"The run needs {processes} GPUs here, and torch finds {count}. Lower the counts in "
            "[cluster]."
        )


def _fastest_precision(config: Config, device: torch.device, width: int) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp32"
    if config.cluster.address:  # The rollout workers may have other processors.
        return "fp32"
    # A narrow model spends its time outside the matmuls, and bf16 only adds conversions.
    timed = device.type == "cpu" and width >= 512 and cpu.has_bfloat16() and cpu.has_onednn()
    return "bf16" if timed and bf16_speedup(width) >= BF16_SPEEDUP else "fp32"


@cache
def bf16_speedup(width: int) -> float:
    """How much faster this CPU computes a matmul in bf16 than by either library in fp32."""

    def seconds(dtype: torch.dtype, onednn: bool) -> float:
        input, weight = torch.ones(512, width, dtype=dtype), torch.ones(2048, width, dtype=dtype)
        work = partial(cpu.matmul, input, weight, None, onednn=onednn)
        return min(timeit.repeat(work, number=1, repeat=10))

    fp32 = min(seconds(torch.float32, onednn=False), seconds(torch.float32, onednn=True))
    return fp32 / seconds(torch.bfloat16, onednn=False)


def _kernels(config: Config, precision: str, earlier: str | None) -> str:
    if config.kernels == "onednn" and not cpu.has_onednn():
        raise UsageError("This build of torch has no oneDNN. Set kernels to auto.")
    if config.kernels != "auto":
        return config.kernels
    if earlier and earlier != "auto" and cpu.has_onednn():
        return earlier
    return "onednn" if cpu.onednn_is_faster(DTYPES[precision], thin=True) else "blas"


def _device(name: str) -> torch.device:
    count = torch.cuda.device_count()
    fault = _gpu_fault(name) if count and name.startswith(("auto", "cuda")) else None
    usable = torch.cuda.is_available() and not fault
    present = [f"cuda:{index}" for index in range(count)] if usable else []
    present += ["cpu", "mps"] if torch.backends.mps.is_available() else ["cpu"]
    if fault and name != "auto":
        raise UsageError(fault)
    if fault:
        log.warning(f"{fault} This run is on the CPU.")
    name = {"auto": present[0], "cuda": "cuda:0"}.get(name, name)
    if name not in present:
        raise UsageError(
            f"torch finds no {name} device. Set device to one of: {', '.join(present)}."
        )
    return torch.device(name)


def _gpu_fault(name: str) -> str | None:
    """Why the GPU cannot be used, though torch counts it and may call it available."""
    if not torch.cuda.is_available():
        return (
            f"There is a GPU, but its driver does not run torch's build for CUDA "
            f"{torch.version.cuda}. Update the driver, or install a torch for an older CUDA."
        )
    index = int(name.partition(":")[2] or 0)
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not targets or index >= torch.cuda.device_count():
        return None
    with warnings.catch_warnings(action="ignore"):  # Torch has two long warnings of its own.
        card = torch.cuda.get_device_capability(index)
    built = [(kind, (int(major), int(minor))) for kind, major, minor in targets]
    # Machine code runs on later cards of its generation, and PTX on all later cards.
    if any(code <= card and (kind == "compute" or code[0] == card[0]) for kind, code in built):
        return None
    which = "an older" if card < min(code for _, code in built) else "a newer"
    return (
        f"This build of torch, for CUDA {torch.version.cuda}, has no code for the "
        f"{torch.cuda.get_device_name(index)}, whose compute capability is {card[0]}.{card[1]}. "
        f"Install a torch for {which} CUDA from pytorch.org, or choose another GPU."
    )
