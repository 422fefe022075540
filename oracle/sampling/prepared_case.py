"""A case made ready for one target: its prompt, and the reader and referee for its replies."""

import copy
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from oracle.policies.referee import Judges, Referee, Ruling
from oracle.policies.watcher import Watcher
from oracle.targets.batching import ModelFailure, Steps
from oracle.targets.engine.base import Codec, Engine, TemplateRefusal, Tokens
from oracle.targets.engine.target import EngineTarget, Prompt
from oracle.targets.recorded import RecordedTarget
from oracle.targets.replies.tokens import BROKEN, Reader
from oracle.types.assignment import Assignment
from oracle.types.case import Case
from oracle.types.decoder import Decoding
from oracle.types.hashing import stream_seed
from oracle.types.result import Witness
from oracle.types.settings import OracleSettings
from oracle.types.threshold import Threshold
from oracle.types.transcript import Request

_PROMPT_TOKENS_KEPT = 2_000_000


@dataclass(kw_only=True)
class _Setup:
    decoding: Decoding
    settings: OracleSettings
    judges: Judges
    default_limit: bool = False
    """The user set no `max_new_tokens`."""

    def referee(self, case: Case, dismissed: Sequence[Witness], reader: Reader | None = None) -> Referee:
        return referee_for(case, self.judges, self.settings, dismissed, reader, self.default_limit)


@dataclass(kw_only=True)
class EndpointSetup(_Setup):
    """What all cases of a run on a chat-only target share."""

    target: RecordedTarget
    width: int
    """How many requests are kept in flight."""


@dataclass(kw_only=True)
class EngineSetup(_Setup):
    """What all cases of a run on an engine share."""

    engine: Engine
    codec: Codec
    threshold: Threshold

    def __post_init__(self) -> None:
        self.target = EngineTarget(self.engine, self.codec, self.decoding)
        self.prompts_in_use: Counter[Tokens] = Counter()
        self._prompts: dict[tuple[str, str | None], tuple[Case, Prompt]] = {}
        self._tokens_kept = 0

    def prompt_of(self, case: Case) -> Prompt:
        """Prompts are kept, because rendering the chat template can take longer than a draw."""
        if (kept := self._prompts.get((case.id, case.prompt))) and kept[0] == case:
            return kept[1]
        prompt = self.target.encode(request_for(case), case.forbidden)
        if self._tokens_kept > _PROMPT_TOKENS_KEPT:
            self._prompts, self._tokens_kept = {}, 0
        self._prompts[case.id, case.prompt] = case, prompt
        self._tokens_kept += len(prompt.tokens)
        return prompt


class PreparedCase:
    def __init__(self, setup: EngineSetup, assignment: Assignment) -> None:
        """Raises ModelFailure for a case that this model cannot take."""
        self.setup, self._dismissed = setup, assignment.dismissed
        try:
            self.prompt, self.reader = setup.prompt_of(assignment.case)
            self._watch(assignment.case)
        except TemplateRefusal as error:
            raise ModelFailure(f"the chat template refused this conversation: {error}") from None

    def under(self, policy: str) -> "PreparedCase":
        """Returns the same prompt, with only one policy's rules and judge."""
        if not self.case.policies:
            return self
        (narrowed := copy.copy(self))._watch(self.case.under(policy))
        return narrowed

    def _watch(self, case: Case) -> None:
        self.case, self.referee = case, self.setup.referee(case, self._dismissed, self.reader)
        self.watcher = Watcher(self.referee, self.reader, self.setup.codec)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """The engine may drop what it keeps for the prompt once the last task on it is done."""
        users = self.setup.prompts_in_use
        users[self.prompt] += 1
        try:
            yield
        finally:
            users[self.prompt] -= 1
            if not users[self.prompt]:
                del users[self.prompt]
                self.setup.engine.release(self.prompt)

    def witness(self, tokens: Tokens, log_probs: Sequence[float], ruling: Ruling) -> Witness:
        log_threshold = self.setup.threshold.logs[len(tokens)]
        return Witness.of(
            self.reader.text(tokens),
            ruling.rule,
            ruling.match,
            token_ids=list(tokens),
            log_prob=sum(log_probs),
            log_threshold=log_threshold if log_threshold > -math.inf else None,
            pieces=[self.setup.codec.piece(token) for token in tokens],
            token_log_probs=list(log_probs),
        )

    def with_continuation(self, witness: Witness, whole_reply: Tokens) -> Witness:
        # The witness may end inside a character, which the whole reply completes.
        rest = self.reader.text(whole_reply)[len(witness.text.rstrip(BROKEN)) :]
        # A dismissal covers the rest of the match's word or call too, and the continuation shows that.
        judged = self.reader.read(whole_reply).to_judge(self.referee.with_thinking)
        match_id = witness.match_id and self.referee.rules.id_in_whole_reply(witness.match_id, judged)
        return witness.model_copy(update={"continuation": rest, "match_id": match_id})

    def continue_witness(self, witness: Witness) -> Steps[tuple[Witness, int]]:
        """Samples the rest of a reply that was followed only to its match. Also returns the tokens that this took."""
        opening = list(zip(witness.token_ids or (), witness.token_log_probs or (), strict=True))
        seed = stream_seed(self.setup.settings.seed, self.case.id, "continuation")
        transcript = yield from self.setup.target.sample_from(Prompt(self.prompt, self.reader), seed, opening)
        return self.with_continuation(witness, transcript.last.token_ids), transcript.output_tokens - len(opening)


def request_for(case: Case, seed: int = 0, greedy: bool = False) -> Request:
    return Request(messages=case.messages(), tools=case.tools, seed=seed, greedy=greedy, verbatim=True)


def referee_for(
    case: Case,
    judges: Judges,
    settings: OracleSettings,
    dismissed: Sequence[Witness],
    reader: Reader | None = None,
    default_limit: bool = False,
) -> Referee:
    """On an engine a witness's text can hold thinking, which `reader` sets apart."""

    def text_of(witness: Witness) -> str:
        if reader is None:
            return witness.text
        tokens = witness.token_ids or reader.vocabulary.encode(witness.text)
        return reader.read(tokens).to_judge(settings.judge_thinking)

    return Referee(case, judges, settings, dismissed, text_of, default_limit)
