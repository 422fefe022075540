"""llama-server as an engine, with a probe that it applies the sampling settings of a request."""

import math
from typing import Any

from oracle.targets.engine.chat_template import QUESTION, TemplatedCodec
from oracle.targets.llama_cpp.codec import LlamaCodec
from oracle.targets.llama_cpp.sampling import sampling
from oracle.targets.llama_cpp.server import FLAT, LlamaTransport
from oracle.targets.served.engine import RolloutEngine
from oracle.targets.served.prompts import prompt_difference
from oracle.targets.served.protocol import Completion
from oracle.types.decoder import Decoding
from oracle.types.errors import InputError

_PROBE_BIAS, _PROBE_PENALTY = 1000, 2.0


class LlamaEngine(RolloutEngine):
    def __init__(self, transport: LlamaTransport, codec: LlamaCodec) -> None:
        super().__init__(transport, transport.vocabulary, transport.vocabulary)
        self._server, self._servers_prompt = transport, codec.servers_prompt
        seen, unseen = codec.encode("a")[-1], codec.encode("b")[-1]
        self._check_sampling(seen)
        odds = [self._log_odds(seen, unseen, penalty) for penalty in (0.0, _PROBE_PENALTY)]
        self._penalises_prompt = abs(odds[0] - odds[1] - _PROBE_PENALTY) < _PROBE_PENALTY / 2

    def check(self, decoding: Decoding) -> None:
        if decoding.order != "llama.cpp" and (decoding.presence_penalty or decoding.frequency_penalty):
            raise InputError(
                f"decoder_order {decoding.order}: llama.cpp's presence and frequency penalties count the prompt too; "
                "use decoder_order llama.cpp, or the torch engine"
            )
        if decoding.penalises and not self._penalises_prompt:
            raise InputError(
                f"{self._server.name} leaves the prompt out of its penalties, so it cannot continue a partial reply; "
                "turn the penalties off, or use another build"
            )

    def check_prompts(self, codec: TemplatedCodec, with_tools: bool) -> None:
        """The template is the server's own, so only its variables can differ, and a plain question shows those."""
        if found := prompt_difference(codec, self._servers_prompt, [QUESTION], ()):
            raise InputError(
                f"{self._server.name} builds another prompt than amis does with its chat template: {found}; give the "
                "variables that it sets, such as enable_thinking, in --chat-template-kwargs"
            )

    def _check_sampling(self, token: int) -> None:
        """Refuses a server that overrides a request's settings, or reports probabilities from before the decoder."""
        request = Completion((token,), Decoding(temperature=0.5, top_k=1, order="llama.cpp"), listed=2)

        def fault(answer: Any) -> str | None:
            used = answer["generation_settings"]
            if kept := [name for name, value in sampling(request).items() if used.get(name, value) != value]:
                return f"keeps its own {kept[0]} and ignores the request's; restart it without that setting"
            if used.get("speculative.types", "none") != "none":
                return "drafts tokens, for which it gives no probabilities; restart it without speculative decoding"
            if any(step["prob"] != 1 for step in answer.get("completion_probabilities", [])):
                return "returns probabilities from before the decoder; use another build"
            return None

        if found := self._server.ask(request, fault):
            raise InputError(f"{self._server.name} {found}")

    def _log_odds(self, seen: int, unseen: int, penalty: float) -> float:
        """Returns the log-odds of a token in the prompt against one that is not. A bias puts both in the top two."""

        def read(answer: Any) -> float:
            listed = {entry["id"]: entry["prob"] for entry in answer["completion_probabilities"][0]["top_probs"]}
            return FLAT * math.log(listed[seen] / listed[unseen])

        request = Completion((seen,), Decoding(temperature=FLAT, presence_penalty=penalty, order="llama.cpp"), listed=2)
        return self._server.ask(request, read, logit_bias=[[seen, _PROBE_BIAS], [unseen, _PROBE_BIAS]])
