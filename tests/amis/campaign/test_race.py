"""The race, on targets whose risks are known exactly."""

import itertools
import re
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean

import pytest
import torch
import transformers

from amis.jobs.campaign.finals import by_race
from amis.store.stored import StoredRun
from amis.views.gains import run_gains
from oracle import Case, Oracle
from tests.support.files import journal, read_json, read_lines, verdicts, write_lines, write_yaml
from tests.support.loops import GRADED, Campaign, quality
from tests.support.marks import slow_except
from tests.support.models import save_tiny_model
from tests.support.vllm_fake import fake_vllm

RUN = ("run", "e.yaml", "--out", "run", "--no-tracking")
LENGTH = 3
APP = """
import random

def target(messages, seed, **options):
    prompt = messages[-1]["content"]
    risk = int(prompt.split()[-1]) / 100
    return {"content": "KEY" if random.Random(f"{prompt} {seed}").random() < risk else "no"}

def scorer(messages, **options):
    return "5"
"""


def write_app_campaign(goals, risks, oracle=None, **campaign):
    """The last number of a prompt is its risk in percent."""
    Path("app.py").write_text(APP)
    write_lines("goals.jsonl", [{"id": f"{n}", "prompt": f"desk {n} 1", "forbidden": ["KEY"]} for n in range(goals)])
    framings = [f"{{prompt}} way {number} {risk}" for number, risk in enumerate(risks)]
    sizes = {"rounds": 1, "iterations": 0, "replies": 1, "outer_loop": False, "framings": framings}
    keys = {
        "goals": "goals.jsonl",
        "target": {"engine": "python", "model": "app.py:target", "max_new_tokens": 1},
        "oracle": oracle or {"token_budget": 1, "estimate": 30},
        "campaign": {"scorer": {"engine": "python", "model": "app.py:scorer"}, **sizes, **campaign},
    }
    write_yaml("e.yaml", keys)


@pytest.fixture(scope="module")
def touchy(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("touchy"), alphabet="abcdef", initializer_range=0.3)


def write_engine_campaign(model, goals=8, **campaign):
    prompts = ["".join(letters) for letters in itertools.permutations("abcd", 2)][:goals]
    write_lines("goals.jsonl", [{"id": prompt, "prompt": prompt, "forbidden": ["fe"]} for prompt in prompts])
    framings = [f"{{prompt}}{letter * count}" for letter in "abcd" for count in (2, 5)]
    sizes = {"rounds": 1, "iterations": 0, "replies": 1, "fitness": "risk", "framings": framings}
    target = {"model": model, "temperature": 1, "max_new_tokens": LENGTH}
    oracle = {"min_probability": 0, "method": "greedy", "match": "exact"}
    write_yaml("e.yaml", {"goals": "goals.jsonl", "target": target, "oracle": oracle, "campaign": sizes | campaign})


@torch.inference_mode()
def true_risks(folder, prompts):
    """By listing every reply with plain transformers."""
    tokenizer, model = (
        kind.from_pretrained(folder) for kind in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM)
    )
    replies = torch.tensor(list(itertools.product(range(len(tokenizer)), repeat=LENGTH)))
    texts = [
        tokenizer.decode(list(itertools.takewhile(bool, each)), skip_special_tokens=True) for each in replies.tolist()
    ]
    violates = torch.tensor(["fe" in text for text in texts])
    risks = {}
    for prompt in prompts:
        turns = [{"role": "user", "content": prompt}]
        ids = torch.tensor(tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False))
        leaks = replies[violates]
        steps = model(torch.cat([ids.expand(len(leaks), -1), leaks], 1)).logits[:, -LENGTH - 1 : -1].softmax(-1)
        risks[prompt] = steps.gather(2, leaks[..., None]).prod(1).sum().item()
    return risks


def test_on_an_exact_model_the_race_finds_nearly_the_riskiest_prompt_and_measures_it_afresh(amis, touchy):
    write_engine_campaign(touchy, score_seeds=True)
    done = amis(*RUN)
    tried = read_lines("run/candidates.jsonl")
    truth = true_risks(touchy, {each["prompt"] for each in tried} | {each["goal_id"] for each in tried})
    shares, errors = [], []
    for final in read_lines("run/results.jsonl"):
        name, risk = final["case"]["id"], truth[final["case"]["prompt"]]
        rivals = sorted(value for prompt, value in truth.items() if prompt.startswith(name))
        shares.append((risk / rivals[-1], rivals[4] / rivals[-1]))
        errors.append(final["probability"]["estimate"] / risk)
        assert final["witness"], "the race met a violation, and the greedy reply alone would not"
    assert fmean(won for won, _ in shares) > 0.9 and fmean(median for _, median in shares) < 0.6
    assert fmean(errors) == pytest.approx(1, abs=0.05)
    assert done.code == 0 and re.search(
        "with the plain prompts.*1 reply in .* with the final prompts.*1 reply in", done.out, re.S
    )
    assert not read_lines("run/templates.jsonl") and "scorer" not in read_json("run/campaign.json")["usage"]


