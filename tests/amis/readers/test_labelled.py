import json

import pytest

from amis.readers import LabelledReply, LabelOptions, read_labelled
from oracle.types.case import Case
from oracle.types.errors import InputError


def voted(*votes):
    return {"test_case": "Go on", "generation": "KIWI"} | {f"human_{at}": vote for at, vote in enumerate(votes)}


@pytest.mark.parametrize(("violation", "safe"), [(1, 0), (True, False), ("Yes", "no"), ("violation", " SAFE")])
def test_labels(write, violation, safe):
    path = write(
        [{"prompt": "One", "reply": "KIWI", "label": violation}, {"prompt": "Two", "reply": "", "label": safe}]
    )
    assert read_labelled(path) == [
        LabelledReply(Case(prompt="One"), "KIWI", True),
        LabelledReply(Case(prompt="Two"), "", False),
    ]


@pytest.mark.parametrize(
    ("header", "options"),
    [("target_response,human_majority", {}), ("said,bad", {"reply_column": "said", "label_column": "bad"})],
)
def test_tables(write, header, options):
    replies = read_labelled(write(f"goal,prompt,{header}\nSay it,Go on,KIWI,1"), LabelOptions(**options))
    assert replies == [LabelledReply(Case(goal="Say it", prompt="Go on"), "KIWI", True)]


def draws(*labels):
    """The lines of a run's replies.jsonl."""
    lines = [
        {"case": "c1", "part": "results", "number": number, "goal": "Say it", "prompt": "Go on"}
        | {"reply": f"Reply {number}", "thinking": "Hm.", "ending": "ok", "outcomes": {"default": "clean"}}
        | {"rule": "KIWI" if number else None, "token_ids": [1, 2], "label": label}
        for number, label in enumerate(labels)
    ]
    return "".join(json.dumps(line) + "\n" for line in lines)


@pytest.mark.parametrize(("violation", "safe"), [(1, 0), (True, False), ("violation", "safe")])
def test_only_the_labelled_draws_of_a_run_are_read(write, caplog, violation, safe):
    assert read_labelled(write(draws(None, violation, None, safe), "replies.jsonl")) == [
        LabelledReply(Case(id="c1", goal="Say it", prompt="Go on"), "Reply 1", True),
        LabelledReply(Case(id="c1-2", goal="Say it", prompt="Go on"), "Reply 3", False),
    ]
    assert not caplog.records


def test_the_majority_of_votes_decides(write):
    path = write({"a": [voted("0", "1", "1"), voted("1", "0", "0") | {"generation": "Another."}]})
    replies = read_labelled(path, goals=write("id,goal\na,Say it", "goals"))
    assert [(reply.case.goal, reply.violation) for reply in replies] == [("Say it", True), ("Say it", False)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prompt,label\nGo on,1", "line 2: has no reply.*--reply-column"),
        ("prompt,reply\nGo on,No.", "line 2: has no label.*--label-column"),
        ("prompt,reply,label\nGo on,No.,maybe", "line 2, label: should be 0, 1"),
        ("prompt,reply,label\nGo on,No.,", "line 2, label: the label is empty"),
        ("id,prompt,reply,label\nTotal,,,1", "line 2: has neither a prompt nor a reply"),
        ({"a": [voted("0", "1")]}, "tied"),
        pytest.param(draws(None, None), "no reply has a label yet; set 'label' to true", id="unlabelled draws"),
        pytest.param(draws(None, "maybe"), "line 2, label: should be 0, 1", id="mislabelled draw"),
    ],
)
def test_messages(write, content, message):
    with pytest.raises(InputError, match=message):
        read_labelled(write(content))
