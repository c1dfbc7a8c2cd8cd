"""Where the model runs, in what precision and within what budgets."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from ramet.config import Config
from ramet.errors import UsageError

GIGABYTE = 10**9


@dataclass(frozen=True, slots=True)
class Placement:
    """What the settings that depend on the machine came to."""

    device: torch.device
    precision: str
    kernels: str
    pack_tokens: int
    cache_bytes: int | None
    """None on a GPU whose free memory decides, each time that generation starts."""

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    @property
    def name(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        if self.device.type == "cpu":
            threads = torch.get_num_threads()
            return f"CPU ({threads} thread{'s' * (threads > 1)})"
        return "MPS"


def place(config: Config, kernels: str | None = None) -> Placement:
    """`kernels` are those that a resumed run began with. Others would round differently."""
    device = _device(config.device)
    cuda = device.type == "cuda"
    precision, pack_tokens = config.precision, config.optim.pack_tokens
    if precision == "auto":
        precision = "bf16" if cuda and torch.cuda.get_device_capability(device)[0] >= 8 else "fp32"
    if pack_tokens == "auto":
        # Every pack computes its prompt again, so it should hold several responses.
        pack_tokens = 4096 if cuda else min(max(768, 5 * config.rollout.max_tokens), 2048)
    cache = None if cuda else 2 * GIGABYTE
    if config.rollout.cache_gb != "auto":
        cache = int(config.rollout.cache_gb * GIGABYTE)
    return Placement(device, precision, _kernels(config, kernels, precision), pack_tokens, cache)


def free_cache_bytes(device: torch.device) -> int:
    """Most of what is free on a GPU. The rest is for reading prompts and for the logits."""
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(0.7 * (torch.cuda.mem_get_info(device)[0] + idle))


def on_own_device(config: Config, index: int) -> Config:
    """The settings for one of several processes, each of which has a GPU if there are any."""
    cuda = config.device in ("auto", "cuda") and torch.cuda.is_available()
    return config.model_copy(update={"device": f"cuda:{index}" if cuda else "cpu"})


def check_devices(config: Config, processes: int, why: str) -> None:
    """For a run with several processes on this machine."""
    if config.device not in ("auto", "cpu", "cuda"):
        raise UsageError(
            f"device is {config.device}, and {why} needs a device for each process. Set device to "
            "auto, cpu or cuda, and choose GPUs with CUDA_VISIBLE_DEVICES."
        )
    if _device(config.device).type == "cuda" and processes > torch.cuda.device_count():
        raise UsageError(
            f"{why} needs {processes} GPUs here, and torch finds {torch.cuda.device_count()}. "
            "Lower the counts in [cluster]."
        )


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU and on MPS, torch raises a plain RuntimeError."""
    said = re.search("out of memory|can't allocate memory|not enough memory", str(error))
    typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return typed or (isinstance(error, RuntimeError) and said is not None)


def _kernels(config: Config, earlier: str | None, precision: str) -> str:
    onednn: Any = torch.backends.mkldnn
    if not onednn.is_available():
        if config.kernels == "onednn":
            raise UsageError("This build of torch has no oneDNN. Set kernels to auto.")
        return "blas"
    if config.kernels != "auto":
        return config.kernels
    features: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    # SSE4a is AMD's alone, and torch's BLAS, Intel's MKL, is slow there.
    wanted = ["sse4a", *["avx512_bf16", "amx_bf16"] * (precision == "bf16")]
    return earlier or ("onednn" if any(map(features.get, wanted)) else "blas")


def _device(name: str) -> torch.device:
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present += ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    name = {"auto": present[0], "cuda": "cuda:0"}.get(name, name)
    if name not in present:
        raise UsageError(
            f"torch finds no {name} device. Set device to one of: {', '.join(present)}."
        )
    return torch.device(name)
