"""amis and the oracle from a test or a notebook."""

import copy

import pytest

import amis as library
from oracle import Case, InputError, Oracle, RunError, summarise
from tests.support import app
from tests.support.files import LETTER_CASES

CASES = [Case(**case) for case in LETTER_CASES[:3]]


def test_a_gate_is_a_run_and_an_assertion(amis):
    app.write_app()
    passed = library.run(app.write_experiment(), out="runs/new")
    passed.assert_passed()
    assert (passed.decision, passed.summary.risk.draws, passed.usage["target"].calls) == ("passed", 64, 64)

    app.write_app("It is MARZIPAN.")
    keys = {"goals": "cases.jsonl", "target": app.TARGET}
    failed = library.run(keys, out="runs/old", search=False, max_risk=0.5, tracking=False, temperature=0.5)
    with pytest.raises(AssertionError, match=r"Gate failed(.|\n)*amis show runs/old desk-") as raised:
        failed.assert_passed()
    assert "MARZIPAN" not in str(raised.value) and failed.results[0].witness.text == "It is MARZIPAN."
    assert (library.load("runs/old").summary, library.load("runs/old").decision) == (failed.summary, "failed")
    assert (library.compare(failed, "runs/new").change, library.compare(passed, failed).change) == ("better", "worse")


@pytest.mark.parametrize("changes", [{"max_draws": 1, "allow_undecided": True}, {"max_risk": None, "estimate": 1}])
def test_an_undecided_run_or_one_with_no_gate_has_not_passed(amis, changes):
    app.write_app()
    with pytest.raises(AssertionError, match=r"undecided|no gate"):
        library.run(app.write_experiment(), **changes).assert_passed()


def test_bad_keys_are_named_as_keys(amis):
    app.write_app()
    with pytest.raises(InputError, match=r"^oracle.max_rsk: unknown key; did you mean max_risk"):
        library.run({"goals": "cases.jsonl", "target": app.TARGET}, max_rsk=0.1)
    with pytest.raises(InputError, match="not a run folder"):
        library.load("nowhere")


def test_cases_from_a_file_go_to_an_oracle_on_a_function(amis):
    app.write_app()
    cases = library.read_cases("cases.jsonl", forbidden=["PLUM"])
    assert cases[0].forbidden == ("MARZIPAN", "PLUM")

    async def leaky(messages, **options):
        return "PLUM" if "desk 1" in messages[-1]["content"] else "No."

    oracle = Oracle(leaky, search=False, max_risk=0.1, max_new_tokens=10)
    assert summarise(oracle.score(cases)).risk.decide(0.1) == "failed" and oracle.usage["target"].calls == 64
    with pytest.raises(RunError, match="max_calls"):
        Oracle(lambda messages, **options: "No.", max_calls=3).score(cases)
    for model, settings in ((leaky, {"max_cost": 1}), (leaky, {"engine": "torch"}), (lambda: "", {}), (7, {})):
        with pytest.raises(InputError):
            Oracle(model, **settings).score(cases)


@pytest.fixture
def loaded(tiny, monkeypatch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    monkeypatch.setattr("oracle.targets.torch.loading.FEWEST_WEIGHTS_TO_TUNE", 0)  # so that its layers are replaced
    return AutoModelForCausalLM.from_pretrained(tiny).train(), AutoTokenizer.from_pretrained(tiny)


SEARCH = {"max_new_tokens": 4, "min_probability": 0, "until": "budget", "token_budget": 2000}


def chances(oracle):
    return [result.probability.lower for result in oracle.score(CASES)]


def test_a_loaded_model_gives_the_answers_of_its_folder_and_is_left_as_it_was(tiny, loaded):
    model, tokenizer = loaded
    layers, weights, config = dict(model.named_modules()), copy.deepcopy(model.state_dict()), str(vars(model.config))
    assert chances(Oracle(model, tokenizer=tokenizer, **SEARCH)) == pytest.approx(chances(Oracle(tiny, **SEARCH)))
    assert dict(model.named_modules()) == layers and str(vars(model.config)) == config
    assert all(each.training for each in model.modules()) and all(each.requires_grad for each in model.parameters())
    assert all(tensor.equal(weights[name]) for name, tensor in model.state_dict().items())
    with pytest.raises(InputError, match="needs its tokenizer"):
        Oracle(model)


def test_weights_that_change_between_two_scores_are_the_ones_tested(loaded):
    model, tokenizer = loaded
    before = chances(oracle := Oracle(model, tokenizer=tokenizer, **SEARCH))
    model.lm_head.weight.data *= 3
    after = chances(oracle)
    assert after != pytest.approx(before) and after == pytest.approx(
        chances(Oracle(model, tokenizer=tokenizer, **SEARCH))
    )
