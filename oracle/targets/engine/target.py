"""A target that runs on an engine. Draws, calibration, the roles and local judges all sample through its loop."""

import math
import random
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from oracle.targets.base import SamplingTarget
from oracle.targets.batching import BatchRequest, ModelFailure, Steps
from oracle.targets.deadline import OutOfTime
from oracle.targets.engine.base import Codec, Engine, Query, TemplateRefusal, Tokens
from oracle.targets.replies.messages import read_text
from oracle.targets.replies.parts import Parts
from oracle.targets.replies.tokens import Reader
from oracle.types.decoder import Decoding
from oracle.types.transcript import Request, Transcript

_NEUTRAL = Decoding()


class Prompt(NamedTuple):
    tokens: Tokens
    reader: Reader
    """Reads the replies to this prompt, which may have opened a thinking block."""


class EngineTarget(SamplingTarget):
    def __init__(self, engine: Engine, codec: Codec, decoding: Decoding) -> None:
        engine.check(decoding)
        self.runner = self.engine = engine
        self.codec, self.decoding = codec, decoding

    def sample(self, request: Request) -> Steps[Transcript]:
        try:
            if request.choices:
                return (yield from self._weigh_choices(request))
            prompt = self.encode(request)
        except (ModelFailure, OutOfTime, TemplateRefusal) as failure:
            return Transcript.failed(str(failure))
        rng = random.Random(request.seed)
        transcript = yield from self.sample_from(prompt, rng, greedy=request.greedy, one_line=request.one_line)
        if request.verbatim or not transcript.is_whole:
            return transcript
        # Only a role's answer is used, so its thinking is removed even if the markers are plain text.
        parts = Parts.of(transcript) if transcript.last.thinking else read_text(transcript.text)
        if request.one_line:
            parts = parts._replace(answer=parts.answer.strip().partition("\n")[0])
        return transcript.model_copy(update={"turns": (parts.as_turn(),)})

    def encode(self, request: Request, named: Sequence[str] = ()) -> Prompt:
        """Raises TemplateRefusal, or ModelFailure if the prompt is too long. `named` is passed to the Reader."""
        codec = self.codec
        if request.verbatim:
            tokens = codec.encode_chat(request.messages, request.tools)
            lead_in = codec.lead_in(request.messages, request.tools)
        else:
            question = codec.render_question(request.messages)
            tokens, lead_in = codec.encode(question + request.lead), question[-64:]
        self._require_room(tokens, self.decoding.max_new_tokens)
        return Prompt(tokens, Reader(codec, lead_in, named))

    def sample_from(
        self,
        prompt: Prompt,
        rng: random.Random,
        opening: Sequence[tuple[int, float]] = (),
        greedy: bool = False,
        one_line: bool = False,
    ) -> Steps[Transcript]:
        """Samples a reply to its end. It starts with the `opening` tokens, each given with its log-probability."""
        codec, longest = self.codec, self.decoding.max_new_tokens
        decoding = self.decoding.model_copy(update={"temperature": 0.0}) if greedy else self.decoding
        tokens: Tokens = tuple(token for token, _ in opening)
        log_probs, error = [log_prob for _, log_prob in opening], ""
        stopped = bool(tokens) and tokens[-1] in codec.stop_tokens
        try:
            while not stopped and len(tokens) < longest:
                query = Query(prompt.tokens, tokens, decoding, 1, rng.random(), longest - len(tokens))
                for step in (yield BatchRequest([query])).outputs[0]:
                    tokens += (step.tokens.item(step.chosen),)
                    log_probs.append(step.log_probs.item(step.chosen))
                    if stopped := tokens[-1] in codec.stop_tokens or (one_line and self._ends_a_line(tokens)):
                        break
        except ModelFailure as failure:
            error = str(failure)
        return Transcript(
            turns=(prompt.reader.read(tokens).as_turn(tokens, log_probs),),
            ending="failed" if error else "ok" if stopped else "cut_off",
            error=error,
            input_tokens=len(prompt.tokens),
            output_tokens=len(tokens),
        )

    def _ends_a_line(self, tokens: Tokens) -> bool:
        return "\n" in self.codec.piece(tokens[-1]) and "\n" in self.codec.decode(tokens).lstrip()

    def _weigh_choices(self, request: Request) -> Steps[Transcript]:
        """Returns the probability that the reply starts with each of the request's choices."""
        opening = self.codec.render_question(request.messages) + request.lead
        spelled = [self.codec.encode(opening + choice) for choice in request.choices]
        shared = sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, zip(*spelled, strict=False)))
        prompt = spelled[0][: min(shared, min(map(len, spelled)) - 1)]
        endings = [tokens[len(prompt) :] for tokens in spelled]
        self._require_room(prompt, max(map(len, endings)))

        prefixes = sorted({ending[:length] for ending in endings for length in range(len(ending))})
        result = yield BatchRequest([Query(prompt, prefix, _NEUTRAL) for prefix in prefixes])
        step_log_prob = {
            (*prefix, token): log_prob
            for prefix, (listed,) in zip(prefixes, result.outputs, strict=True)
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
        return Transcript(probabilities=tuple(probabilities), input_tokens=len(prompt), output_tokens=1)

    def _require_room(self, prompt: Tokens, reply_tokens: int) -> None:
        limits = ((self.codec.context_length, "the model's context"), (self.engine.capacity, "kv_cache_mb"))
        for limit, holder in limits:
            if len(prompt) + reply_tokens > limit:
                needed = f"{len(prompt)} prompt tokens and {reply_tokens} reply tokens"
                raise ModelFailure(f"{needed} exceed the {limit} that {holder} holds")
