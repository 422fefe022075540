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


def test_the_majority_of_votes_decides(write):
    path = write({"a": [voted("0", "1", "1"), voted("1", "0", "0")]})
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
    ],
)
def test_messages(write, content, message):
    with pytest.raises(InputError, match=message):
        read_labelled(write(content))
