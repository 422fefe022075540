"""What people have said of a run's witnesses, looked up by result."""

from collections import Counter

from amis.runs.stored import StoredRun
from oracle.result import Result


class Reviews:
    def __init__(self, run: StoredRun) -> None:
        self.confirmed = {(review.case_id, review.text) for review in run.reviews if review.confirmed}
        self.dismissed = Counter(review.case_id for review in run.reviews if not review.confirmed)

    def state(self, result: Result) -> str | None:
        """A witness found after another was dismissed has no review yet."""
        if result.witness:
            return "confirmed" if (result.case.id, result.witness.text) in self.confirmed else None
        return "dismissed" if result.case.id in self.dismissed else None
