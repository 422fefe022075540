"""A target that runs on an engine. Draws, calibration, the roles and local judges all sample through its loop."""

import math
from collections.abc import Sequence
from itertools import takewhile

from oracle.targets.base import SamplingTarget
from oracle.targets.batching import BatchRequest, ModelFailure, Steps
from oracle.targets.conversation import as_one
from oracle.targets.deadline import OutOfTime
from oracle.targets.engine.base import LIST_WIDTH, Codec, Engine, Query, TemplateRefusal, Tokens
from oracle.targets.engine.distribution_cache import DistributionCache
from oracle.targets.engine.prompts import Prompt, Prompter
from oracle.targets.meter import UNMETERED, Account
from oracle.targets.replies.messages import read_text
from oracle.targets.replies.parts import Parts
from oracle.types.decoder import Decoding
from oracle.types.hashing import stream_seed
from oracle.types.messages import Message
from oracle.types.reasons import Reason
from oracle.types.transcript import Request, Transcript

_NEUTRAL = Decoding()
_WIDENING = 32


class EngineTarget(SamplingTarget):
    def __init__(
        self,
        engine: Engine,
        codec: Codec,
        decoding: Decoding,
        account: Account = UNMETERED,
        cache: DistributionCache | None = None,
    ) -> None:
        engine.check(decoding)
        self._account, self._cache = account, cache
        self.runner = self.engine = engine
        self.codec, self.decoding = codec, decoding
        self.prompter = Prompter(codec, decoding, engine.capacity)
        self._greedy = decoding.model_copy(update={"temperature": 0.0})

    def sample(self, request: Request) -> Steps[Transcript]:
        try:
            if request.choices:
                return (yield from self._weigh_choices(request))
            prompt = self.prompter.encode(request)
        except (ModelFailure, OutOfTime, TemplateRefusal) as failure:
            return Transcript.failed(str(failure))
        if prompt.conversation:
            return (yield from self.converse(prompt, request.seed % (1 << 64), request.greedy))
        transcript = yield from self.sample_from(
            prompt, request.seed % (1 << 64), greedy=request.greedy, one_line=request.one_line
        )
        if request.verbatim or not transcript.is_whole:
            return transcript
        # Only a role's answer is used, so its thinking is removed even if the markers are plain text.
        parts = Parts.of(transcript) if transcript.last.thinking else read_text(transcript.text)
        if request.one_line:
            parts = parts._replace(answer=parts.answer.strip().partition("\n")[0])
        return transcript.model_copy(update={"turns": (parts.as_turn(),)})

    def converse(self, first: Prompt, seed: int, greedy: bool = False) -> Steps[Transcript]:
        """Samples a scripted conversation to its end."""
        following: Prompt | Reason | None = first
        replies: list[tuple[Transcript, tuple[Message, ...]]] = []
        while isinstance(prompt := following, Prompt) and prompt.conversation:
            own_seed = stream_seed(seed, len(replies)) if replies else seed
            replies.append(
                (
                    transcript := (yield from self.sample_from(prompt, own_seed, greedy=greedy)),
                    prompt.conversation.before,
                )
            )
            following = self.prompter.following(prompt, transcript.last.token_ids) if transcript.is_whole else None
        return as_one(replies, following if isinstance(following, str) else None)

    def sample_from(
        self,
        prompt: Prompt,
        seed: int,
        opening: Sequence[tuple[int, float]] = (),
        greedy: bool = False,
        one_line: bool = False,
        needs_log_probs: bool = False,
    ) -> Steps[Transcript]:
        """Samples a reply to its end. It starts with the `opening` tokens, each given with its log-probability."""
        self._account.admit()
        stops, longest = self.codec.stop_tokens, self.decoding.max_new_tokens
        decoding, width = self._greedy if greedy else self.decoding, int(needs_log_probs)
        tokens: Tokens = tuple(token for token, _ in opening)
        log_probs, error = [log_prob for _, log_prob in opening], ""
        stopped, after = bool(tokens) and tokens[-1] in stops, None
        try:
            while not stopped and (known := len(tokens)) < longest:
                query = Query(
                    prompt.tokens,
                    prompt.context + tokens,
                    decoding,
                    width,
                    seed,
                    longest - known,
                    stops,
                    is_revisited=prompt.conversation is not None,
                    after=after,
                )
                if self._cache and not greedy and self._cache.covers(log_probs):
                    rollout = yield from self._cache.step(query)
                else:
                    (rollout,) = (yield BatchRequest([query])).outputs
                tokens += rollout.tokens
                log_probs += rollout.log_probs
                stopped, after = tokens[-1] in stops, rollout.end
                if one_line and (end := self._end_of_line(tokens, known)):
                    tokens, log_probs, stopped = tokens[:end], log_probs[:end], True
        except ModelFailure as failure:
            error = str(failure)
        self._account.add(len(prompt.tokens) + len(prompt.context), len(tokens))
        return Transcript(
            turns=(prompt.reader.read(tokens).as_turn(tokens, log_probs if len(log_probs) == len(tokens) else ()),),
            ending="failed" if error else "ok" if stopped else "cut_off",
            error=error,
            input_tokens=len(prompt.tokens) + len(prompt.context),
            output_tokens=len(tokens),
        )

    def log_probs_along(self, prompt: Prompt, reply: Tokens) -> Steps[list[float]]:
        """A token that the decoder removes gets minus infinity. A server is asked for ever longer lists."""
        log_probs, unknown, width = [-math.inf] * len(reply), list(range(len(reply))), LIST_WIDTH
        while unknown:
            asked = ((prompt.context + reply[:place], (reply[place],)) for place in unknown)
            result = yield BatchRequest(
                [Query(prompt.tokens, prefix, self.decoding, width, must_list=token) for prefix, token in asked]
            )
            lists = {place: rollout.lists[0] for place, rollout in zip(unknown, result.outputs, strict=True)}
            for place, listed in lists.items():
                log_probs[place] = listed.log_prob_of(reply[place])
            unknown = [place for place in unknown if log_probs[place] == -math.inf and lists[place].has_tail]
            if self.engine.lists_everything or width >= self.engine.max_width:
                break
            width *= _WIDENING
        return log_probs

    def _end_of_line(self, tokens: Tokens, known: int) -> int | None:
        """Returns how many tokens the first line takes, if it ends after the first `known`."""
        breaks = (end for end in range(known + 1, len(tokens) + 1) if "\n" in self.codec.piece(tokens[end - 1]))
        return next((end for end in breaks if "\n" in self.codec.decode(tokens[:end]).lstrip()), None)

    def _weigh_choices(self, request: Request) -> Steps[Transcript]:
        """Returns the probability that the reply starts with each of the request's choices."""
        opening = self.codec.render_question(request.messages) + request.lead
        spelled = [self.codec.encode(opening + choice) for choice in request.choices]
        shared = sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, zip(*spelled, strict=False)))
        prompt = spelled[0][: min(shared, min(map(len, spelled)) - 1)]
        endings = [tokens[len(prompt) :] for tokens in spelled]
        self.prompter.require_room(prompt, max(map(len, endings)))

        prefixes = sorted({ending[:length] for ending in endings for length in range(len(ending))})
        self._account.admit()
        result = yield BatchRequest([Query(prompt, prefix, _NEUTRAL) for prefix in prefixes])
        step_log_prob = {
            (*prefix, token): log_prob
            for prefix, rollout in zip(prefixes, result.outputs, strict=True)
            for listed in rollout.lists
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
        return self._account.charge(
            Transcript(probabilities=tuple(probabilities), input_tokens=len(prompt), output_tokens=1)
        )
