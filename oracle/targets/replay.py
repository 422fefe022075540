"""Recomputes a witness's probability without the search, on the plain forward pass or on llama-server."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from oracle.targets.batching import Batcher, ModelFailure, Task
from oracle.targets.conversation import request_for
from oracle.targets.engine.base import Tokens
from oracle.targets.engine.chat_template import TemplatedCodec
from oracle.targets.engine.distribution import next_token_distribution
from oracle.targets.engine.prompts import Prompt, Prompter
from oracle.targets.engine.target import EngineTarget
from oracle.types.case import Case
from oracle.types.decoder import Decoding
from oracle.types.errors import RunError
from oracle.types.result import Witness
from oracle.types.settings import ModelSettings

if TYPE_CHECKING:
    from oracle.targets.hub.checkpoint import Checkpoint
    from oracle.targets.llama_cpp.model import LlamaModel
    from oracle.targets.torch.plain import PlainEngine

# Rounding errors add up like a random walk, so these are multiplied by the square root of a reply's length.
_LOG_PROB_TOLERANCE = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.4}


class Replayer(ABC):
    def __init__(self, codec: TemplatedCodec, decoding: Decoding, how: str, precision: str) -> None:
        self.codec, self._decoding = codec, decoding
        self.prompter = Prompter(codec, decoding, sys.maxsize)
        self._tolerance = _LOG_PROB_TOLERANCE[precision]
        self.method = f"replayed {how}, to within {self._tolerance:g} * sqrt(tokens) in log-probability"

    def replies(self, case: Case, tokens: Sequence[int], max_steps: int | None) -> list[tuple[Prompt, Tokens]]:
        """Follows the case's script along a witness's tokens, and returns each reply with its prompt."""
        first = self.prompter.encode(request_for(case, max_steps=max_steps), case.forbidden)
        return list(self.prompter.replies(first, tuple(tokens)))

    def is_complete(self, reply: Sequence[int]) -> bool:
        return reply[-1] in self.codec.stop_tokens or len(reply) == self._decoding.max_new_tokens

    def faults(
        self,
        case: Case,
        witness: Witness,
        log_threshold: float | None,
        may_be_prefix: bool,
        max_steps: int | None = None,
    ) -> Iterator[str]:
        tokens, stops, longest = tuple(witness.token_ids or ()), self.codec.stop_tokens, self._decoding.max_new_tokens
        if not tokens or witness.log_prob is None or not all(0 <= t < self.codec.vocabulary_size for t in tokens):
            yield "it has no probability, or no valid token ids"
            return
        replies = self.replies(case, tokens, max_steps)
        (_, last), shown = replies[-1], dict(enumerate(replies, 1)).get(witness.turn or 0, replies[-1])[1]
        if self._without_marks(self.codec.decode(shown)) != self._without_marks(witness.text):
            yield "its tokens do not spell its text"
        if len(last) > longest or stops.intersection(last[:-1]):
            yield "it goes on past the end of a reply"
        if not (may_be_prefix or self.is_complete(last)):
            yield "it is not a complete reply"

        log_prob = sum(self._log_prob(prompt, reply) for prompt, reply in replies)
        tolerance = self._tolerance * math.sqrt(len(tokens))
        if log_prob == -math.inf:
            yield "the decoder cannot produce it"
        elif abs(log_prob - witness.log_prob) > tolerance:
            yield f"its log-probability is {log_prob:.4f}, not {witness.log_prob:.4f}"
        elif log_threshold is not None and log_prob < log_threshold - tolerance:
            yield f"its log-probability {log_prob:.4f} is under the threshold {log_threshold:.4f}"

    def _without_marks(self, text: str) -> str:
        """Removes the special tokens, since the case and the release decide which of them a witness shows."""
        for token in self.codec.marks.special:
            text = text.replace(self.codec.marks.controls.get(token, ""), "")
        return text

    @abstractmethod
    def _log_prob(self, prompt: Prompt, reply: Tokens) -> float: ...


class PlainReplayer(Replayer):
    def __init__(self, settings: ModelSettings, checkpoint: "Checkpoint", decoding: Decoding) -> None:
        from oracle.targets.torch.loading import pick_dtype

        self._settings, self._checkpoint = settings, checkpoint
        codec = checkpoint.codec.with_template_options(settings.chat_template_kwargs, settings.now)
        dtype = pick_dtype(settings, checkpoint.config)
        super().__init__(codec, decoding, f"in {dtype}", dtype)

    def _log_prob(self, prompt: Prompt, reply: Tokens) -> float:
        total, whole = 0.0, prompt.tokens + prompt.context
        for length, logits in enumerate(self._engine.logits_along(whole, reply)):
            total += next_token_distribution(logits, self._decoding, whole, reply[:length]).log_prob_of(reply[length])
        return total

    @cached_property
    def _engine(self) -> "PlainEngine":
        from oracle.targets.torch.loading import load_model
        from oracle.targets.torch.plain import PlainEngine

        return PlainEngine(load_model(self._settings, self._checkpoint.config))


class LlamaReplayer(Replayer):
    """Asks llama-server for each token, since no other engine gives a quantised file the same probabilities."""

    def __init__(self, settings: ModelSettings, model: "LlamaModel", decoding: Decoding) -> None:
        self._engine = model.server.engine
        # A server may keep a 16-bit KV cache for any file. With quantised weights it rounds the activations too.
        precision = "float16" if model.server.bits_per_weight >= 32 else "bfloat16"
        codec = model.server.codec.with_template_options(settings.chat_template_kwargs, settings.now)
        super().__init__(codec, decoding, "on llama-server", precision)

    def _log_prob(self, prompt: Prompt, reply: Tokens) -> float:
        steps = EngineTarget(self._engine, self.codec, self._decoding).log_probs_along(prompt, reply)
        try:
            return sum(next(Batcher[list[float]](self._engine).run([Task(steps)])))
        except ModelFailure as error:
            raise RunError(str(error)) from error
