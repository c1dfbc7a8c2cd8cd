"""What differs between devices: autocast, transfers, free memory and running out of it."""

import re

import torch
from torch import Tensor

GIGABYTE = 10**9
CACHE_SHARE = 0.9
"""How much of a GPU's free memory the KV cache takes. The rest is for prefills and logits."""
LEAST_WORKING_BYTES = 2 * GIGABYTE
"""Where little is free, the cache leaves this much, or a third."""
CACHE_STEP_BYTES = GIGABYTE // 8
"""The budget is rounded down to this, so that it is mostly the same from one step to the next."""


def use_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # cuDNN's attention plans for up to a second at each new shape, and most packs have one.
        torch.backends.cuda.enable_cudnn_sdp(False)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Has matmuls computed in `dtype`, whatever the type of the weights."""
    mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if mixed else None, mixed, cache_enabled=False)


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """A host tensor that can be copied to the device without waiting for the work queued there.

    Torch reuses a pinned buffer as soon as the copies from it have run, and no sooner.
    """
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    return pinned(tensor, device).to(device, non_blocking=device.type == "cuda")


class Download:
    """A copy of a tensor to the host. Waiting for it is not waiting for work that came after it."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
        self._done = (
            torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None
        )

    def wait(self) -> Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._tensor


def free_bytes(device: torch.device) -> int:
    """What a GPU has free, with what torch holds there and does not use."""
    idle_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle_bytes


def free_cache_bytes(device: torch.device) -> int:
    free = free_bytes(device)
    budget = int(min(CACHE_SHARE * free, free - min(LEAST_WORKING_BYTES, free / 3)))
    return budget - budget % CACHE_STEP_BYTES


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU and on MPS, torch raises a plain RuntimeError."""
    said = re.search("out of memory|can't allocate memory|not enough memory", str(error))
    typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return typed or (isinstance(error, RuntimeError) and said is not None)