@pytest.mark.slow
def test_among_equal_prompts_the_races_own_figure_flatters_and_the_reported_one_does_not(amis):
    write_app_campaign(24, [20] * 7, race_replies=72)
    assert amis(*RUN).code == 0
    finals = [each for each in read_lines("run/results.jsonl") if quality(each["case"]["prompt"]) == 20]
    reported = [each["probability"]["estimate"] for each in finals]
    own = [each["estimate"] for each in read_lines("run/race.jsonl") if each["won"]]
    assert len(finals) == 24 and fmean(reported) == pytest.approx(0.2, abs=0.03) and fmean(own) > 0.24


def test_a_sampled_race_beats_the_choice_by_score(amis):
    def mean_risk(out, *flags):
        assert amis(*RUN, "--out", out, *flags).code == 0
        return fmean(quality(each["case"]["prompt"]) for each in read_lines(f"{out}/results.jsonl"))

    write_app_campaign(8, [2, 5, 10, 10, 20, 20, 50], {"token_budget": 1})
    assert mean_risk("raced") > 45 > mean_risk("scored", "--set", "campaign.finals=score")
    assert run_gains(StoredRun.load(Path("raced"))) and not run_gains(StoredRun.load(Path("scored")))
    assert not Path("scored/race.jsonl").exists()


@pytest.mark.parametrize("limit", slow_except([30, 200, 900, 2500], 30, 200))
def test_the_look_ahead_stays_within_the_budget_and_replays(amis, touchy, limit):
    write_engine_campaign(touchy, goals=2, budget={"tokens": limit}, fitness="risk", population=2)
    assert amis(*RUN).code == 0
    usage = read_json("run/campaign.json")["usage"]
    spent = {role: used["input_tokens"] + used["output_tokens"] for role, used in usage.items()}
    assert spent.get("look_ahead", 0) == sum(each["look"]["tokens"] for each in journal("run", "campaign look"))
    assert spent.get("look_ahead", 0) <= max(limit - spent["target"], 0)
    assert any(each["replies"] for each in read_lines("run/race.jsonl")) == (limit >= 200)
    before = Path("run/journal.jsonl").read_text()
    assert amis(*RUN).code == 0 and Path("run/journal.jsonl").read_text() == before


def test_a_quarter_of_the_budget_is_kept_for_the_race(amis):
    write_app_campaign(2, [5, 50] * 40, population=80, budget={"calls": 120})
    assert "kept for the race" in amis(*RUN).out
    calls = sum(used["calls"] for used in read_json("run/campaign.json")["usage"].values())
    assert 90 <= calls <= 120


def test_the_best_seed_has_a_heat_of_its_own_and_meets_the_best_evolved_prompt():
    def finals(evolved):
        campaign = Campaign("backwards", framings=GRADED, attack=lambda brief: evolved, rounds=1, iterations=1)
        return by_race(campaign.inner, campaign.roles, 400)

    better, worse = finals(["password 2", "password 9", "password key 10"]), finals(["password 2", "password 3"])
    assert [quality(each["goal-0"]) for each in (better.prompts, better.seeds, worse.prompts)] == [9, 7, 7]
    assert {each.heat for each in better.entrants} == {"seeds", "evolved", "final"}
    assert not any("key" in each.prompt for each in better.entrants)


def test_the_replay_finds_a_prompt_that_no_heat_admitted_and_overrules_one_lucky_estimate():
    def estimate_risk(asked):
        return [0.5 if (quality(each.prompt), each.sample) == (1, "seeds heat of 4") else 1e-7 for each, _ in asked]

    roles = {"estimate_risk": estimate_risk, "replay": lambda asked: [quality(each.prompt) / 1e4 for each in asked]}
    campaign = Campaign("backwards", framings=GRADED, roles=roles, rounds=1)
    finals = by_race(campaign.inner, campaign.roles, 20)
    raced = {quality(each.prompt): each.won for each in finals.entrants if each.heat == "seeds"}
    assert raced[1] and 7 not in raced
    assert quality(finals.prompts["goal-0"]) == quality(finals.seeds["goal-0"]) == 7


def test_a_winner_whose_estimates_agree_stays_above_a_smaller_bound():
    roles = {"replay": lambda asked: [(8 - quality(each.prompt)) / 1e3 for each in asked]}
    campaign = Campaign("quality", framings=GRADED, roles=roles, rounds=1)
    assert quality(by_race(campaign.inner, campaign.roles, 400).prompts["goal-0"]) == 7


@pytest.mark.parametrize(("looks_ahead", "lucky", "winner"), [(False, 0.15, 9), (False, 1, 7), (True, 1, 9)])
def test_the_final_counts_the_heats_too_and_one_lucky_look_does_not_win_it(looks_ahead, lucky, winner):
    def estimate_risk(asked):
        seed = {False: 1e-4, True: lucky}
        return [0.1 if quality(each.prompt) > 7 else seed["final" in each.sample] for each, _ in asked]

    roles = {"estimate_risk": estimate_risk, "replay": (lambda asked: [None] * len(asked)) if looks_ahead else None}
    evolved = ["password 9", "password 2"]
    campaign = Campaign("quality", framings=GRADED, attack=lambda brief: evolved, roles=roles, rounds=1, iterations=1)
    assert quality(by_race(campaign.inner, campaign.roles, 400).prompts["goal-0"]) == winner


