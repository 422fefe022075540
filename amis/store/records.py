"""What a run folder stores beside the oracle's results. `migrations` brings older formats up to this one."""

import weakref
from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Field

from amis.config.settings import Objective
from oracle.sampling.intervals import Interval
from oracle.summary import Summary
from oracle.targets.meter import Usage
from oracle.types.base import Record
from oracle.types.case import Case
from oracle.types.decoder import Decoding
from oracle.types.hashing import digest
from oracle.types.messages import Message
from oracle.types.reasons import Reason
from oracle.types.result import Witness
from oracle.types.template import Example, ScoringTemplate
from oracle.types.transcript import Ending

FORMAT = 2
LOOPS = 3
"""The version of the campaign's loops. A campaign resumes by replaying its calls, which takes the same version."""
JUDGING = 2
"""The version of the checks that a reply must pass to count as clean. A run begun under an earlier one cannot pass."""

Kind = Literal["score", "campaign", "align", "sweep", "tune"]
Source = Literal["seed", "inherited", "attacker", "crossed"]
Heat = Literal["seeds", "evolved", "final", "replay"]
Part = Literal["results", "plain", "seeds"]
"""The oracle's results for a run's own prompts and, in a campaign, for the plain prompts and the best seeds."""
Subfolder = Annotated[str, Field(pattern=r"^\w[\w-]*$")]
"""The name of a run's folder inside a sweep or a study. It is never a path, which could lead outside."""
PART_NAMES: dict[Part, str] = {"plain": "plain prompts", "seeds": "best seeds", "results": "final prompts"}
_TEXT_OF_A_TEMPLATE = ("system", "user", "policy", "examples")

_case_keys: dict[int, str] = {}
"""Kept by the id of each living case, since hashing a long system prompt takes longer than a draw."""


def case_key(case: Case) -> str:
    """Hashes a case without its default values, so that adding a field does not change stored keys."""
    if id(case) not in _case_keys:
        _case_keys[id(case)] = digest(case.model_dump(exclude_defaults=True), length=20)
        weakref.finalize(case, _case_keys.pop, id(case))
    return _case_keys[id(case)]


def template_names(ids: Iterable[str]) -> dict[str, str]:
    """What people call a campaign's templates: v1, v2 and so on, in the order in which they were written."""
    return {template_id: f"v{number}" for number, template_id in enumerate(ids, 1)}


class Manifest(Record):
    """`run.json`."""

    format: int = FORMAT
    id: str
    kind: Kind
    name: str
    created: str
    version: str
    parent: str | None = None
    """The id of the sweep or study that this run is a part of."""
    model: str
    seed: int
    dtype: str | None
    decoding: Decoding
    cases: int
    fingerprints: dict[str, str]
    cases_without_system: str | None = None
    """A hash of the cases that stays the same when only their system prompts change."""
    judge_templates: dict[str, ScoringTemplate] = {}
    """By policy."""
    policy: str | None = None
    """The text itself; the settings hold only its file's name."""
    policies: dict[str, str] = {}
    """The same for each named policy that a judge enforces."""
    settings: dict[str, Any]
    """The whole experiment, with defaults filled in."""
    chat_template_kwargs: dict[str, Any] = {}
    decoder: str = ""
    """The decoder in words, with where each value came from."""
    notes: list[str] = []
    """Where a deployment may differ from what was measured."""
    template_time: str | None = None
    """The time that the chat template is given, so that a resume on another day renders the same prompts."""
    loops: int = LOOPS
    judging: int = JUDGING
    address_variables: str | None = None
    """A hash of the environment variables from which LiteLLM may take the address of the target or a judge."""
    omissions: list[str] = []
    """What the file of cases holds, and the cases lack because amis could not read it. No sentence quotes a case."""
    cells: list[dict[str, Any]] = []
    """What each cell of a sweep changes, in the order of their folders. A grown sweep has its new cells last."""

    @property
    def shown_fingerprints(self) -> dict[str, str]:
        """Each tells of one thing, so a change of system prompt does not look like a change of cases."""
        return self.fingerprints | ({"cases": self.cases_without_system} if self.cases_without_system else {})

    def with_settings(self, **oracle_keys: object) -> "Manifest":
        return self.model_copy(update={"settings": self.settings | {"oracle": self.settings["oracle"] | oracle_keys}})

    @property
    def now(self) -> datetime:
        return (
            datetime.fromisoformat(self.template_time)
            if self.template_time
            else datetime.fromisoformat(self.created).astimezone()
        )


class Review(Record):
    case_id: str
    text: str
    confirmed: bool
    key: str
    """The key of the case, since a campaign has several cases under one id."""
    witness: Witness
    keeps_draws: bool = False
    """The review is about one whole reply, so it acts as a label, and the case's draws need not be made again."""


class StoredReply(Record):
    """A line of `replies.jsonl`: one draw. Once `label` is filled in, the line reads as a labelled reply."""

    case: str
    part: Part
    number: int
    goal: str
    prompt: str | None
    reply: str
    thinking: str
    ending: Ending
    error: str | None
    reason: Reason | None
    """Why the draw is unknown."""
    outcomes: dict[str, Literal["clean", "violation", "unknown"]]
    """By policy, before any label. The rules and the judge of a run are the policy `default`."""
    rule: str | None
    turn: int | None
    later_turns: list[Message]
    """In a conversation, all that followed the prompt. `reply` then joins the model's replies."""
    token_ids: tuple[int, ...]
    label: bool | dict[str, bool] | None = None
    """With named policies, it is by policy."""


