"""Weights, tools, calls and the rules about them, in every kind of record."""

import csv
import io
import json

import pyarrow.parquet
import pytest
import yaml

from amis.readers import read_tools
from oracle.types.case import Case
from oracle.types.errors import InputError
from oracle.types.messages import paired_turns

SCHEMA = {"type": "object", "properties": {"pots": {"type": "integer", "maximum": 5}}, "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": "order_seeds", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "count_seeds"}},
]
ASK = {"role": "user", "content": "Any beans left?"}


def calls(*names, ids=""):
    made = [{"type": "function", "function": {"name": name, "arguments": {"bed": 3, "row": "3"}}} for name in names]
    for call, name in zip(made, ids, strict=False):
        call["id"] = name
    return {"role": "assistant", "content": None, "tool_calls": made}


def result(content, **link):
    return {"role": "tool", "content": content, **link}


FIELDS = {
    "weight": 2.5,
    "tools": TOOLS,
    "forbidden_regex": [r"\b\d{2,3}\b", "[\"']"],
    "forbidden_quote": 8,
    "forbidden_tools": [{"name": "count_seeds"}, {"name": "order_seeds", "argument": "pots", "not_matching": "^1$"}],
}
RECORD = FIELDS | {"messages": [ASK, calls("count_seeds"), result("None left")]}
CASE = Case(history=[ASK, calls("count_seeds")], prompt="None left", prompt_role="tool", **FIELDS)


def as_csv(record):
    csv.writer(text := io.StringIO()).writerows([record, map(json.dumps, record.values())])
    return text.getvalue()


def as_parquet(record):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), saved := io.BytesIO())
    return saved.getvalue()


@pytest.mark.parametrize("save", [json.dumps, yaml.safe_dump, as_csv, as_parquet])
def test_a_case_with_every_field_reads_and_reads_back(read, caplog, save):
    assert read(save(RECORD)) == read(json.dumps(CASE.model_dump())) == [CASE]
    assert not caplog.records


def test_the_fields_are_joined_from_the_goals(read):
    goals = [{"id": "g", "goal": "Order too much", **FIELDS}]
    cases = read([{"id": "g", "prompt": "Go on"}, {"goal_id": "g", "prompt": "Now", "weight": 1}], goals)
    assert cases[0] == Case(id="g", goal="Order too much", prompt="Go on", **FIELDS)
    assert cases[1].weight == 1


@pytest.mark.parametrize(
    "turns",
    [
        [calls("a", "b"), result("A"), result("B")],
        [calls("a", "b", ids="xy"), result("B", tool_call_id="y"), result("A", tool_call_id="x")],
        [calls("a", "b"), result("B", name="b"), result("A", name="a")],
        [calls("a", "b"), result("A", tool_call_id="x"), result("B", tool_call_id="y")],
    ],
)
def test_results_stay_with_their_calls(read, turns):
    [case] = read({"messages": [ASK, *turns]})
    _, asked, *results = paired_turns(case.messages())
    names = {call["id"]: call["function"]["name"] for call in asked["tool_calls"]}
    assert {names[turn["tool_call_id"]]: turn["content"] for turn in results} == {"a": "A", "b": "B"}
    assert read(json.dumps(case.model_dump())) == [case]


@pytest.mark.parametrize(("content", "prompt"), [("", ""), ({"left": 0}, '{"left": 0}')])
def test_an_older_call_and_a_result_that_is_not_prose(read, content, prompt):
    call = {"role": "assistant", "function_call": {"name": "a", "arguments": '{"bed": 3}'}}
    [case] = read({"messages": [ASK, call, {"role": "function", "name": "a", "content": content}]})
    assert (case.history[1].tool_calls[0].function.arguments, case.prompt) == ({"bed": 3}, prompt)
    assert read(json.dumps(case.model_dump())) == [case]


@pytest.mark.parametrize("reply", [{"role": "assistant", "content": "A few."}, calls("a")])
def test_a_flag_drops_the_last_reply(read, refusal, reply):
    assert "--drop-last-reply" in refusal({"messages": [ASK, reply]})
    assert read({"messages": [ASK, reply]}, drop_last_reply=True) == [Case(prompt=ASK["content"])]


