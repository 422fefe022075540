"""The transport to a llama-server, over its native completion endpoint."""

import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from oracle.targets.engine.distribution import NOT_FINITE, next_token_distribution
from oracle.targets.llama_cpp.sampling import sampling
from oracle.targets.served.client import Client
from oracle.targets.served.protocol import Completion, Step, rounding
from oracle.types.errors import RunError

T = TypeVar("T")

FLAT = 16.0
"""A temperature so high that the distribution is nearly uniform, and no probability underflows."""

_FLAT_ATTEMPTS = 32
_NO_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
# The server parses every reply as a chat message, which fails on invalid UTF-8. This parser accepts anything.
_NO_PARSING = {"chat_parser": json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})}


class LlamaTransport:
    def __init__(self, client: Client, context_length: int, vocabulary: int, adapter_scales: Sequence[float]) -> None:
        self.name, self.context_length, self.vocabulary = client.name, context_length, vocabulary
        # Rollouts end at different times, and a deep queue keeps the server busy until the last.
        self.batch_rows = 16 * client.concurrency
        self._client = client
        # Reusing the KV cache at shifted positions would change the probabilities.
        self._common: dict[str, Any] = {"return_tokens": True, "cache_prompt": True, "n_cache_reuse": 0}
        if adapter_scales:  # another client could change the server's own scales during the run
            self._common["lora"] = [{"id": number, "scale": scale} for number, scale in enumerate(adapter_scales)]
        # A build that rejects this parser may not need it. If it does, a later request raises.
        with suppress(RunError, ValueError):
            client.ask("/completion", {"prompt": [0], "n_predict": 1} | _NO_PARSING, dict, patient=False)
            self._common |= _NO_PARSING

    def complete(self, requests: Sequence[Completion]) -> list[list[Step]]:
        # A slot caches one sequence, so requests with a common prefix should be sent one after another.
        ordered = sorted(dict.fromkeys(requests), key=lambda request: request.tokens)
        asked = [(self._body(request), partial(self._read_steps, request)) for request in ordered]
        entries = max((request.entries for request in ordered), default=0)
        rollouts = dict(zip(ordered, self._client.ask_all("/completion", asked, entries=entries), strict=True))
        for request, steps in rollouts.items():
            if request.listed and not steps[-1].scores:
                prefix = request.prefix + tuple(step.token for step in steps[:-1])
                steps[-1] = self._recover(replace(request, prefix=prefix), steps[-1].token)
        return [rollouts[request] for request in requests]

    def close(self) -> None:
        self._client.close()

    def ask(self, request: Completion, read: Callable[[Any], T], **changes: Any) -> T:
        return self._client.ask("/completion", self._body(request) | changes, read, entries=request.entries)

    def flat_list(self, request: Completion, read: Callable[[Any], T]) -> dict[int, T]:
        """Returns `read(entry)` for each top token at temperature FLAT, with the penalties but no truncation."""
        flat = request.decoding.model_copy(update={"temperature": FLAT, "top_k": 0, "top_p": 1.0, "min_p": 0.0})

        def entries(answer: Any) -> dict[int, T]:
            steps = answer.get("completion_probabilities", [])
            listed = [entry for step in steps[:1] for entry in step["top_probs"]]
            self._require_complete([entry["prob"] for entry in listed], request)
            return {int(entry["id"]): read(entry) for entry in listed if entry["prob"]}

        for seed in range(_FLAT_ATTEMPTS):
            if found := self.ask(replace(request, decoding=flat, steps=1, seed=seed), entries):
                return found
        raise RunError(f"{self.name} returns no probabilities")

    def _body(self, request: Completion) -> dict[str, Any]:
        return {"prompt": request.tokens, **self._common, **sampling(request)}

    def _read_steps(self, request: Completion, answer: Any) -> list[Step]:
        """Returns the steps up to a stop token, or up to the first step with no list, which gets empty scores.

        The server omits the list for a token that ends inside a UTF-8 character, or that a draft model wrote.
        """
        tokens, entries = list(map(int, answer["tokens"])), answer.get("completion_probabilities", [])
        if not 0 < len(tokens) <= request.steps:
            raise ValueError("it returned no tokens, or more than were requested")
        if any(entry["prob"] is None for entry in entries):
            raise FloatingPointError(NOT_FINITE)
        steps = []
        for place, token in enumerate(tokens):
            if request.decoding.temperature == 0:
                steps.append(Step(token, {token: 0.0}))
            elif not request.listed:
                steps.append(Step(token, {}))
            elif place < len(entries) and entries[place]["id"] == token and entries[place]["top_probs"]:
                steps.append(self._read_step(request, entries[place]))
            else:
                return [*steps, Step(token, {})]
            if token in request.stop_tokens:
                break
        return steps

    def _read_step(self, request: Completion, entry: Any) -> Step:
        self._require_complete([each["prob"] for each in entry["top_probs"]], request)
        scores = {int(each["id"]): math.log(each["prob"]) for each in (*entry["top_probs"], entry) if each["prob"]}
        return Step(int(entry["id"]), scores)

    def _require_complete(self, probabilities: list[float | None], request: Completion) -> None:
        """Checks that a list that is shorter than requested holds all the mass, since it is treated as complete."""
        if None in probabilities:  # the server writes NaN as null
            raise FloatingPointError(NOT_FINITE)
        mass = math.fsum(filter(None, probabilities))
        if 0 < len(probabilities) < request.listed and mass < 1 - rounding(self.vocabulary):
            raise ValueError(f"it cut a list of {request.listed} tokens to {len(probabilities)}")

    def _recover(self, request: Completion, token: int) -> Step:
        """Fetches the list for a step that came without one. Drawing again would favour tokens that have a list."""
        wanted = replace(request, listed=min(request.decoding.top_k or self.vocabulary, self.vocabulary))
        found = self.flat_list(wanted, lambda entry: FLAT * math.log(entry["prob"]))
        logits = np.full(self.vocabulary, -math.inf)
        logits[list(found)] = list(found.values())
        rest = request.decoding.model_copy(update=_NO_PENALTIES)
        whole = next_token_distribution(logits, rest, (), ())
        listed = (np.arange(len(whole.tokens)) < request.listed) | (whole.tokens == token)
        return Step(token, dict(zip(whole.tokens[listed].tolist(), whole.log_probs[listed].tolist(), strict=True)))
