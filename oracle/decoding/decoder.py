"""The decoder D: the settings of the deployed sampler."""

from typing import Literal

from pydantic import Field

from oracle.case import Frozen

Order = Literal["transformers", "vllm"]


class Decoding(Frozen):
    """A complete decoder. The defaults are neutral. vLLM's order differs in applying min-p before top-p."""

    temperature: float = Field(1.0, ge=0)
    top_k: int = Field(0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, gt=0)
    max_new_tokens: int = Field(256, ge=1)
    order: Order = "transformers"
