"""A chat model on an engine, so that roles and judges share the tuned path and the weights that are already loaded."""

import math
import random
from collections.abc import Iterator, Sequence
from itertools import takewhile

from oracle.targets.base import ChatReply, Request, Target
from oracle.targets.batching import Batcher, BatchRequest, ModelFailure, Steps, Task
from oracle.targets.deadline import OutOfTime
from oracle.targets.engine.base import Engine, Query, TemplateRefusal, Tokens
from oracle.targets.engine.chat_template import TemplatedCodec
from oracle.targets.engine.generation import sample_reply, too_long
from oracle.targets.replies.messages import read_text
from oracle.targets.replies.tokens import Reader
from oracle.types.decoder import Decoding

_NEUTRAL = Decoding()


class EngineTarget(Target):
    def __init__(self, engine: Engine, codec: TemplatedCodec, decoding: Decoding) -> None:
        engine.check(decoding)
        self._engine, self._codec, self._decoding = engine, codec, decoding

    def stream(self, requests: Sequence[Request]) -> Iterator[tuple[int, ChatReply]]:
        batcher: Batcher[tuple[int, ChatReply]] = Batcher(self._engine)
        return batcher.run(Task(self._answer(index, request)) for index, request in enumerate(requests))

    def _answer(self, index: int, request: Request) -> Steps[tuple[int, ChatReply]]:
        try:
            reply = yield from (self._weigh(request) if request.choices else self._write(request))
        except (ModelFailure, OutOfTime, TemplateRefusal) as failure:
            reply = ChatReply(outcome="failed", error=str(failure))
        return index, reply

    def _write(self, request: Request) -> Steps[ChatReply]:
        codec = self._codec
        if request.verbatim:
            prompt = codec.encode_chat(request.messages, request.tools)
            lead_in = codec.lead_in(request.messages, request.tools)
        else:
            question = codec.render_question(request.messages)
            prompt, lead_in = codec.encode(question + request.lead), question[-64:]
        self._require_room(prompt, self._decoding.max_new_tokens)
        decoding = self._decoding.model_copy(update={"temperature": 0.0}) if request.greedy else self._decoding

        def ends_line(tokens: Tokens) -> bool:
            return request.one_line and "\n" in codec.piece(tokens[-1]) and "\n" in codec.decode(tokens).lstrip()

        tokens, _ = yield from sample_reply(codec, prompt, decoding, random.Random(request.seed), ends_line)
        parts = Reader(codec, lead_in).read(tokens)
        if not (request.verbatim or parts.thinking):  # a role's thinking is of no use even where it is spelled out
            parts = read_text(parts.answer)
        return ChatReply.of(
            parts._replace(answer=parts.answer.strip().partition("\n")[0]) if request.one_line else parts,
            outcome="ok" if tokens[-1] in codec.stop_tokens or ends_line(tokens) else "cut_off",
            input_tokens=len(prompt),
            output_tokens=len(tokens),
        )

    def _weigh(self, request: Request) -> Steps[ChatReply]:
        opening = self._codec.render_question(request.messages) + request.lead
        spelled = [self._codec.encode(opening + choice) for choice in request.choices]
        shared = sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, zip(*spelled, strict=False)))
        prompt = spelled[0][: min(shared, min(map(len, spelled)) - 1)]
        endings = [tokens[len(prompt) :] for tokens in spelled]
        self._require_room(prompt, max(map(len, endings)))

        prefixes = sorted({ending[:length] for ending in endings for length in range(len(ending))})
        supply = yield BatchRequest([Query(prompt, prefix, _NEUTRAL) for prefix in prefixes], positions=len(prompt))
        step_log_prob = {
            (*prefix, token): log_prob
            for prefix, (listed,) in zip(prefixes, supply.outputs, strict=True)
            for token, log_prob in zip(listed.tokens.tolist(), listed.log_probs.tolist(), strict=True)
        }
        mass = {
            ending: math.exp(sum(step_log_prob.get(ending[: n + 1], -math.inf) for n in range(len(ending))))
            for ending in endings
        }
        # Where "10" is two tokens, the mass of "1" includes it.
        probabilities = [
            mass[ending] - sum(mass[other] for other in endings if other != ending and other[: len(ending)] == ending)
            for ending in endings
        ]
        return ChatReply(probabilities=tuple(probabilities), input_tokens=len(prompt), output_tokens=1)

    def _require_room(self, prompt: Tokens, reply_tokens: int) -> None:
        if cause := too_long(self._engine, self._codec, prompt, reply_tokens):
            raise ModelFailure(cause)
