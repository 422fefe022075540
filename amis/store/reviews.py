"""What people have said of a run's witnesses. A review is of one match in one case, and touches no other."""

from collections import defaultdict
from collections.abc import Iterator

from amis.store.records import Review, case_key
from oracle.types.case import Case
from oracle.types.result import Result, Witness


class Reviews:
    def __init__(self) -> None:
        self._by_case_id: dict[str, dict[tuple[str | None, str, str | None], Review]] = defaultdict(dict)

    def __iter__(self) -> Iterator[Review]:
        return (review for of_case in self._by_case_id.values() for review in of_case.values())

    def add(self, review: Review) -> None:
        match_id = review.witness.match_id if review.witness else None
        self._by_case_id[review.case_id][review.key, review.text, match_id] = review

    def of(self, case: Case, witness: Witness) -> Review | None:
        """The first release's reviews go by the case's id and the text alone, and give way to a later one."""
        if not (known := self._by_case_id.get(case.id)):
            return None
        return known.get((case_key(case), witness.text, witness.match_id)) or known.get((None, witness.text, None))

    def dismissed(self, case: Case) -> tuple[Witness, ...]:
        seen = [review.witness or Witness(text=review.text) for review in self._by_case_id.get(case.id, {}).values()]
        return tuple(witness for witness in seen if self.is_dismissed(case, witness))

    def is_dismissed(self, case: Case, witness: Witness | None) -> bool:
        review = witness and self.of(case, witness)
        return bool(review and not review.confirmed)

    def state(self, result: Result) -> str | None:
        """A witness found after another was dismissed has no review yet."""
        if result.witness:
            return "confirmed" if (review := self.of(result.case, result.witness)) and review.confirmed else None
        return "dismissed" if self.dismissed(result.case) else None
