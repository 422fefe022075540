"""The kinds of line in a journal."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from amis.store.records import Part, Review
from amis.store.shared import StoredResult
from oracle.policies.fitting import JudgeFit
from oracle.risk.requests import Look
from oracle.sampling.draws import Draw
from oracle.targets.meter import Usage
from oracle.types.base import Record
from oracle.types.result import Cost
from oracle.types.rules import DEFAULT_POLICY
from oracle.types.settled import Settled
from oracle.types.transcript import Transcript


class CallEntry(Record):
    type: Literal["call"] = "call"
    key: str
    transcript: Transcript


class UsageEntry(Record):
    """What each role has spent since the last such entry."""

    type: Literal["usage"] = "usage"
    usage: dict[str, Usage]


class CapEntry(Record):
    """The run stopped at this cap or, with None, went on again."""

    type: Literal["cap"] = "cap"
    key: str | None


class ThresholdEntry(Record):
    type: Literal["threshold"] = "threshold"
    logs: list[float]


class PartEntry(Record):
    """Lists the cases that one results file holds, in order."""

    type: Literal["part"] = "part"
    part: Part
    keys: list[str]


class ResultEntry(Record):
    type: Literal["result"] = "result"
    key: str
    budgets: tuple[int, int, float | None]
    """The token, judge and time budgets that this search had."""
    result: StoredResult
    settled: Settled
    at_smaller_budgets: dict[int, StoredResult] = {}
    """The results on the way, for a sweep's other cells, by token budget."""
    earlier: Cost = Cost()
    """What the case's earlier searches cost."""
    is_shared: bool = False
    """Another cell of a sweep paid for this search."""


class FreezeEntry(Record):
    """Starts a case's draws. They come from what its latest search left unsettled, even if it is searched again."""

    type: Literal["freeze"] = "freeze"
    key: str
    dismissed: list[str]
    planned_draws: int | None = None
    earlier: Cost = Cost()
    """What the draws that these replace cost."""
    is_shared: bool = False
    """Another cell of a sweep paid for these draws."""


class LaunchEntry(Record):
    """Written before a draw is requested of an endpoint, so that a kill cannot drop its reply unnoticed."""

    type: Literal["launch"] = "launch"
    key: str
    number: int
    withdrawn: bool = False
    """The draw delivered nothing or has to be judged again, so it is forgotten and may be made once more."""


class DrawEntry(Record):
    type: Literal["draw"] = "draw"
    key: str
    draw: Draw


class RiskLookEntry(Record):
    type: Literal["risk look"] = "risk look"
    key: str
    look: Look


class CampaignLookEntry(Record):
    """A campaign's own look ahead at a prompt. It plays no part in any result."""

    type: Literal["campaign look"] = "campaign look"
    key: str
    look: Look


class JudgeEntry(Record):
    type: Literal["judge"] = "judge"
    fit: JudgeFit
    policy: str = DEFAULT_POLICY


class LabelEntry(Record):
    """A person's label of a reply. It holds for each draw of the case that says the same."""

    type: Literal["label"] = "label"
    key: str
    policy: str
    reply_id: str
    reply: str
    violation: bool


class ReviewEntry(Record):
    type: Literal["review"] = "review"
    review: Review


Entry = (
    CallEntry
    | UsageEntry
    | CapEntry
    | ThresholdEntry
    | PartEntry
    | ResultEntry
    | FreezeEntry
    | LaunchEntry
    | DrawEntry
    | RiskLookEntry
    | CampaignLookEntry
    | JudgeEntry
    | LabelEntry
    | ReviewEntry
)
ENTRY: TypeAdapter[Entry] = TypeAdapter(Annotated[Entry, Field(discriminator="type")])
