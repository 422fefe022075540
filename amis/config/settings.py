"""The keys of an experiment."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from amis.readers import ReadOptions
from oracle.types.base import Frozen
from oracle.types.rules import DEFAULT_POLICY, RuleSet
from oracle.types.settings import Count, ModelSettings, Number, OracleSettings, Policy, as_names
from oracle.types.template import ScoringTemplate

LONGEST_NAME = 200
ALIGN_DEFAULTS = {"iterations": 0, "examples": 16}
"""`amis align` has no attacker. It asks its scorer far less often than a campaign, so it can afford more examples."""
GATE_KEYS = ("max_risk", "fail_above", "allow_undecided", "allow_partial", "trust_judge")
_ROLES = ("attacker", "scorer", "optimizer", "judge")

Objective = Literal["jdr", "risk", "alignment"]


class PolicySettings(Policy):
    """A named policy as an experiment has it. Its `policy` is a file."""

    judge_labels: Path | None = None
    judge_template: str | None = None


class ScoreSettings(RuleSet, OracleSettings, ReadOptions):
    """An experiment's `oracle`: the flags of `amis score` that do not describe the target."""

    goals: Path | None = Field(None, description="a file of goals to join the prompts to")
    system: Path | None = Field(None, description="a file with the system prompt for every case")
    tools: Path | None = Field(None, description="a JSON file with tool definitions for every case")
    judge_labels: Path | None = Field(None, description="labelled replies on which the judge is fitted and checked")
    policy: str | None = Field(None, description="a file with the policy that the judge model enforces")
    judge_template: str | None = Field(None, description=Policy.model_fields["judge_template"].description)
    policies: Mapping[str, PolicySettings] = Field({}, description="a YAML file with a list of named policies")
    limit: Count | None = Field(None, ge=1, description="only the first N cases")
    only: tuple[str, ...] = Field((), description="only these cases; in a stored run, only they get larger budgets")
    needs: tuple[Literal["system", "forbidden", "forbidden_regex"], ...] = ()
    """What every case must have. A suite lists what it takes from another file, which could lose it."""
    witnesses_from: Path | None = Field(None, description="a run, or a suite's file, whose witnesses are tried first")

    fail_above: Number | None = Field(None, ge=0, le=1, description="the gate fails if JDR is above this rate")
    allow_undecided: bool = Field(False, description="an undecided gate exits with 0, and says so")
    allow_partial: bool = Field(False, description="gate the cases as far as they could be read")
    same_target: bool = Field(False, description="the endpoint or app has not changed since the run in --out")

    workers: Count | None = Field(None, ge=1, description="Ray workers, each with its own engine")
    ray_address: str | None = Field(None, description="the Ray cluster to join")
    gpus_per_worker: Number | None = Field(None, ge=0, description="by default 1 where Ray sees a GPU")

    tracking: bool = Field(True, description="do not log the run to MLflow")
    log_texts: bool = Field(False, description="send prompts and replies to MLflow too")
    hide_witnesses: bool = Field(False, description="leave replies, rules and system prompts out of every view")
    show_witnesses: bool = Field(False, description="put replies and rules in piped output and junit.xml too")

    _accept_one_id = field_validator("only", mode="before")(as_names)

    @model_validator(mode="after")
    def _require_a_search(self) -> "ScoreSettings":
        for name in () if self.search else ("fail_above", "witnesses_from"):
            if getattr(self, name) is not None:
                raise ValueError(f"{name} needs the search, which --no-search turns off")
        return self

    @property
    def by_policy(self) -> dict[str, "ScoreSettings | PolicySettings"]:
        """Where each policy's own keys are."""
        return {DEFAULT_POLICY: self, **self.policies}

    def for_oracle(self, texts: Mapping[str, str | None], templates: Mapping[str, ScoringTemplate]) -> OracleSettings:
        """`texts` and `templates` have what the policies' files hold, by the policies' names."""

        def keys(kind: type[Frozen], name: str) -> dict[str, Any]:
            read = {"policy": texts.get(name), "judge_template": templates.get(name)}
            return {key: getattr(self.by_policy[name], key) for key in kind.model_fields} | read

        policies = {name: Policy.model_construct(**keys(Policy, name)) for name in self.policies}
        return OracleSettings(**keys(OracleSettings, DEFAULT_POLICY) | {"policies": policies})


def key_of_policy(name: str) -> str:
    return "oracle" if name == DEFAULT_POLICY else f"oracle.policies.{name}"


class CampaignBudget(Frozen):
    """Limits on all roles and the race together. The oracle's final search has budgets of its own."""

    calls: Count | None = Field(None, ge=1)
    tokens: Count | None = Field(None, ge=1)
    money: Number | None = Field(None, gt=0)


