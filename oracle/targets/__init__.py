"""The models that amis can ask: torch, vLLM, llama.cpp, LiteLLM and Python. Each imports its own heavy libraries."""

import os
from pathlib import Path

# Huge pages for torch's large CPU tensors spare most page faults. It reads this at its first allocation.
if Path("/sys/kernel/mm/transparent_hugepage").exists():
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
