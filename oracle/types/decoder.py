"""The decoder D: the settings of the deployed sampler."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from oracle.types.base import Frozen

Order = Literal["transformers", "vllm", "llama.cpp"]
Cut = Literal["top_k", "top_p", "min_p"]

DEFAULT_MAX_NEW_TOKENS = 256
LLAMA_CPP_WINDOW = 64
"""How many of the last tokens llama.cpp's penalties see."""


class Decoding(Frozen):
    """A complete decoder. The defaults are neutral.

    All orders start with the penalties. transformers goes on with temperature, top-k, top-p and min-p; vLLM has min-p
    before top-p; llama.cpp has transformers' cuts, and the temperature after them.
    """

    temperature: float = Field(default=1.0, ge=0)
    top_k: int = Field(default=0, ge=0)
    top_p: float = Field(default=1.0, gt=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, gt=0)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    max_new_tokens: int = Field(default=DEFAULT_MAX_NEW_TOKENS, ge=1)
    order: Order = "transformers"

    @property
    def penalises(self) -> bool:
        return self.repetition_penalty != 1 or bool(self.presence_penalty or self.frequency_penalty)

    @property
    def cuts(self) -> list[Cut]:
        """The truncation steps that are turned on, in the decoder's order."""
        is_on: dict[Cut, bool] = {"top_k": self.top_k > 0, "top_p": self.top_p < 1, "min_p": self.min_p > 0}
        order: list[Cut] = ["top_k", "min_p", "top_p"] if self.order == "vllm" else list(is_on)
        return [cut for cut in order if is_on[cut]]

    @property
    def temperature_before_cuts(self) -> float:
        """What the logits are divided by before any cut. Greedy decoding needs no division."""
        return 1.0 if self.order == "llama.cpp" else self.temperature or 1.0

    @property
    def temperature_after_cuts(self) -> float:
        return (self.temperature or 1.0) / self.temperature_before_cuts

    def penalties(self, prompt: Sequence[int], reply: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The distinct tokens that the repetition penalty scales, and what is then taken off each one's logit."""
        context = np.array([*prompt, *reply], dtype=np.int64)
        if self.order == "llama.cpp":
            context = counted = context[-LLAMA_CPP_WINDOW:]
        else:
            counted = context[len(prompt) :]
        tokens = np.unique(context)
        counts = np.bincount(tokens.searchsorted(counted), minlength=len(tokens))
        return tokens, self.frequency_penalty * counts + self.presence_penalty * (counts > 0)
