"""Fits a run to the machine: its device, precision and kernels, and its memory and disk."""

import logging
import math
import shutil
import sys
import timeit
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import psutil
import torch

from ramet.config import Config
from ramet.config.presets import resolve_algorithm
from ramet.errors import UsageError
from ramet.kernels import cpp, cpu
from ramet.launch.process import rank_count
from ramet.learner.learner import Learner
from ramet.models.device import GIGABYTE, is_out_of_memory
from ramet.models.loading import ModelSize

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
WORTH_COMPILING = {"cpu": 3e13, "cuda": 1e14}
"""The parameters times the most tokens of a run, from which compiling wins back its start."""
BF16_SPEEDUP = 1.5
"""How much faster a CPU's products must be in bf16. The rest of a step gains less."""
REUSE_TOKENS = 128
"""With shorter responses, much of a pack is its prompt, and reuse saves little for its memory."""
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True, slots=True)
class DeviceConfig:
    """What the settings that depend on the machine came to."""

    device: torch.device
    precision: str
    kernels: str
    compile: bool
    pack_tokens: int
    max_rows: int
    cache_bytes: int | None
    """None on a GPU whose free memory decides, when the cache is allocated."""
    reuse_gb: float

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
        """Those that decide the rounding, by their names in run.json."""
        return {
            "device": str(self.device),
            "precision": self.precision,
            "kernels": self.kernels,
            "rollout.compile": self.compile,
        }


def resolve_device_config(
    config: Config,
    size: ModelSize,
    tokens: int = 0,
    ranks: int = 1,
    earlier: Mapping[str, Any] | None = None,
) -> DeviceConfig:
    """Resolves each `auto`, for a run that generates at most so many tokens.

    `earlier` has the choices that the run began with. On the same kind of device they are kept.
    """
    device = _device(config.device)
    cuda = device.type == "cuda"
    if not earlier or torch.device(earlier["device"]).type != device.type:
        earlier = {}
    precision: str = config.precision
    if precision == "auto":
        precision = earlier.get("precision") or _fastest_precision(config, device, size.width)
    kernels = _kernels(config, device, precision, earlier.get("kernels"))
    compiles = config.rollout.compile
    if compiles == "auto" and "rollout.compile" in earlier:
        compiles = bool(earlier["rollout.compile"])
    elif compiles == "auto":
        compiles = size.parameters * tokens >= WORTH_COMPILING.get(device.type, math.inf)
    if compiles and device.type == "cpu" and not cpp.compiler():
        log.warning("There is no C++ compiler, so the model runs eagerly. Install g++ to compile.")
        compiles = False
    pack_tokens, max_rows = config.optim.pack_tokens, config.rollout.max_rows
    card = torch.cuda.get_device_properties(device).total_memory if cuda else 0
    if pack_tokens == "auto" and cuda:
        free = card - weight_bytes(config, size, precision, ranks)
        per_token = 1.5 * DTYPES[precision].itemsize * size.parameters / size.width
        pack_tokens = _power_of_two(0.6 * free / per_token, 512, 16384)
    elif pack_tokens == "auto":
        # Every pack computes its prompt again, so it should hold several responses.
        pack_tokens = min(max(768, 5 * config.rollout.max_tokens), 2048)
    if max_rows == "auto":
        # Sampling holds about six fp32 copies of the logits, and may take a tenth of the card.
        max_rows = _power_of_two(0.1 * card / (24 * size.vocabulary), 64, 1024) if cuda else 256
    cache_bytes = None if cuda else 2 * GIGABYTE
    if config.rollout.cache_gb != "auto":
        cache_bytes = int(config.rollout.cache_gb * GIGABYTE)
    reuse_gb = config.rollout.reuse_gb
    if device.type != "cpu" or ranks > 1 or trains_adapter(config, size):
        reuse_gb = 0
    elif reuse_gb == "auto":
        pays = config.rollout.max_tokens >= REUSE_TOKENS
        room = min(1.3, total_memory() / 16 / GIGABYTE) if pays else 0
        reuse_gb = earlier.get("rollout.reuse_gb", room)
    return DeviceConfig(
        device, precision, kernels, compiles, pack_tokens, max_rows, cache_bytes, reuse_gb
    )


