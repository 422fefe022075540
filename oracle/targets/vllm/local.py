"""The transport to a vLLM that this process starts."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from oracle.targets.served.protocol import Completion, Step
from oracle.targets.vllm.sampling import sampling
from oracle.types.errors import InputError, RunError, one_line
from oracle.types.settings import ModelSettings

_MAX_LOGPROBS = 4096
_ENVIRONMENT = {
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_NO_USAGE_STATS": "1",
    # A fork would inherit the locks of this process's threads.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}


class LocalTransport:
    remedy = "leave logprobs_mode and max_logprobs out of vllm_args"
    batch_rows = 512

    def __init__(self, settings: ModelSettings) -> None:
        self.name = f"vLLM with {settings.model}"
        for variable, value in _ENVIRONMENT.items():
            os.environ.setdefault(variable, value)
        try:
            with _output_to_stderr():
                from vllm import LLM
                from vllm.platforms import current_platform

                arguments = {
                    "model": settings.model,
                    "tokenizer": settings.tokenizer,
                    "dtype": settings.dtype,
                    "trust_remote_code": settings.trust_remote_code,
                    "logprobs_mode": "processed_logprobs",
                    "max_logprobs": _MAX_LOGPROBS,
                    "generation_config": "vllm",
                    "enable_prefix_caching": True,
                    "use_tqdm_on_load": False,
                    # With torch's compiler turned off, vLLM fails to start unless it is told not to compile.
                    "enforce_eager": os.environ.get("TORCHDYNAMO_DISABLE") == "1",
                }
                if current_platform.is_cpu():
                    # The CPU build dies when it splits the prefill of a request that has a seed.
                    arguments["enable_chunked_prefill"] = False
                self._llm = LLM(**arguments | settings.vllm_args)
        except Exception as error:  # vLLM raises many kinds; TypeError and ValueError mean a bad argument
            kind = InputError if isinstance(error, TypeError | ValueError) else RunError
            raise kind(f"{self.name} did not start: {one_line(error)}") from error
        config = self._llm.model_config
        self.context_length: int = config.max_model_len
        self.max_logprobs: int = sys.maxsize if config.max_logprobs == -1 else config.max_logprobs

    def complete(self, requests: Sequence[Completion]) -> list[list[Step]]:
        from vllm import SamplingParams
        from vllm.exceptions import VLLMClientError

        values = list(map(sampling, requests))
        try:
            results = self._llm.generate(
                [{"prompt_token_ids": list(request.tokens)} for request in requests],
                [SamplingParams(**each, detokenize=False) for each in values],
                use_tqdm=False,
            )
        except (VLLMClientError, ValueError) as error:
            raise ValueError(f"{self.name} rejected a request: {one_line(error)}") from error
        except Exception as error:
            raise RunError(f"{self.name} failed: {one_line(error)}") from error
        replies = [result.outputs[0] for result in results]
        if not all(reply.token_ids for reply in replies):
            raise RunError(f"{self.name} failed: it ended a request without a token")
        return [
            [
                Step(taken, {token: entry.logprob for token, entry in listed.items()})
                for taken, listed in zip(reply.token_ids, reply.logprobs, strict=True)
            ]
            for reply in replies
        ]

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Redirects stdout's file descriptor. That covers native libraries, and workers that start meanwhile keep it."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)