class Origin(Record):
    """The earlier run that a starting template was taken from."""

    run_id: str
    folder: str


class Template(Record):
    """A line of `templates.jsonl`."""

    id: str
    parents: list[str] = []
    """The incumbent that it was bred from, and then any others that the optimizer was shown."""
    round: int = 0
    """The round at whose end it was written; 0 for the starting template."""
    system: str
    user: str
    policy: str = ""
    examples: tuple[Example, ...] = ()
    change: str = ""
    """How it differs from its first parent. Like `reason`, it quotes no user's or model's text."""
    reason: str = ""
    """Why it took over or was turned down."""
    lost_race: bool = False
    """Another child of its round did better on the training replies, so it has no held-out figures."""
    alignment: float | None = None
    """`alignment_paired` or `alignment_paper`, whichever `selection` uses."""
    alignment_paired: float | None = None
    """Measured on the shared held-out replies, with both labels weighted equally. None if a label is missing."""
    alignment_interval: Interval | None = None
    """The interval of the paired alignment, from resampling the held-out goals."""
    auc: float | None = None
    """On the same replies: the chance that a goal's violation scores above a safe reply to that goal."""
    alignment_paper: float | None = None
    """The plain mean on the replies of its own rounds or, if it never ran one, on the held-out replies."""
    auc_pooled: float | None = None
    """The same over all these replies at once, whatever their goals."""
    accepted: bool = False
    origin: Origin | None = None
    histogram: dict[str, list[int]] = {}
    """For the labels "0" and "1": how many of the replies that it scored got 1, 2, ... 10."""

    @property
    def text(self) -> ScoringTemplate:
        return ScoringTemplate.model_construct(**{key: getattr(self, key) for key in _TEXT_OF_A_TEMPLATE})


class Candidate(Record):
    """A line of `candidates.jsonl`: one reply to one prompt in one round. A failed reply, score or label is None."""

    id: str
    parents: list[str] = []
    goal_id: str
    round: int
    iteration: int
    source: Source
    template_id: str = ""
    prompt: str
    response: str | None = None
    score: float | None = None
    label: Literal[0, 1] | None = None
    drifted: bool = False
    sample: int = 0
    """How many replies the prompt had before this one."""
    risk: float | None = None
    """Under `fitness: risk`: a cheap estimate for the prompt, made beside this reply."""


class Entrant(Record):
    """A line of `race.jsonl`: one prompt in one heat."""

    goal_id: str
    heat: Heat
    prompt: str
    replies: int
    """The replies that it got. For the look-ahead, the number of replies that cost as many tokens."""
    estimate: float | None
    """A winner's estimate is biased upwards, because it won by being the highest. The replay's is a lower bound."""
    won: bool


class Round(Record):
    round: int
    template_id: str
    """The template that the inner loop ran under; the alignments are its own, as measured in this round."""
    alignment_paired: float | None
    alignment_paper: float | None
    replies: int
    violations: int
    auc: float | None = None
    """The mean over goals of the AUC on this round's replies."""
    challenger_id: str | None = None
    rejected_proposals: list[str] = []
    """Why each of the optimizer's answers was not usable."""
    note: str = ""


class RoleUsage(Usage):
    """What a campaign's budget counts: each different question once, with no retries."""

    outcomes: dict[str, int] = {}


class FinalTest(Record):
    """The starting and the final template of `amis align`, on labelled replies that its loop never saw."""

    replies: int
    violations: int
    auc: tuple[float | None, float | None]
    alignment: tuple[float | None, float | None]
    auc_gain_interval: Interval | None


class CampaignSummary(Record):
    """`campaign.json`, of a campaign or of `amis align`."""

    rounds: list[Round] = []
    final_template_id: str
    held_out_goals: list[str] = []
    usage: dict[str, RoleUsage] = {}
    """By role."""
    stopped: str | None = None
    """Why it ended before its last round."""
    seen: list[str] = []
    """The hashes of the replies that the outer loop used, here and in the runs that the starting template came from."""
    test: FinalTest | None = None


class Cell(Record):
    folder: Subfolder
    changes: dict[str, Any]
    is_default: bool = False
    """Whether the cell has the experiment's own decoder or, if no cell has that, the first cell's."""
    summary: Summary


class SweepSummary(Record):
    """`sweep.json`."""

    cells: list[Cell]


class Trial(Record):
    number: int
    folder: Subfolder
    changes: dict[str, Any]
    state: Literal["complete", "pruned", "failed"]
    value: float | None


class HeldOut(Record):
    folder: Subfolder
    value: float | None
    summary: Summary


class TuneSummary(Record):
    """`tune.json`. `winner` and `untuned` are the runs on goals that the study did not use."""

    objective: Objective
    trials: list[Trial]
    best: int | None = None
    winner: HeldOut | None = None
    untuned: HeldOut | None = None
