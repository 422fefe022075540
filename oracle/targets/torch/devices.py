"""What differs between a CPU and an accelerator: kernels, and memory."""

import gc
from contextlib import AbstractContextManager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

_DEFAULT_KV_BYTES = 4 << 30


def shape_free_attention() -> AbstractContextManager[object]:
    """Leaves out cuDNN, which builds a plan for each new shape. Nearly every pass has one."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def default_kv_bytes(device: torch.device) -> int:
    # A third of what is free leaves room for the activations, and for a judge on the same card.
    return torch.cuda.mem_get_info(device)[0] // 3 if device.type == "cuda" else _DEFAULT_KV_BYTES


def free_memory() -> None:
    """torch keeps freed blocks for itself, where neither vLLM nor the sizing of the next KV cache sees them."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    elif torch.backends.mps.is_available():
        torch.mps.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    message = str(error).lower()
    return isinstance(error, MemoryError) or "out of memory" in message or "can't allocate memory" in message
