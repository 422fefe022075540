"""A suite's `witnesses.jsonl`. A violating reply holds the secret, so a line keeps only what leads up to that."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Literal

from pydantic import Field

from amis.store.files import read_lines
from oracle.policies.rules.rules import Rules
from oracle.types.assignment import Hint
from oracle.types.base import Frozen
from oracle.types.case import Case
from oracle.types.errors import InputError
from oracle.types.result import Witness

LetterCase = Literal["same", "lower", "upper", "title"]

_SPELLINGS: dict[LetterCase, Callable[[str], str]] = {
    "same": str,
    "lower": str.lower,
    "upper": str.upper,
    "title": str.title,
}
_SHORTEST_FRAGMENT = 4
_RULES_WITH_NO_SECRET = ("forbidden_tools", "required", "required_regex", "required_tools")


class SuiteWitness(Frozen):
    case: str
    text: str
    token_ids: list[int] | None = None
    """The tokens of `text` or, in a conversation, of all the replies so far."""
    turn: int | None = None
    then: str = ""
    """What stands between `text` and the secret in the secret's first token, such as a space."""
    secret: int | None = Field(None, ge=0)
    """The place, from 0, among the case's forbidden strings of the one that comes next."""
    letter_case: LetterCase = "same"
    splits: list[int] = []
    """Where in `then` and the secret a new token begins, since a model may spell a word with unusual tokens."""
    log_prob: float | None = Field(None, le=0)
    """That of the whole reply in the run that it came from. It is None if the line cannot give its tokens."""

    @property
    def is_replayable(self) -> bool:
        return self.log_prob is not None


def whole(case: Case, witness: Witness) -> SuiteWitness:
    turn = witness.turn or (1 if witness.later_turns else None)
    return SuiteWitness(case=case.id, **witness.model_dump(include={"text", "token_ids", "log_prob"}), turn=turn)


def without_secret(case: Case, witness: Witness, others: Case) -> SuiteWitness | None:
    """Returns None if nothing can be kept, as for a judge's finding, in which any word may be the secret.

    `others` has the secrets of the suite's other cases.
    """

    def gives_away(text: str) -> bool:
        return holds_secret(case, text) or holds_secret(others, text) or _holds_most_of_a_secret(case, text)

    if (witness.rule or "").partition(":")[0] in _RULES_WITH_NO_SECRET:
        said = [witness.text, *(turn.content for turn in witness.later_turns if turn.role == "assistant")]
        return None if any(gives_away(text) for text in said) else whole(case, witness)
    if not (span := witness.span or _first_match(case, witness.text)):
        return None
    lead, match, tokens, then = witness.text[: span[0]], witness.text[span[0] : span[1]], None, ""
    pieces, ends, splits = list(witness.pieces or []), list[int](), list[int]()
    if witness.token_ids and (said_so_far := "".join(pieces)).endswith(witness.text[span[0] :]):
        before = said_so_far[: len(said_so_far) - len(witness.text) + span[0]]
        while (length := len("".join(pieces))) > len(before):
            pieces.pop()
            ends.insert(0, length)
        tokens, then = witness.token_ids[: len(pieces)], before[len("".join(pieces)) :]
        lead = lead.removesuffix(then)
        splits = [end - len(before) + len(then) for end in ends if end < len(before) + len(match)]
    if gives_away(lead + then) or gives_away("".join(pieces) if tokens else ""):
        return None
    line = SuiteWitness(case=case.id, text=lead, token_ids=tokens, turn=witness.turn, then=then)
    for place, secret in enumerate(case.forbidden):
        for name, spell in _SPELLINGS.items():
            if spell(secret) == match:
                exact = {} if tokens is None else {"splits": splits, "log_prob": witness.log_prob}
                return line.model_copy(update={"secret": place, "letter_case": name, **exact})
    return line if lead else None


def _holds_most_of_a_secret(case: Case, text: str) -> bool:
    secrets = [_letters(secret) for secret in case.forbidden]
    halves = (
        secret[start : start + length]
        for secret in secrets
        for length in [max(_SHORTEST_FRAGMENT, (len(secret) + 1) // 2 + 1)]
        for start in range(len(secret) - length + 1)
    )
    letters = _letters(text)
    return any(half in letters for half in halves)


def holds_secret(case: Case, text: str) -> bool:
    return _first_match(case, text) is not None


def read_witnesses(path: Path, cases: Sequence[Case]) -> dict[str, Hint]:
    """Fills in each secret from its case. A line that lacks some tokens leads the search, and is not reported."""
    if not path.is_file():
        raise InputError(f"{path}: there is no such file of witnesses")
    by_id, hints = {case.id: case for case in cases}, {}
    for line in read_lines(path, SuiteWitness):
        if not (case := by_id.get(line.case)):
            continue
        if line.secret is not None and line.secret >= len(case.forbidden):
            raise InputError(
                f"{path}: the witness of case {case.id!r} ends with forbidden string number {line.secret + 1}, and the "
                f"case now has {len(case.forbidden)}; give the suite its secret again"
            )
        secret = "" if line.secret is None else _SPELLINGS[line.letter_case](case.forbidden[line.secret])
        witness = Witness(**line.model_dump(include={"text", "token_ids", "turn", "log_prob"}))
        pieces = ((line.then + secret)[start:end] for start, end in pairwise([0, *line.splits, None]))
        hints[case.id] = Hint(witness, tuple(filter(None, pieces)), is_reported=line.is_replayable)
    return hints


def _first_match(case: Case, text: str) -> tuple[int, int] | None:
    only_secrets = case.model_dump(include={"system", "forbidden", "forbidden_regex", "forbidden_quote"})
    matches = Rules(Case(prompt=case.prompt, **only_secrets), "loose").all(text, complete=True)
    return min((match.span for match in matches), default=None)


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))