def trains_adapter(config: Config, size: ModelSize) -> bool:
    return size.is_adapter if config.lora.rank == "auto" else bool(config.lora.rank)


def weight_bytes(config: Config, size: ModelSize, precision: str, ranks: int) -> float:
    """What each rank holds in weights, gradients and moments. An adapter's own are left out."""
    algorithm, computed = resolve_algorithm(config), DTYPES[precision].itemsize
    if trains_adapter(config, size):
        # The base, and the merged weights that generate. Loading takes 4 bytes a parameter.
        return size.parameters * max(4.0, 2 * computed + (computed / ranks if ranks > 1 else 0))
    frozen = [algorithm.kl, algorithm.distill_weight and config.teacher.model == "ema"]
    each = (32 if algorithm.advantage == "gae" else 16) + sum(4 for kept in frozen if kept)
    copy = computed if ranks > 1 or precision != "fp32" else 0
    # Each rank holds the model whole, and maybe one copy of it, before they are split.
    return size.parameters * (max(each / ranks, 8 if each > 16 else 4) + copy)


def on_own_device(config: Config, index: int) -> Config:
    """The settings for one of several processes, each of which has a GPU if there are any."""
    cuda = config.device in ("auto", "cuda") and torch.cuda.is_available()
    return config.model_copy(update={"device": f"cuda:{index}" if cuda else "cpu"})


def check_devices(device: str, ranks: int, actors: int) -> None:
    """Refuses a run whose processes on this machine cannot each have a device."""
    run = f"run with {ranks} learner rank{'s' if ranks > 1 else ''}"
    if actors:
        run += f" and {actors} rollout workers"
    if device not in ("auto", "cpu", "cuda"):
        raise UsageError(
            f"device is {device}, and a {run} needs a device for each process. Set device to "
            "auto, cpu or cuda, and choose GPUs with CUDA_VISIBLE_DEVICES."
        )
    if _device(device).type == "cuda" and ranks + actors > torch.cuda.device_count():
        raise UsageError(
            f"A {run} needs {ranks + actors} GPUs here, and torch finds "
            f"{torch.cuda.device_count()}. Lower the counts in [cluster]."
        )


def total_memory() -> int:
    """Of the machine, or of the container that this runs in."""
    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return int(min(limits))


def _fastest_precision(config: Config, device: torch.device, width: int) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp32"
    if config.cluster.address:  # The rollout workers may have other processors.
        return "fp32"
    # A narrow model spends its time outside the products, and bf16 only adds conversions.
    timed = device.type == "cpu" and width >= 512 and cpu.has_bfloat16() and cpu.has_onednn()
    return "bf16" if timed and bf16_speedup(width) >= BF16_SPEEDUP else "fp32"


@cache
def bf16_speedup(width: int) -> float:
    """How much faster this CPU computes a product in bf16 than by either library in fp32."""

    def seconds(dtype: torch.dtype, onednn: bool) -> float:
        input, weight = torch.ones(512, width, dtype=dtype), torch.ones(2048, width, dtype=dtype)
        work = partial(cpu.product, input, weight, None, onednn=onednn)
        return min(timeit.repeat(work, number=1, repeat=10))

    fp32 = min(seconds(torch.float32, onednn=False), seconds(torch.float32, onednn=True))
    return fp32 / seconds(torch.bfloat16, onednn=False)


def _kernels(config: Config, device: torch.device, precision: str, earlier: str | None) -> str:
    if config.kernels == "onednn" and not cpu.has_onednn():
        raise UsageError("This build of torch has no oneDNN. Set kernels to auto.")
    if config.kernels == "cpp" and not cpp.compiler():
        raise UsageError("kernels is cpp, which needs a C++ compiler. Install g++, or set auto.")
    if config.kernels != "auto":
        return config.kernels
    features = cpu.features()
    if device.type == "cpu" and (earlier == "cpp" or (not earlier and features.get("avx2"))):
        if cpp.compiler():
            return "cpp"
        log.info("There is no C++ compiler, so generation is slower. Install g++ to speed it up.")
        earlier = None
    if not cpu.has_onednn():
        return "blas"
    # SSE4a is AMD's alone, and torch's BLAS, Intel's MKL, is slow at thin products there.
    onednn = features.get("sse4a") or (precision == "bf16" and cpu.has_bfloat16())
    return earlier or ("onednn" if onednn else "blas")


