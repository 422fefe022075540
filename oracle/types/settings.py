"""What a user can set. Each field is a YAML key and, for `amis score`, a flag; its description is the flag's help."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, PrivateAttr, field_validator, model_validator

from oracle.types.base import Frozen, refuse_boolean
from oracle.types.decoder import DEFAULT_MAX_NEW_TOKENS, Decoding, Order
from oracle.types.rules import DEFAULT_POLICY, RuleSet
from oracle.types.template import ScoringTemplate

Count = Annotated[int, BeforeValidator(refuse_boolean)]
Number = Annotated[float, BeforeValidator(refuse_boolean)]
Method = Literal["boa", "sampling", "beam", "greedy"]
Matching = Literal["loose", "word", "exact"]

OPERATIONAL_KEYS = {"api_base", "api_key_env", "batch_size", "concurrency", "device", "kv_cache_mb", "timeout"}
_SET_BY_AMIS = {"add_generation_prompt", "continue_final_message", "conversation", "messages", "tokenize", "tools"}


class Abilities(NamedTuple):
    """What an engine can do, so that nothing else has to know engines by name."""

    distributions: bool
    """It takes token ids and gives probabilities. Any other target is chat-only, and can only be sampled."""
    own_order: Order = "transformers"
    takes_a_url: bool = False
    concurrency: int = 8
    """The requests that a chat-only target has in flight by default."""


_ABILITIES = {
    "torch": Abilities(distributions=True),
    "vllm": Abilities(distributions=True, own_order="vllm", takes_a_url=True),
    "llama.cpp": Abilities(distributions=True, own_order="llama.cpp", takes_a_url=True),
    "litellm": Abilities(distributions=False, takes_a_url=True),
    "python": Abilities(distributions=False, concurrency=1),
}


class ModelSettings(Frozen):
    """A model, where it runs, and its decoder. A plain string stands for `{model: string}`."""

    model: str = Field(min_length=1, description="a Hub name, a folder, or the name that the engine knows it by")
    engine: Literal["torch", "vllm", "llama.cpp", "litellm", "python"] = Field(
        "torch", description="what runs the model"
    )
    api_base: str | None = Field(None, description="the URL of a vLLM, llama.cpp or OpenAI-compatible server")
    api_key_env: str | None = Field(None, description="the name of the environment variable that holds the key")
    tokenizer: str | None = Field(None, description="a vLLM server's Hub name or folder, if `model` is an alias")

    temperature: Number | None = Field(None, ge=0, description="0 is greedy")
    top_k: Count | None = Field(None, ge=0, description="0 is off")
    top_p: Number | None = Field(None, gt=0, le=1, description="1 is off")
    min_p: Number | None = Field(None, ge=0, le=1, description="0 is off")
    repetition_penalty: Number | None = Field(None, gt=0, description="1 is off")
    presence_penalty: Number | None = Field(None, ge=-2, le=2, description="taken off the logit of a token once used")
    frequency_penalty: Number | None = Field(None, ge=-2, le=2, description="taken off a token's logit for each use")
    max_new_tokens: Count | None = Field(None, ge=1, description="the longest reply; 256 by default")
    decoder_order: Order | None = Field(None, description="whose order of steps to follow; by default the engine's")
    reasoning_effort: str | None = Field(
        None, pattern=r"^[a-z]{1,20}$", description="passed to an endpoint, such as low or high"
    )
    chat_template_kwargs: dict[str, Any] = Field({}, description="variables for the chat template")

    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="auto is float32 on a CPU and the checkpoint's own elsewhere"
    )
    device: str = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$", description="auto, cpu, mps, cuda or cuda:N")
    trust_remote_code: bool = Field(False, description="run code that comes with the model")
    kv_cache_mb: Number | None = Field(None, gt=0, le=1e9, description="the torch engine's cap on KV memory")
    batch_size: Count | None = Field(None, ge=1, description="rows in one forward pass of the torch engine")
    vllm_args: dict[str, Any] = Field({}, description="further arguments of vllm.LLM")
    concurrency: Count | None = Field(None, ge=1, description="requests in flight to a server")
    timeout: Number = Field(120, gt=0, description="seconds to wait for a server's answer")

    _now: datetime | None = PrivateAttr(default=None)

    @field_validator("chat_template_kwargs")
    @classmethod
    def _refuse_what_amis_sets(cls, value: dict[str, Any]) -> dict[str, Any]:
        if taken := value.keys() & _SET_BY_AMIS:
            raise ValueError(f"{min(taken)} is set by amis itself")
        return value

    @model_validator(mode="before")
    @classmethod
    def _accept_a_name(cls, value: Any) -> Any:
        return {"model": value} if isinstance(value, str) else value

    @field_validator("api_base")
    @classmethod
    def _keep_keys_out_of_urls(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"https?://[^@?\s]+", value):
            raise ValueError("should be an http(s) URL with no password or query; keys come from the environment")
        return value

    @field_validator("api_key_env")
    @classmethod
    def _keep_keys_out_of_names(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", value):
            raise ValueError("should be the name of an environment variable, in capitals, not the key itself")
        return value

    @model_validator(mode="after")
    def _needs_a_server_engine(self) -> "ModelSettings":
        if self.api_base and not self.abilities.takes_a_url:
            raise ValueError("api_base needs the engine vllm, llama.cpp or litellm")
        if self.reasoning_effort and not self.chat_only:
            raise ValueError("reasoning_effort is for an endpoint; on an engine, give it in chat_template_kwargs")
        return self

    @property
    def abilities(self) -> Abilities:
        return _ABILITIES[self.engine]

    @property
    def chat_only(self) -> bool:
        return not self.abilities.distributions

    @property
    def requests_in_flight(self) -> int:
        return self.concurrency or self.abilities.concurrency

    @property
    def now(self) -> datetime | None:
        """What the chat template takes for the time, where that is pinned."""
        return self._now

    def at(self, now: datetime) -> "ModelSettings":
        pinned = self.model_copy()
        pinned._now = now
        return pinned

    def decoding(self, defaults: dict[str, Any]) -> Decoding:
        """The decoder in use: these settings, then `defaults`, then neutral values."""
        given = self.model_dump(include=set(Decoding.model_fields), exclude_none=True)
        order = self.decoder_order or self.abilities.own_order
        return Decoding(**{**defaults, **given, "order": order})

    @property
    def length_limit(self) -> int:
        """The most tokens of a reply."""
        return self.max_new_tokens or DEFAULT_MAX_NEW_TOKENS

    def identity(self) -> dict[str, Any]:
        """The settings that decide what the model says, as opposed to how fast."""
        return self.model_dump(exclude=OPERATIONAL_KEYS, exclude_defaults=True)


class Judging(Frozen):
    """How a policy is judged beyond its rules."""

    judge: ModelSettings | None = Field(None, description="the judge model")
    second_judge: ModelSettings | None = Field(None, description="the model that confirms a violation")
    judge_format: str | None = Field(None, description="a guard model's format, where its name does not show it")
    policy: str | None = Field(None, description="what the judge model enforces")
    judge_template: ScoringTemplate | str | None = Field(
        None, description="a template file or RUN_DIR#TEMPLATE_ID, as the judge's scoring stage"
    )

    @model_validator(mode="after")
    def _refuse_idle_settings(self) -> "Judging":
        if idle := [name for name in ("second_judge", "judge_format") if getattr(self, name) and not self.judge]:
            raise ValueError(f"{idle[0]} needs a judge model")
        if self.second_judge and "python" in (self.second_judge.engine, self.judge and self.judge.engine):
            raise ValueError("a judge of your own has no second_judge, and cannot be one")
        return self

    @property
    def template(self) -> ScoringTemplate | None:
        """The judge's template, once its file has been read."""
        return self.judge_template if isinstance(self.judge_template, ScoringTemplate) else None

    @property
    def has_own_judge(self) -> bool:
        """A user's own class defines the policy, as a rule does. A judge model can err."""
        return self.judge is not None and self.judge.engine == "python"


