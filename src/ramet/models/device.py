"""What differs between devices: autocast, free memory and running out of it."""

import re

import torch

GIGABYTE = 10**9
CACHE_SHARE = 0.7
"""How much of a GPU's free memory the KV cache takes. The rest is for prefills and logits."""


def use_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # cuDNN's attention plans for up to a second at each new shape, and most packs have one.
        torch.backends.cuda.enable_cudnn_sdp(False)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Has matmuls computed in `dtype`, whatever the type of the weights."""
    mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if mixed else None, mixed, cache_enabled=False)


def free_cache_bytes(device: torch.device) -> int:
    idle_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(CACHE_SHARE * (torch.cuda.mem_get_info(device)[0] + idle_bytes))


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU and on MPS, torch raises a plain RuntimeError."""
    said = re.search("out of memory|can't allocate memory|not enough memory", str(error))
    typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return typed or (isinstance(error, RuntimeError) and said is not None)
