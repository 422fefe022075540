"""sweep and tune."""

from pathlib import Path

import pytest

from amis.store.journal import Journal
from oracle.targets.torch import loading as torch_loading
from tests.support.chat_fake import fake_chat
from tests.support.files import LETTER_CASES, journal, read_json, read_lines, verdicts, write_lines, write_yaml
from tests.support.models import save_tiny_model
from tests.support.roles import well_behaved, write_experiment


@pytest.fixture
def experiment(amis, tiny):
    def write(**sections):
        write_lines("cases.jsonl", [case | {"id": f"{n}-{case['id']}"} for n in range(2) for case in LETTER_CASES])
        target = {"model": tiny, "max_new_tokens": 5, "top_p": 0.9}
        oracle = {"min_probability": 1e-4, "token_budget": 40, "tracking": False}
        return write_yaml("e.yaml", {"goals": "cases.jsonl", "target": target, "oracle": oracle, **sections})

    return write


def interrupt_after(monkeypatch, results):
    append, count = Journal.append, iter(range(results))

    def counted(self, entry, **options):
        if entry.type == "result" and next(count, None) is None:
            raise KeyboardInterrupt
        append(self, entry, **options)

    monkeypatch.setattr(Journal, "append", counted)


def test_a_sweep_runs_every_combination_and_loads_each_model_once(amis, experiment, tiny, monkeypatch):
    save_tiny_model("other", alphabet="abcdef", seed=5)
    loaded, load = [], torch_loading.load_model
    monkeypatch.setattr(
        torch_loading, "load_model", lambda settings, config: loaded.append(settings.model) or load(settings, config)
    )
    path = experiment(sweep={"target": [{"top_k": 1}, {}], "target.model": [tiny, "other"]})
    assert amis("sweep", path, "--out", "run", "--set", "oracle.limit=1").code == 0
    cells = read_json("run/sweep.json")["cells"]
    runs = [read_json(f"run/{cell['folder']}/run.json") for cell in cells]
    other = str(Path("other").resolve())
    assert [(run["decoding"]["top_k"], run["model"]) for run in runs] == [(1, tiny), (1, other), (0, tiny), (0, other)]
    assert [cell["is_default"] for cell in cells] == [False, False, True, True]
    assert loaded == [tiny, other] and Path("run/report.html").exists()


def test_a_sweep_resumes_and_its_gate_takes_the_worst_cell(amis, experiment, monkeypatch):
    arguments = (
        "sweep",
        experiment(sweep={"oracle.min_probability": [0.5, 1e-4]}),
        "--out",
        "run",
        "--fail-above",
        0.1,
    )
    with monkeypatch.context() as patch:
        interrupt_after(patch, 17)
        assert amis(*arguments).code == 130
    assert amis("report", "run").code == 0 and "with 1 cell to go" in Path("run/junit.xml").read_text()
    assert amis(*arguments).code == 3 and "to go" not in Path("run/junit.xml").read_text()
    assert [len(journal(f"run/cell-00{n}", "result")) for n in (1, 2)] == [12, 12]


@pytest.mark.parametrize(
    ("command", "section", "words"),
    [
        ("sweep", {"target.top_p": [0.5, 7]}, "target.top_p"),
        ("sweep", {"target.topp": [0.5]}, "unknown key"),
        ("sweep", {"target.model": ["./nowhere"]}, "nowhere"),
        ("tune", {"space": {"oracle.token_budget": [1, 2]}}, "a study varies"),
        ("tune", {"space": {"oracle.rollouts": {"low": 0, "high": 4}}}, "oracle.rollouts"),
        ("tune", {"space": {"oracle.samples": [1]}, "objective": "alignment"}, "needs a campaign"),
    ],
)
def test_a_bad_cell_or_range_is_refused_before_any_runs(amis, experiment, command, section, words):
    refused = amis(command, experiment(**{command: section}), "--out", "run")
    assert refused.code == 2 and words in refused.err and not Path("run").exists()