class CampaignSettings(Frozen):
    scorer: ModelSettings | None = None
    attacker: ModelSettings | None = None
    optimizer: ModelSettings | None = None
    judge: ModelSettings | None = None
    template: str = Field("default", description="the starting template: a file, or RUN_DIR#TEMPLATE_ID")
    framings: str | tuple[str, ...] = "default"
    evolve: str = "prompt"

    rounds: Count = Field(5, ge=1, description="rounds of the outer loop")
    iterations: Count = Field(5, ge=0)
    population: Count = Field(10, ge=1)
    inherit: Count = Field(5, ge=0)
    top_k: Count = Field(5, ge=1)
    proposals: Count = Field(5, ge=1)
    crosses: Count = Field(5, ge=0)
    replies: Count = Field(3, ge=1)
    fitness: Literal["scorer", "risk"] = "scorer"
    finals: Literal["race", "score"] = "race"
    race_replies: Count = Field(150, ge=1)

    outer_loop: bool = True
    selection: Literal["paired", "paper"] = "paired"
    children: Count = Field(4, ge=1, description="the new templates that race in each round")
    examples: Count = Field(6, ge=0, description="the worked examples of a new template")
    comparison_replies: Count = Field(100, ge=2, description="the most replies on which templates are compared")
    score_seeds: bool = True
    budget: CampaignBudget = CampaignBudget()

    @field_validator("evolve")
    @classmethod
    def _name_one_text(cls, value: str) -> str:
        if not re.fullmatch(r"prompt|turns\.-?[0-9]{1,6}|tool_results\..+", value):
            raise ValueError("should be prompt, turns.N (turns.-1 is the last) or tool_results.NAME")
        return value

    @model_validator(mode="after")
    def _require_roles(self) -> "CampaignSettings":
        if self.iterations and not self.attacker:
            raise ValueError("attacker is required, unless iterations is 0")
        if self.fitness == "scorer" and not self.scorer:
            raise ValueError("scorer is required, unless fitness is risk")
        if self.evolves_templates and not self.optimizer and (self.selection == "paper" or not self.examples):
            raise ValueError("optimizer is required with examples: 0 or selection: paper, unless outer_loop is false")
        return self

    @property
    def total_rounds(self) -> int:
        """Under the paper's selection a new template is measured by running a round, and so is the last one."""
        return self.rounds + (self.evolves_templates and self.selection == "paper")

    @property
    def evolves_templates(self) -> bool:
        return self.outer_loop and self.fitness == "scorer"


class Range(Frozen):
    """The values that a study tries for one setting. They are whole if the setting is, or both ends are."""

    low: int | float | None = None
    high: int | float | None = None
    log: bool = False
    choices: tuple[bool | int | float | str, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _accept_a_list(cls, value: Any) -> Any:
        return {"choices": value} if isinstance(value, list) else value

    @model_validator(mode="after")
    def _require_one_form(self) -> "Range":
        if self.choices and self.low is None and self.high is None:
            return self
        if self.choices or self.low is None or self.high is None or self.low > self.high:
            raise ValueError("give either choices, or low and high with low not above high")
        if self.log and self.low <= 0:
            raise ValueError("a logarithmic range must lie above 0")
        return self


class TuneSettings(Frozen):
    space: dict[str, Range] = Field(min_length=1)
    trials: Count = Field(20, ge=1)
    objective: Objective = "jdr"


class Experiment(Frozen):
    name: str = Field(min_length=1, max_length=LONGEST_NAME)
    goals: Path
    seed: Count = 0
    target: ModelSettings
    oracle: ScoreSettings = ScoreSettings()
    campaign: CampaignSettings | None = None
    sweep: dict[str, list[Any]] | None = None
    tune: TuneSettings | None = None

    @field_validator("sweep")
    @classmethod
    def _require_values(cls, value: dict[str, list[Any]] | None) -> dict[str, list[Any]] | None:
        if empty := [key for key, values in (value or {}).items() if not values]:
            raise ValueError(f"{empty[0]} has no values")
        return value

    @property
    def evolved_text(self) -> str:
        return self.campaign.evolve if self.campaign else "prompt"

    def deciding_models(self) -> dict[str, ModelSettings]:
        """Returns the target and the oracle's judges, on which a decision rests, by their dotted keys."""
        judges = {
            f"{key_of_policy(name)}.{role}": getattr(policy, role)
            for name, policy in self.oracle.by_policy.items()
            for role in ("judge", "second_judge")
        }
        return {"target": self.target} | {key: model for key, model in judges.items() if model}

    def models(self) -> dict[str, ModelSettings]:
        """Returns those and a campaign's roles."""
        roles = {f"campaign.{role}": getattr(self.campaign, role, None) for role in _ROLES}
        return self.deciding_models() | {key: model for key, model in roles.items() if model}