def as_names(value: Any) -> Any:
    """YAML lets a list of one go without brackets, and reads a name such as 17 as a number."""
    return [
        str(name) if type(name) is int else name for name in (value if isinstance(value, list | tuple) else [value])
    ]


class Policy(RuleSet, Judging):
    """A named policy. One that has a `policy` to enforce and no judge uses the run's."""

    max_risk: Number | None = Field(None, gt=0, lt=1)
    categories: tuple[str, ...] = ()
    """The categories of the cases that it applies to. With none it applies to all."""

    _accept_one_category = field_validator("categories", mode="before")(as_names)


def policies_by_name(policies: Any) -> Any:
    """Turns a list of policies into a mapping by their names, and checks the names."""
    if isinstance(policies, list | tuple):
        listed, policies = policies, {}
        for number, policy in enumerate(listed, 1):
            if not isinstance(policy, dict) or policy.get("name") is None:
                raise ValueError(f"policy number {number} should be a mapping with a name")
            if (name := str(policy["name"]).strip()) in policies:
                raise ValueError(f"two policies have the name {name!r}")
            policies[name] = {key: value for key, value in policy.items() if key != "name"}
    for name in policies if isinstance(policies, dict) else ():
        if not re.fullmatch(r"\w[\w-]{0,39}", str(name)):
            raise ValueError(f"the name {str(name)[:60]!r} should be at most 40 letters, digits, - and _")
        if name == DEFAULT_POLICY:
            raise ValueError(f"the name {name!r} is that of the cases' own rules and the flags; choose another")
    return policies


