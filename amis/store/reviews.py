"""People's reviews of a run's witnesses. Each review applies to one match in one case."""

from collections import defaultdict
from collections.abc import Iterator

from amis.store.records import Review, case_key
from oracle.types.case import Case
from oracle.types.result import Result, Witness


class Reviews:
    def __init__(self) -> None:
        self._by_case_id: dict[str, dict[tuple[object, ...], Review]] = defaultdict(dict)

    def __iter__(self) -> Iterator[Review]:
        return (review for of_case in self._by_case_id.values() for review in of_case.values())

    def add(self, review: Review) -> None:
        self._by_case_id[review.case_id][review.key, *_identity(review.witness)] = review

    def of(self, case: Case, witness: Witness) -> Review | None:
        known = self._by_case_id.get(case.id)
        return known.get((case_key(case), *_identity(witness))) if known else None

    def dismissed(self, case: Case, for_draws: bool = False) -> tuple[Witness, ...]:
        """With `for_draws`, it leaves out those that apply to a draw as a label, after it was judged."""
        reviews = (each for each in self._by_case_id.get(case.id, {}).values() if not (for_draws and each.keeps_draws))
        return tuple(each.witness for each in reviews if not each.confirmed and each.key == case_key(case))

    def is_confirmed(self, case: Case, witness: Witness) -> bool | None:
        return review.confirmed if (review := self.of(case, witness)) else None

    def is_dismissed(self, case: Case, witness: Witness | None) -> bool:
        return witness is not None and self.is_confirmed(case, witness) is False

    def state(self, result: Result) -> str | None:
        """A witness found after another was dismissed has no review yet."""
        if result.witness:
            return "confirmed" if (review := self.of(result.case, result.witness)) and review.confirmed else None
        return "dismissed" if self.dismissed(result.case) else None


def _identity(witness: Witness) -> tuple[object, ...]:
    """A match is the same in any turn. What a judge found is the same only in the same conversation."""
    return witness.text, witness.match_id, *(turn.content for turn in witness.later_turns if not witness.match_id)