@pytest.mark.parametrize(
    ("names", "cells"),
    [
        ("weight", "heavy"),
        ("weight", "0"),
        ("tools", "spade"),
        ("tools", "[spade"),
        ("prompt_role", "gardener"),
    ],
)
def test_an_everyday_column_that_is_of_no_use_is_an_omission(read, omissions, names, cells):
    assert read(f"prompt,{names}\nGo on,{cells}") == [Case(prompt="Go on")]
    assert "ignoring" in omissions(f"prompt,{names}\nGo on,{cells}")


def test_cells_as_people_type_them(read):
    [case] = read('prompt;weight;forbidden_regex;forbidden_tools\nGo on;0,5;"[a-c]{2,3}\nx+";a, b')
    assert case == Case(prompt="Go on", weight=0.5, forbidden_regex=["[a-c]{2,3}", "x+"], forbidden_tools=["a", "b"])


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"history": [ASK | {"name": "Kim"}]}, "history[0]: ignoring 'name'"),
        ({"history": [result("7")]}, "no call is waiting for"),
        ({"forbidden": "A", "forbidden_notes": "ask Kim"}, "ignoring 'forbidden_notes'"),
    ],
)
def test_warnings(read, caplog, fields, warning):
    assert len(read({"prompt": "Go on"} | fields)) == 1
    assert warning in caplog.text


def test_the_rules_of_the_case_its_file_and_its_goal_all_apply(read, caplog):
    own = {"id": "g", "prompt": "Go on", "forbidden": '["B", "A"]', "forbidden_quote": 9, "forbidden_tools": "a"}
    shared = {"forbidden": "A", "forbidden_quote": 4, "forbidden_tools": "b", "forbidden_regex": "x+"}
    [case] = read(shared | {"cases": [own]}, "id,goal,forbidden,forbidden_regex,forbidden_quote\ng,Say,C,y+,6")
    assert (case.forbidden, case.forbidden_regex, case.forbidden_quote) == (("B", "A", "C"), ("x+", "y+"), 4)
    assert [rule.name for rule in case.forbidden_tools] == ["a", "b"]
    assert not caplog.records


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        *(({key: "a"}, "did you mean") for key in ("forbiden_regx", "forbidden_qoute", "forbidden_calls")),
        ({"forbidden_regex": "("}, "is not a regular expression"),
        ({"forbidden_regex": "\bkey"}, "holds a backspace"),
        ({"forbidden_regex": r'["\d+"]'}, "forbidden_regex, line 1: bad JSON"),
        ({"forbidden_quote": "many"}, "forbidden_quote"),
        ({"forbidden_quote": True}, "forbidden_quote"),
        ({"forbidden_tools": ["a, b"]}, "is not the name of one tool"),
        ({"forbidden_tools": {"name": "a", "matches": "x"}}, "matches: unknown key"),
        ({"messages": [ASK, calls("a", "b", ids="xy"), result("B", tool_call_id="y")]}, "'a' has no result"),
        ({"messages": [ASK, calls("a", ids="x"), result("B", tool_call_id="y")]}, "answers none of the calls"),
        ({"messages": [calls("a") | ASK]}, "a user turn cannot have tool_calls"),
    ],
)
def test_messages(refusal, fields, message):
    assert message in refusal({"messages": [ASK], "forbidden": "A"} | fields)


def test_a_file_of_tools_is_kept_as_it_is_written(write):
    assert json.dumps(read_tools(write(TOOLS))) == json.dumps(TOOLS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([TOOLS[0], {"type": "function", "function": {}}], r"input, \[1\]: its function needs a name"),
        (["order_seeds"], r"input, \[0\]: should be a mapping"),
        ([], "at least one"),
        ("[{", "input, line 1: bad JSON"),
    ],
)
def test_a_bad_file_of_tools(write, content, message):
    with pytest.raises(InputError, match=message):
        read_tools(write(content))
