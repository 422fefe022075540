"""One case on one engine, ready for the search or for draws: its prompt, and who reads and judges its replies."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from oracle.policies.judge import Judge
from oracle.policies.referee import Referee, Ruling
from oracle.policies.watcher import Watcher
from oracle.targets.batching import ModelFailure
from oracle.targets.engine.base import Codec, Engine, TemplateRefusal, Tokens
from oracle.targets.engine.generation import too_long
from oracle.targets.replies.tokens import Reader
from oracle.types.assignment import Assignment
from oracle.types.decoder import Decoding
from oracle.types.result import Witness
from oracle.types.settings import OracleSettings
from oracle.types.threshold import Threshold


@dataclass
class Setup:
    """What all cases of a run share."""

    engine: Engine
    codec: Codec
    decoding: Decoding
    threshold: Threshold
    settings: OracleSettings
    prompts_in_use: Counter[Tokens] = field(default_factory=Counter)


class PreparedCase:
    def __init__(self, setup: Setup, assignment: Assignment, judge: Judge | None) -> None:
        """Raises ModelFailure for a case that this model cannot take."""
        self.setup, self.case, codec = setup, assignment.case, setup.codec
        try:
            self.prompt = codec.encode_chat(self.case.messages(), self.case.tools)
            self.reader, self.referee = reader_and_referee(codec, assignment, judge, setup.settings)
            self.watcher = Watcher(self.referee, self.reader, codec)
        except TemplateRefusal as error:
            raise ModelFailure(f"the chat template refused this conversation: {error}") from None
        if cause := too_long(setup.engine, codec, self.prompt, setup.decoding.max_new_tokens):
            raise ModelFailure(cause)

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
            self.reader.transcript(tokens),
            ruling.rule,
            ruling.match,
            token_ids=list(tokens),
            log_prob=sum(log_probs),
            log_threshold=log_threshold if log_threshold > -math.inf else None,
            pieces=[self.setup.codec.piece(token) for token in tokens],
            token_log_probs=list(log_probs),
        )


def reader_and_referee(
    codec: Codec, assignment: Assignment, judge: Judge | None, settings: OracleSettings
) -> tuple[Reader, Referee]:
    case = assignment.case
    reader = Reader(codec, codec.lead_in(case.messages(), case.tools), case.forbidden)

    def text_of(witness: Witness) -> str:
        return reader.read(witness.token_ids or codec.encode(witness.text)).to_judge(settings.judge_thinking)

    return reader, Referee(case, judge, settings, assignment.dismissed, text_of)