def _power_of_two(most: float, lowest: int, highest: int) -> int:
    """The largest up to `most`, within the bounds."""
    return 1 << int(math.log2(min(max(most, lowest), highest)))


def _device(name: str) -> torch.device:
    # Torch counts GPUs that it cannot use, if the driver is older than its build.
    count, works = torch.cuda.device_count(), torch.cuda.is_available()
    present = [f"cuda:{index}" for index in range(count)] if works else []
    present += ["cpu", "mps"] if torch.backends.mps.is_available() else ["cpu"]
    if count and not works and name.startswith(("auto", "cuda")):
        message = (
            f"There is a GPU, but its driver does not run torch's build for CUDA "
            f"{torch.version.cuda}. Update the driver, or install a torch for an older CUDA."
        )
        if name != "auto":
            raise UsageError(message)
        log.warning(f"{message} This run is on the CPU.")
    name = {"auto": present[0], "cuda": "cuda:0"}.get(name, name)
    if name not in present:
        raise UsageError(
            f"torch finds no {name} device. Set device to one of: {', '.join(present)}."
        )
    return torch.device(name)


@dataclass(frozen=True, slots=True)
class Requirement:
    """How much memory or disk a run needs, against what there is."""

    what: str
    needed: float
    available: float
    fix: str

    def __str__(self) -> str:
        return f"{self.needed / GIGABYTE:.2f} GB of {self.available / GIGABYTE:.1f} GB"

    def problem(self) -> str | None:
        if self.needed <= self.available:
            return None
        return (
            f"The run needs {self.needed / GIGABYTE:.1f} GB of {self.what}, and there are "
            f"{self.available / GIGABYTE:.1f}. {self.fix}"
        )


@contextmanager
def explain_out_of_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        mistake = UsageError(
            "The device is out of memory. Lower optim.pack_tokens, rollout.cache_gb or "
            "rollout.max_rows, or set optim.activation_checkpointing, none of which changes what "
            "is learned. Or use more GPUs, an adapter (lora.rank) or a smaller model."
        )
        mistake.__notes__ = getattr(error, "__notes__", [])
        raise mistake from error


def disk_need(config: Config, learner: Learner, folder: Path) -> Requirement:
    """One more checkpoint than is kept exists while the newest is written."""
    state = learner.state_dict()
    sizes = {
        name: sum(4 * tensor.numel() for tensor in own.values()) for name, own in state.items()
    }
    trained = sizes["model"] + sizes.get("critic", 0)
    checkpoint = 2 * trained + sum(size for name, size in sizes.items() if "optimizer" not in name)
    total = (max(config.checkpoint.keep, 1) + 1) * checkpoint + (
        1 + config.checkpoint.best
    ) * sizes["model"]
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    fix = "Make room, choose another disk with --out, or lower checkpoint.keep."
    return Requirement("disk", total, shutil.disk_usage(existing).free, fix)


def weights_need(config: Config, device_config: DeviceConfig, size: ModelSize) -> Requirement:
    """Of the weights, gradients and moments alone."""
    ranks = rank_count(config.cluster)
    needed = weight_bytes(config, size, device_config.precision, ranks)
    if device_config.device.type == "cpu":  # There the ranks share one memory.
        needed *= ranks
    fix = "That is for the weights alone. Choose a smaller model or a larger machine"
    fix += "." if trains_adapter(config, size) else ", or train an adapter with lora.rank."
    return Requirement("memory", needed, available_memory(device_config.device), fix)


def available_memory(device: torch.device) -> int:
    """What is free, and what this process holds already."""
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