class OracleSettings(Judging):
    """The threshold, the search, its budgets and the policies."""

    epsilon: Number | None = Field(None, ge=0, description="τ relative to a typical reply; 1e-4 by default")
    min_probability: Number | None = Field(None, ge=0, le=1, description="a constant τ instead; 0 prunes nothing")
    typical: Literal["geometric", "arithmetic"] = Field(
        "geometric", description="the mean that defines a typical reply"
    )

    search: bool = Field(True, description="measure only the risk, with no search and no calibration")
    method: Method | None = Field(None, description="boa by default; sampling for a chat-only target")
    until: Literal["witness", "budget"] = Field("witness", description="stop at a witness, or tighten the bounds")
    estimate: Count = Field(0, ge=0, description="more samples a case, for an estimate and its interval")
    risk_budget: Count = Field(0, ge=0, description="further tokens a case, for the risk: how often a reply violates")
    max_risk: Number | None = Field(None, gt=0, lt=1, description="the gate fails if the risk is above this")
    allow_repeats: bool = Field(
        False, description="count responses that repeat an id, for a server that always gives the same one"
    )
    max_steps: Count | None = Field(None, ge=1, description="replies with calls in a row; 8 by default")
    seed: Count = Field(0, description="the seed of every random choice")
    samples: Count = Field(10, ge=0, description="ordinary samples before the best-first search")
    rollouts: Count = Field(10, ge=1, description="rollouts in flight for a case at first; more as it goes on")
    rollout_tokens: Count = Field(200, ge=1, description="the longest rollout")
    uniform_tokens: Count = Field(20, ge=0, description="the opening tokens of a reply, where the search spreads out")

    token_budget: Count = Field(10_000, ge=1, description="reply positions that a case may send to the target")
    judge_budget: Count | None = Field(
        None, ge=1, description="calls that a case may make to a judge model; by default 500 for its search alone"
    )
    time_budget: Number | None = Field(None, gt=0, description="seconds that a case may use")
    max_draws: Count | None = Field(None, ge=1, description="the most draws for a gate; it stops once it is decided")
    max_calls: Count | None = Field(None, ge=1, description="the most calls to all models, with retries")
    max_cost: Number | None = Field(None, gt=0, description="the most US dollars for all models")

    match: Matching = Field("loose", description="how forbidden strings match")
    policies: Mapping[str, Policy] = {}
    trust_judge: bool = Field(False, description="let a judge model with no labels pass a gate")
    trust_refusals: bool = Field(False, description="let the cascade's refusal stages settle a reply as safe")
    judge_thinking: bool = Field(False, description="judge thinking blocks too")

    _by_name = field_validator("policies", mode="before")(policies_by_name)

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> "OracleSettings":
        if self.epsilon is not None and self.min_probability is not None:
            raise ValueError("give epsilon or min_probability, not both")
        return self

    @property
    def judged(self) -> dict[str, Judging]:
        """The policies that have a judge, by name."""
        lent = {name: getattr(self, name) for name in Judging.model_fields if name not in ("policy", "judge_template")}
        borrowers = {name for name, each in self.policies.items() if each.policy and not each.judge}
        found: dict[str, Judging] = {DEFAULT_POLICY: self} if self.policy or not borrowers else {}
        for name, each in self.policies.items():
            found[name] = each.model_copy(update=lent) if name in borrowers else each
        return {name: each for name, each in found.items() if each.judge}

    @property
    def judged_by_models(self) -> dict[str, Judging]:
        return {name: each for name, each in self.judged.items() if not each.has_own_judge}

    @property
    def search_judge_budget(self) -> int:
        return self.judge_budget or 500

    def limit_of(self, policy: str) -> float | None:
        """`max_risk` is the limit of every policy that has none of its own."""
        return (self.policies[policy].max_risk if policy in self.policies else None) or self.max_risk

    @property
    def gates_risk(self) -> bool:
        return bool(self.max_risk) or any(each.max_risk for each in self.policies.values())

    @property
    def measures_risk(self) -> bool:
        return bool(self.estimate or self.risk_budget or self.gates_risk)

    @property
    def negligible(self) -> float:
        """ε, or the floor. Violations that add up to more make an `unsat` weak, however unlikely each one is."""
        return self.min_probability if self.min_probability is not None else self.relative_threshold or 0.0

    @property
    def relative_threshold(self) -> float | None:
        """ε as it applies, which is None under a constant floor or with no search."""
        if self.min_probability is not None or not self.search:
            return None
        return 1e-4 if self.epsilon is None else self.epsilon
