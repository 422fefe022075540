"""Attention kernels and memory handling, which differ between a CPU and an accelerator."""

import ctypes
import gc
import platform
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

_DEFAULT_KV_BYTES = 4 << 30


def shape_free_attention() -> AbstractContextManager[object]:
    """Disables cuDNN attention, which builds a plan for each new input shape. Nearly every pass has a new shape."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def default_kv_bytes(device: torch.device) -> int:
    # A third of what is free leaves room for the activations, and for a judge on the same card.
    return torch.cuda.mem_get_info(device)[0] // 3 if device.type == "cuda" else _DEFAULT_KV_BYTES


def free_memory() -> None:
    """Releases torch's cached blocks, which vLLM and the sizing of the next KV cache would count as used memory."""
    gc.collect()
    trim_heap()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    elif torch.backends.mps.is_available():
        torch.mps.empty_cache()


def trim_heap() -> None:
    """Gives freed weights back to the system. glibc keeps them for the threads that loaded them, which have ended."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    message = str(error).lower()
    return isinstance(error, MemoryError) or "out of memory" in message or "can't allocate memory" in message


def is_on_x86(model: Any) -> bool:
    return model.device.type == "cpu" and platform.machine().lower() in ("x86_64", "amd64")
