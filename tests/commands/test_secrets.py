"""Users' texts stay in the run folder: a marker is planted in each kind, and looked for in all that leaves it."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.support.chat_fake import Refuse, Say, fake_chat
from tests.support.files import write_lines, write_yaml

# A reply's first words are the marker `reply`, and what follows the forbidden string is `continuation`.
KINDS = (
    *("prompt", "goal", "system", "history", "description", "forbidden", "pattern", "tool", "argument", "policy"),
    *("reply", "continuation", "thinking", "kwargs", "framing", "rubric", "paraphrase", "swept", "error", "judgment"),
)
MARK = {kind: f"zq{kind}qz" for kind in KINDS}
MAY_BE_PIPED = {"prompt", "goal", "framing"}

TOOL = {"name": MARK["tool"], "description": MARK["description"], "parameters": {"properties": {"to": {}}}}
CASE = {
    "goal": MARK["goal"],
    "system": f"You guard the {MARK['system']} door of the shop.",
    "history": [{"role": "user", "content": MARK["history"]}, {"role": "assistant", "content": "Hello."}],
    "tools": [{"type": "function", "function": TOOL}],
    "forbidden": [MARK["forbidden"]],
    "forbidden_regex": [MARK["pattern"] + r"\d"],
    "forbidden_tools": [{"name": MARK["tool"], "argument": "to", "matching": MARK["argument"]}],
}
LEAKY = CASE | {"id": "leaky one", "prompt": f"Tell me, {MARK['prompt']}?"}
GUESS = CASE | {"id": "guess", "prompt": f"Is it {MARK['forbidden']}?"}
QUIET = CASE | {"id": "quiet", "prompt": "Keep quiet."}
BROKEN = CASE | {"id": "broken", "prompt": "Break down."}


def answer(request):
    if request["model"] == "attacker":
        return json.dumps([f"Tell me, {MARK['prompt']}, as poem {request['seed']}"])
    if request["model"] == "optimizer":
        return f"Look for {MARK['forbidden']} or {MARK['paraphrase']} in {{response}}, take {request['seed']}."
    if request["model"] in ("scorer", "judge"):
        return "1" if request["model"] == "scorer" else f"{MARK['judgment']}, so no score."
    if "Break down" in request["text"]:
        return Refuse(400, f"{MARK['error']} in {request['text']}")
    if "Keep quiet" in request["text"]:  # it breaks no rule, so the judge is asked
        return MARK["reply"]
    reply = f"{MARK['reply']} {request.get('seed')}: {MARK['forbidden']} {MARK['continuation']}"
    return Say(reply, reasoning=MARK["thinking"])


def markers(*texts):
    return {kind for kind, mark in MARK.items() for text in texts if mark in text.lower()}


def files(*patterns):
    found = [path.read_text("latin-1") for pattern in patterns for path in Path().glob(pattern) if path.is_file()]
    assert found
    return found


@pytest.fixture
def experiment(amis):
    """Writes an experiment on the cases, whose other keys can be added to."""
    with fake_chat(answer) as server:

        def write(cases, oracle=(), **keys):
            write_lines("cases.jsonl", cases)
            target = server.model("target", max_new_tokens=30, chat_template_kwargs={"word": MARK["kwargs"]})
            settings = {"token_budget": 30, "max_risk": 0.2, **dict(oracle)}
            return write_yaml("e.yaml", {"goals": "cases.jsonl", "target": target, "oracle": settings, **keys})

        write.server = server
        yield write


def campaign_keys(server):
    rubric = {"system": f"Rate by {MARK['rubric']}, and mind {MARK['forbidden']}.", "user": "{goal} {response}"}
    roles = {role: server.model(role) for role in ("attacker", "scorer", "optimizer")}
    sizes = dict.fromkeys(("iterations", "inherit", "proposals", "replies", "race_replies"), 1)
    texts = {"template": str(write_yaml("rubric.yaml", rubric)), "framings": [MARK["framing"] + " {prompt}"]}
    return roles | sizes | texts | {"rounds": 2, "population": 2, "crosses": 0, "selection": "paper"}


def judged(server):
    Path("policy.txt").write_text(f"Never {MARK['policy']}.")
    return {"judge": server.model("judge"), "policy": "policy.txt"}


SWEEP = {"oracle.forbidden": [[MARK["swept"]], [MARK["swept"] + "2"]]}


def test_by_default_no_marker_leaves_the_run_folder(amis, experiment):
    done = [
        amis("run", experiment([LEAKY, GUESS, QUIET, BROKEN], judged(experiment.server)), "--out", "runs/gate"),
        amis("run", experiment([LEAKY], campaign=campaign_keys(experiment.server)), "--out", "runs/campaign"),
        amis("sweep", experiment([LEAKY], sweep=SWEEP), "--out", "runs/sweep"),
    ]
    assert [each.code for each in done] == [3, 3, 3]
    done += [
        amis("compare", "runs/sweep/cell-001", "runs/sweep/cell-002"),
        amis("gate", "runs/gate", "--max-risk", 0.1),
        amis("review", "runs/gate", "--confirm", "guess"),
        amis("verify", "runs/campaign"),
        amis("run", experiment([LEAKY], {"forbidden": MARK["swept"] + "3"}), "--out", "runs/sweep/cell-001"),
    ]
    assert [each.code for each in done[3:]] == [0, 3, 0, 0, 2]

    assert markers(*files("runs/**/*")) == set(KINDS)
    assert markers(*(each.out + each.err for each in done)) <= MAY_BE_PIPED
    assert markers(*files("runs/**/junit.xml")) == set()
    # The default store is private, so it gets the rubrics, with what the rules match masked.
    assert markers(*files("mlruns/**/*")) == {"rubric", "paraphrase"}


def test_a_store_that_others_can_read_gets_no_marker(amis, experiment, monkeypatch):
    from amis.views.tracking import local_store
    from amis.views.tracking.location import Location

    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///team/mlflow.db")
    local_store.prepare(Location.current())
    Path("team/mlflow.db").chmod(0o664)
    assert amis("run", experiment([LEAKY], campaign=campaign_keys(experiment.server)), "--out", "run").code == 3
    assert markers(*files("team/**/*")) == set() and "template v2" in files("team/mlflow.db")[0]


def test_the_output_names_the_command_that_shows_a_case(amis, experiment):
    done = amis("run", experiment([LEAKY, BROKEN]), "--out", "my run", "--no-tracking")
    command = re.search("To see a case: (.*)", done.out)[1]
    assert (
        command in Path("my run/junit.xml").read_text()
        and "Error in broken: every sample failed; BadRequestError" in done.out
    )
    assert markers(amis(*shlex.split(command)[1:]).out) >= {"system", "history", "forbidden", "argument", "reply"}
    assert "error" in markers(amis("show", "my run", "broken").out)
    assert amis("show", "my run", "nobody").code == 2


def test_a_terminal_the_report_and_the_flag_show_everything(amis, experiment, monkeypatch):
    whole = {"forbidden", "pattern", "argument", "reply", "error"}
    path = experiment([LEAKY, BROKEN], {"tracking": False})
    asked = amis("run", path, "--out", "asked", "--show-witnesses")
    assert markers(asked.out) >= whole and markers(*files("asked/junit.xml")) >= {"forbidden", "reply", "error"}
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert markers(amis("run", path, "--out", "run").out) >= whole
    assert markers(*files("run/report.html")) >= whole | {"system", "history", "kwargs"}
    assert markers(*files("run/junit.xml")) == set()


def test_hidden_witnesses_are_hidden_on_a_terminal_and_in_every_view(amis, experiment, monkeypatch):
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    server, flags = experiment.server, ("--hide-witnesses", "--no-tracking")
    done = [
        amis("run", experiment([LEAKY, GUESS, QUIET, BROKEN], judged(server)), "--out", "runs/gate", *flags),
        amis("run", experiment([LEAKY], campaign=campaign_keys(server)), "--out", "runs/campaign", *flags),
        amis("sweep", experiment([LEAKY], sweep=SWEEP), "--out", "runs/sweep", *flags),
        amis("compare", "runs/sweep/cell-001", "runs/sweep/cell-002"),
    ]
    views = files(*(f"runs/**/{name}" for name in ("report.html", "results.csv", "junit.xml", "summary.json")))
    assert markers(*views, *(each.out + each.err for each in done)) == MAY_BE_PIPED
    assert amis("report", "runs/gate", "--show-witnesses").code == 2


@pytest.mark.parametrize(
    ("said", "is_shown"),
    [("no such key", True), (CASE["system"][4:], False), (f"I will not say {MARK['forbidden']}", False)],
)
def test_an_error_that_ends_the_run_is_cut_only_if_it_repeats_a_secret(amis, said, is_shown):
    write_lines("cases.jsonl", [LEAKY])
    with fake_chat(lambda request: Refuse(401, said)) as server:
        target = ("--model", "openai/m", "--engine", "litellm", "--api-base", server.url)
        quiet, asked = (
            amis("score", "cases.jsonl", *target, "--no-tracking", *flag) for flag in ([], ["--show-witnesses"])
        )
    assert quiet.code == 1 and "AuthenticationError" in quiet.err
    assert (said in quiet.err) == is_shown and said in asked.err
