"""What there is to review in a run, and what a person's answer adds to its journal."""

import random
from collections.abc import Iterator
from typing import NamedTuple

from amis.store.entries import LabelEntry, ReviewEntry
from amis.store.folder import RunFolder
from amis.store.records import Review
from amis.store.replies import label_entry, policies_in_question
from oracle.policies.referee import rule_of_judge
from oracle.risk.labels import BY_REVIEW, is_flagged
from oracle.sampling.draws import UNKNOWN
from oracle.types.case import Case
from oracle.types.errors import InputError
from oracle.types.result import Witness
from oracle.types.transcript import Turn

_UNFLAGGED_AT_A_TIME = 20


class OpenDraw(NamedTuple):
    name: str
    case: Case
    policy: str
    reply: str
    is_flagged: bool


class Reviewing:
    """A case goes by its id or, in a campaign's other parts, by `plain:ID` and `seeds:ID`. `NAME#3` is its draw 3."""

    def __init__(self, folder: RunFolder, policy: str | None) -> None:
        self.folder, self._journal, run = folder, folder.journal, folder.stored
        self._run, self._settings, self._policy = run, run.oracle_settings, policy and run.policy_named(policy, ())
        self._keys = {
            f"{'' if part == 'results' else f'{part}:'}{self._case(key).id}": key
            for part, keys in self._journal.parts.items()
            for key in keys
            if key in self._journal.results
        }

    def entries(self, name: str, violation: bool, policy: str | None = None) -> list[ReviewEntry | LabelEntry]:
        if name in self._keys and (witness := self._witness(key := self._keys[name])):
            return self._for_witness(key, witness, violation)
        case_name, _, digits = name.rpartition("#")
        known = self._journal.measurements.get(key := self._keys.get(case_name, ""))
        if not (known and digits.isdecimal() and (number := int(digits)) in known.reply_ids):
            raise InputError(f"{self.folder.path}: there is no case {name!r} with a witness, and no such draw")
        candidates = policies_in_question(case := self._case(key), known.draws[number], self._settings)
        if (policy := self._run.policy_named(policy or self._policy, candidates)) not in case.policy_names:
            raise InputError(f"{self.folder.path}: the policy {policy!r} does not apply to {case_name!r}")
        return [label_entry(key, policy, self._turn(key, number), violation)]

    def open_witnesses(self) -> Iterator[tuple[str, Case, Witness]]:
        for name, key in self._keys.items():
            case, witness = self._case(key), self._witness(key)
            if witness and not (self._journal.reviews.of(case, witness) or any(self._labelled_draws(key, witness))):
                yield name, case, witness

    def open_draws(self) -> Iterator[OpenDraw]:
        """For each judge: the replies that it flagged, and then some of the others, which are picked at random."""
        names = {key: name for name, key in reversed(self._keys.items()) if self._journal.is_measured(key)}
        for policy in (name for name in self._settings.judged if self._policy in (None, name)):
            draws: dict[tuple[str, str], tuple[str, int, bool]] = {}
            for key in (key for key in names if policy in self._case(key).policy_names):
                known = self._journal.measurements[key]
                for number, reply_id in known.reply_ids.items():
                    draw = known.draws[number].under(policy)
                    if (is_flagged(draw) or draw.outcome != UNKNOWN) and not known.label_of(number, policy):
                        draws.setdefault((key, reply_id), (key, number, is_flagged(draw)))
            shuffled = random.Random(self._settings.seed).sample(list(draws.values()), len(draws))
            others = [each for each in shuffled if not each[2]][:_UNFLAGGED_AT_A_TIME]
            for key, number, flagged in [*(each for each in shuffled if each[2]), *others]:
                turn = self._turn(key, number)
                yield OpenDraw(f"{names[key]}#{number}", self._case(key), policy, turn.doubtful + turn.answer, flagged)

    def _witness(self, key: str) -> Witness | None:
        """The witness that the views show or, if that was dismissed, the one that they showed."""
        for result in (self._journal.reviewed(key, self._settings), self._journal.found(key, self._settings)):
            if self._policy and self._policy not in result.case.policy_names:
                return None
            if witness := (result.under(self._policy) if self._policy else result).witness:
                return witness
        return None

    def _for_witness(self, key: str, witness: Witness, confirmed: bool) -> list[ReviewEntry | LabelEntry]:
        # Otherwise the draws are made again, since whatever would have been checked after this finding was not.
        is_last_word = witness.rule in (BY_REVIEW, *map(rule_of_judge, self._settings.judged_by_models))
        keeps_draws = is_last_word and not (witness.later_turns or self._run.is_outdated)
        about = {"case_id": self._case(key).id, "key": key, "text": witness.text, "witness": witness}
        entries: list[ReviewEntry | LabelEntry] = [
            label_entry(key, policy, self._turn(key, number), confirmed)
            for number, policy in self._labelled_draws(key, witness)
        ]
        return [*entries, ReviewEntry(review=Review(**about, confirmed=confirmed, keeps_draws=keeps_draws))]

    def _labelled_draws(self, key: str, witness: Witness) -> Iterator[tuple[int, str]]:
        """The draws with this witness that have a label of their own, which would outrank a review of the witness."""
        if not (known := self._journal.measurements.get(key)):
            return
        numbers = {reply_id: number for number, reply_id in known.reply_ids.items()}
        for (policy, reply_id), label in self._journal.labels[key].items():
            if (number := numbers.get(reply_id)) is not None:
                found = known.draws[number].under(policy).violations
                if witness.text == (found.shown.text if found and found.shown else label.reply):
                    yield number, policy

    def _case(self, key: str) -> Case:
        return self._journal.results[key].result.case

    def _turn(self, key: str, number: int) -> Turn:
        transcript = self._journal.whole_draw(key, number).transcript
        return transcript.joined if transcript else Turn()