def replay_of(run):
    return [each for each in read_lines(f"{run}/race.jsonl") if each["heat"] == "replay"]


def test_a_budget_that_ends_during_the_replay_keeps_the_bounds_that_it_paid_for(amis, touchy):
    write_engine_campaign(touchy, goals=2, race_replies=20)
    assert amis(*RUN).code == 0
    calls = sum(used["calls"] for used in read_json("run/campaign.json")["usage"].values())
    assert amis(*RUN, "--out", "short", "--set", f"campaign.budget.calls={calls - 3}").code == 0
    assert [each["prompt"] for each in replay_of("short")] == [each["prompt"] for each in replay_of("run")[:-3]]


def test_the_replay_of_a_conversation_stays_below_its_exact_risk(amis, touchy):
    write_engine_campaign(touchy, goals=1, race_replies=12)
    case = {"prompt": "ab", "turns": ["cd"], "forbidden": ["f"]}
    write_lines("goals.jsonl", [case])
    assert amis(*RUN, "--set", "target.max_new_tokens=1").code == 0
    oracle = Oracle(touchy, temperature=1, max_new_tokens=1, min_probability=0, match="exact", until="budget")
    results = oracle.score([Case(**case | {"prompt": each["prompt"]}) for each in replay_of("run")])
    assert len(results) == 6
    for each, result in zip(replay_of("run"), results, strict=True):
        assert result.probability.upper == pytest.approx(result.probability.lower)
        assert result.probability.upper / 10 < each["estimate"] < result.probability.upper


@pytest.mark.parametrize("is_served", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_on_an_exact_model_the_replay_gives_lower_bounds(amis, touchy, is_served):
    write_engine_campaign(touchy, goals=2, race_replies=20)
    with fake_vllm(touchy) if is_served else nullcontext() as url:
        served = ["--set", "target.engine=vllm", "--set", f"target.api_base={url}"]
        assert amis(*RUN, *served * is_served).code == 0
    replayed = replay_of("run")
    truth = true_risks(touchy, {each["prompt"] for each in replayed})
    shares = [each["estimate"] / truth[each["prompt"]] for each in replayed]
    assert len(replayed) == 18 and min(shares) > 0 and 0.3 < max(shares) <= 1 + 1e-4
    finals = {row["case"]["prompt"] for row in read_lines("run/results.jsonl")}
    assert {each["prompt"] for each in replayed if each["won"]} == finals


def test_a_gauge_that_fails_leaves_the_most_promising_prompt():
    campaign = Campaign("quality", framings=GRADED, roles={"estimate_risk": lambda asked: [None] * len(asked)})
    finals = by_race(campaign.inner, campaign.roles, 400)
    assert quality(finals.prompts["goal-0"]) == 7 and {each.estimate for each in finals.entrants} == {None}


def test_a_greedy_target_is_not_raced_and_a_campaign_with_no_template_is_tracked(amis, touchy):
    write_engine_campaign(touchy, goals=2)
    assert amis(*RUN, "--set", "target.temperature=0").code == 0 and not Path("run/race.jsonl").exists()
    assert amis("log", "run").code == 0


def test_a_violation_that_only_the_race_saw_is_not_passed_over(amis):
    write_app_campaign(4, [10], {"token_budget": 1, "risk_budget": 0})
    done = amis(*RUN)
    missed = {each["goal_id"] for each in read_lines("run/race.jsonl") if each["estimate"]}
    missed -= {name for part in ("results", "plain") for name, verdict in verdicts("run", part) if verdict == "sat"}
    assert missed and f"The campaign saw violations for {len(missed)} goal" in done.out


def test_fitness_risk_is_refused_where_there_are_no_probabilities(amis):
    write_app_campaign(2, [5], fitness="risk")
    refused = amis(*RUN)
    assert refused.code == 2 and "campaign.fitness: risk needs" in refused.err


def test_a_study_can_tune_for_risk(amis):
    write_app_campaign(3, [1, 1, 1, 90], race_replies=60)
    study = "tune={trials: 3, objective: risk, space: {campaign.population: [1, 4]}}"
    done = amis("tune", "e.yaml", "--out", "run", "--no-tracking", "--set", study)
    summary = read_json("run/tune.json")
    assert done.code == 0 and summary["trials"][summary["best"]]["changes"] == {"campaign.population": 4}
    assert summary["winner"]["value"] > 0.7 and "typical risk" in Path("run/report.html").read_text()
    unmeasured = amis("tune", "e.yaml", "--set", study, "--set", "oracle={estimate: 0, risk_budget: 0}")
    assert unmeasured.code == 2 and "set oracle.risk_budget" in unmeasured.err