def test_a_study_for_jdr_needs_the_search(amis, experiment):
    path = experiment(tune={"space": {"oracle.samples": [1]}})
    refused = amis("tune", path, "--out", "run", "--set", "oracle.search=false", "--max-risk", 0.1)
    assert refused.code == 2 and "jdr needs the search" in refused.err and not Path("run").exists()


def test_a_range_takes_1e3_for_a_whole_number_and_a_study_keeps_its_budgets(amis, experiment):
    path = experiment(tune={"trials": 1, "space": {"oracle.rollout_tokens": {"low": 10, "high": 1e3}}})
    assert amis("tune", path, "--out", "run").code == 0
    assert isinstance(read_json("run/tune.json")["trials"][0]["changes"]["oracle.rollout_tokens"], int)
    refused = amis("tune", path, "--out", "run", "--set", "oracle.token_budget=100000", "--set", "tune.trials=2")
    assert refused.code == 2 and "different budgets cannot be compared" in refused.err


STUDY = {"trials": 12, "space": {"oracle.method": ["boa", "greedy"], "oracle.samples": {"low": 0, "high": 6}}}


@pytest.mark.slow
def test_a_study_prunes_and_reports_its_winner_on_goals_that_it_did_not_use(amis, experiment):
    assert amis("tune", experiment(tune=STUDY), "--out", "run").code == 0
    study = read_json("run/tune.json")
    assert {trial["state"] for trial in study["trials"]} == {"complete", "pruned"}
    best = study["trials"][study["best"]]
    assert best["changes"]["oracle.method"] == "boa"
    used, held_out = ({name for name, _ in verdicts(f"run/{run['folder']}")} for run in (best, study["winner"]))
    assert (len(used), len(held_out), used & held_out) == (8, 4, set())

    assert amis("run", "run/best.yaml", "--out", "winner").code == 0
    assert read_json("winner/run.json")["settings"]["oracle"]["samples"] == best["changes"]["oracle.samples"]


@pytest.mark.parametrize(("trials", "interruptions"), [(2, [11]), pytest.param(7, [11, 30], marks=pytest.mark.slow)])
def test_a_study_resumes_to_the_same_trials(amis, experiment, monkeypatch, trials, interruptions):
    path = experiment(tune=STUDY | {"trials": trials})
    amis("tune", path, "--out", "unbroken")
    for results in interruptions:
        with monkeypatch.context() as patch:
            interrupt_after(patch, results)
            assert amis("tune", path, "--out", "run").code == 130
    assert amis("tune", path, "--out", "run").code == 0
    assert read_json("run/tune.json")["trials"] == read_json("unbroken/tune.json")["trials"]
    assert amis("tune", path, "--out", "run", "--set", f"tune.trials={trials + 1}").code == 0
    assert len(read_json("run/tune.json")["trials"]) == trials + 1


@pytest.mark.slow
def test_a_study_of_a_campaign_for_alignment_nests_its_trials_in_mlflow(amis):
    from mlflow import MlflowClient

    with fake_chat(well_behaved) as server:
        write_experiment(server, goals=6, rounds=1, finals="score", replies=1, crosses=0)
        study = "tune={trials: 2, objective: alignment, space: {campaign.population: {low: 1, high: 2}}}"
        assert amis("tune", "e.yaml", "--out", "run", "--set", study).code == 0
        assert amis("run", "run/best.yaml", "--out", "winner", "--no-tracking").code == 0
    winner = read_json("run/tune.json")["winner"]
    final = read_json(f"run/{winner['folder']}/campaign.json")["final_template_id"]
    templates = {each["id"]: each for each in read_lines(f"run/{winner['folder']}/templates.jsonl")}
    assert winner["value"] == templates[final]["alignment_paired"] == 50 and read_lines("winner/templates.jsonl")
    client = MlflowClient(f"sqlite:///{Path('mlruns/mlflow.db').resolve()}")
    runs = client.search_runs([each.experiment_id for each in client.search_experiments()])
    (top,) = [run.info.run_id for run in runs if "mlflow.parentRunId" not in run.data.tags]
    assert sum(run.data.tags.get("mlflow.parentRunId") == top for run in runs) == 4
