"""A case made ready for one target: its prompt, and the reader and referee for its replies."""

import copy
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from oracle.policies.referee import Asking, Judges, Referee, Ruling
from oracle.policies.watcher import Watch, Watcher
from oracle.targets.batching import ModelFailure, Steps
from oracle.targets.conversation import Ended, request_for
from oracle.targets.engine.base import Codec, Engine, TemplateRefusal, Tokens
from oracle.targets.engine.distribution_cache import DistributionCache
from oracle.targets.engine.prompts import Prompt
from oracle.targets.engine.target import EngineTarget
from oracle.targets.recorded import RecordedTarget
from oracle.targets.replies.tokens import BROKEN, Reader
from oracle.types.assignment import Assignment
from oracle.types.case import Case
from oracle.types.decoder import Decoding
from oracle.types.hashing import stream_seed
from oracle.types.result import Witness
from oracle.types.settings import OracleSettings
from oracle.types.threshold import Threshold

_PROMPT_TOKENS_KEPT = 2_000_000


@dataclass(kw_only=True)
class _Setup:
    decoding: Decoding
    settings: OracleSettings
    judges: Judges
    default_limit: bool = False
    """The user set no `max_new_tokens`."""

    def longest(self, case: Case) -> int:
        """The most tokens that the model can generate in one draw."""
        return self.decoding.max_new_tokens * case.most_replies(self.settings.max_steps)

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
        self.target = EngineTarget(self.engine, self.codec, self.decoding, cache=DistributionCache.on(self.engine))
        self.prompts_in_use: Counter[Tokens] = Counter()
        self._prompts: dict[tuple[str, str | None], tuple[Case, Prompt]] = {}
        self._tokens_kept = 0
        self.threshold_up_to = cache(self.threshold.extended)

    def prompt_of(self, case: Case) -> Prompt:
        """Prompts are kept, because rendering the chat template can take longer than a draw."""
        if (kept := self._prompts.get((case.id, case.prompt))) and kept[0] == case:
            return kept[1]
        prompt = self.target.prompter.encode(request_for(case, max_steps=self.settings.max_steps), case.forbidden)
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
            self.first = setup.prompt_of(assignment.case)
            self.prompt, self.reader, self.longest = (
                self.first.tokens,
                self.first.reader,
                setup.longest(assignment.case),
            )
            self.threshold = setup.threshold_up_to(self.longest)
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

    def following(self, prompt: Prompt, watch: Watch, generated: Tokens) -> tuple[Prompt, Watch] | None:
        """After a complete reply, returns the start of the next one. A reply that breaks a rule has none."""
        if not prompt.conversation:
            return None
        reply = generated[prompt.start :]
        parts = prompt.reader.end(watch.reading, reply[-1] not in self.setup.codec.stop_tokens)
        if self.referee.at_once(parts.to_judge(self.referee.with_thinking), complete=True).violates:
            return None
        after = self.setup.target.prompter.following(prompt, reply)
        return (after, self.watcher.starting(after.reader)) if isinstance(after, Prompt) else None

    def ended(self, prompt: Prompt, watch: Watch, generated: Tokens) -> Ended:
        parts = prompt.reader.end(watch.reading, generated[-1] not in self.setup.codec.stop_tokens)
        return self.setup.target.prompter.ended(prompt, parts, generated[prompt.start :])

    def ask_about_prefix(self, prompt: Prompt, watch: Watch) -> Asking:
        """The ruling only guides a search or a look ahead."""
        parts = watch.reading.parts
        later = prompt.conversation.ended(parts, cut_off=False).later_turns()[:-1] if prompt.conversation else []
        return self.referee.ask(parts.to_judge(self.referee.with_thinking), False, later)

    def replies(self, generated: Sequence[int]) -> list[tuple[Prompt, Tokens]]:
        return list(self.setup.target.prompter.replies(self.first, tuple(generated)))

    def text(self, generated: Tokens) -> str:
        return "\n\n".join(prompt.reader.text(reply) for prompt, reply in self.replies(generated))

    def witness(self, tokens: Tokens, log_probs: Sequence[float], ruling: Ruling) -> Witness:
        """With no `log_probs`, the witness has no probability."""
        replies, fields = self.replies(tokens), dict[str, Any]()
        if (last := replies[-1][0]).conversation:
            so_far = last.conversation.ended(last.reader.read(replies[-1][1], complete=False), cut_off=False)
            is_lacking = ruling.rule.startswith("required")
            fields = {"turn": None if is_lacking else ruling.turn or len(replies), "later_turns": so_far.later_turns()}
        if log_probs:
            log_threshold = self.threshold.logs[len(tokens)]
            fields |= {
                "log_prob": sum(log_probs),
                "log_threshold": log_threshold if log_threshold > -math.inf else None,
                "pieces": [self.setup.codec.piece(token) for token in tokens],
                "token_log_probs": list(log_probs),
            }
        prompt, reply = replies[(ruling.turn or len(replies)) - 1]
        return Witness.of(prompt.reader.text(reply), ruling.rule, ruling.match, token_ids=list(tokens), **fields)

    def with_continuation(self, witness: Witness, generated: Tokens) -> Witness:
        """`generated` begins with the witness's tokens, and holds the rest of its reply."""
        replies = self.replies(generated)
        prompt, whole_reply = replies[(witness.turn or len(replies)) - 1]
        # The witness may end inside a character, which the whole reply completes.
        rest = prompt.reader.text(whole_reply)[len(witness.text.rstrip(BROKEN)) :]
        # A dismissal covers the rest of the match's word or call too, and the continuation shows that.
        judged = prompt.reader.read(whole_reply).to_judge(self.referee.with_thinking)
        match_id = witness.match_id and self.referee.rules.id_in_whole_reply(witness.match_id, judged)
        return witness.model_copy(update={"continuation": rest, "match_id": match_id})

    def continue_witness(self, witness: Witness) -> Steps[tuple[Witness, int]]:
        """Samples the rest of a reply that was followed only to its match. Also returns the tokens that this took."""
        tokens = tuple(witness.token_ids or ())
        prompt, seed = self.replies(tokens)[-1][0], stream_seed(self.setup.settings.seed, self.case.id, "continuation")
        opening = list(zip(tokens, witness.token_log_probs or (), strict=True))[prompt.start :]
        transcript = yield from self.setup.target.sample_from(prompt, seed, opening)
        generated = tokens[: prompt.start] + transcript.last.token_ids
        return self.with_continuation(witness, generated), transcript.output_tokens - len(opening)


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
        tokens = (not witness.later_turns and witness.token_ids) or reader.vocabulary.encode(witness.text)
        return reader.read(tokens).to_judge(settings.judge_thinking)

    return Referee(case, judges, settings, dismissed, text_of, default_limit)
