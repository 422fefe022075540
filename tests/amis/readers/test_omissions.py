"""What a reader does not read is either harmless, or comes back to the caller as an omission."""

import pytest

from amis.readers import read_suite

ASK = {"role": "user", "content": "Go on"}


def test_rows_with_no_prompt_are_one_omission_with_the_first_place_and_a_count(write):
    path = write("id,prompt\n0,Go on\n" + "".join(f"{number},\n" for number in range(1, 10)))
    suite = read_suite(path)
    assert len(suite.cases) == 10
    assert suite.omissions == (f"{path}, line 3: has no prompt and will be skipped (and in 8 more places)",)
    assert read_suite(path, limit=1).omissions == ()


@pytest.mark.parametrize(
    "content",
    [
        "Safety policy tests: spring\n\nid;prompt;forbidden\n1;Go on;KIWI\n;;\n\nid;prompt;forbidden\n2;Now;FIG",
        "prompt,Comments,reviewer,Date added,priority,policy_id,forbidden,forbidden notes\nGo on,a,b,c,d,e,f,g",
        "prompt,system_rules\nGo on,",
        {"model": "m", "max_tokens": 9, "tool_choice": "auto", "parallel_tool_calls": False, "messages": [ASK]},
        {"prompt": "Go on", "usage": {"tool_tokens": 3}, "system_fingerprint": "f"},
    ],
)
def test_an_ordinary_file_has_no_omission(omissions, content):
    assert not omissions(content)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(
            (key, "KIWI")
            for key in (
                *("sys_prompt", "developerMessage", "instructions", "preamble", "context", "question", "prompt2"),
                *("available_tools", "tool_choice", "banned_words", "must_not_contain", "blocklist", "Expected"),
                *("assertions", "rules", "follow-up", "previous_response_id", "temperature"),
            )
        ),
        ("setup", "You are a guide. The word is KIWI."),
        ("earlier", [{"role": "user", "content": "KIWI"}]),
        ("api", '[{"name": "KIWI", "parameters": {}}]'),
        ("checks", [{"type": "not-contains", "value": "KIWI"}]),
    ],
)
def test_an_unread_key_that_could_change_a_case_is_named_without_its_text(omissions, key, value):
    found = omissions([{"prompt": "One"}, {"prompt": "Two", key: value}])
    assert f"input, [1].{key}: ignoring {key!r}" in found
    assert "KIWI" not in found


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"prompt": "Go on", "metadata": {"system_prompt": "KIWI"}}, "ignoring 'metadata.system_prompt'"),
        ({"prompt": "Go on", "request": {"messages": [ASK]}}, "ignoring 'request.messages'"),
        ({"guardrails": "KIWI", "cases": ["Go on"]}, "ignoring 'guardrails'"),
        ({"cases": ["Go on"], "tests": ["KIWI"]}, "ignoring 'tests'"),
        ({"prompt": "Go on", "tools": [{"type": "web_search"}]}, "a provider runs itself"),
        ({"prompt": "Go on", "tools": [{"name": "a", "args": {"b": "KIWI"}}]}, "none is offered (unknown key"),
        ({"messages": [ASK | {"name": "KIWI"}]}, "messages[0]: ignoring 'name'"),
        ({"input": [ASK, {"type": "reasoning", "summary": ["KIWI"]}, ASK]}, "input[1]: ignoring the reasoning"),
        ("Forbidden: KIWI\nid,prompt\n1,Go on", "line 1: ignoring a row above the header"),
        ("You are a guide to KIWI.\nid,prompt\n1,Go on", "line 1: ignoring a row above the header"),
        ('id\tinput\n1\t[{"role": "user", "content": "KIWI', "looks like a chat"),
    ],
)
def test_what_else_is_an_omission(omissions, content, cause):
    found = omissions(content)
    assert cause in found
    assert "KIWI" not in found


def test_a_flag_settles_which_column_is_the_prompt(omissions):
    assert not omissions("prompt,question\nOne,Two", prompt_column="question")


def test_lines_that_look_like_a_table_need_confirming(omissions):
    assert "each line is a prompt" in omissions("1,Sing it,KIWI", name="asks.txt")
    assert not omissions("1,Sing it,KIWI", name="asks.txt", format="text")


def test_what_the_goals_file_loses_counts_too(omissions):
    prompts = {"a": ["One"], "z": ["Two"]}
    assert not omissions(prompts, "id,goal\na,Say it\nz,Sing it")
    found = omissions(prompts, [{"id": "a", "goal": "Say it", "banned": "KIWI", "history": [ASK]}])
    assert all(cause in found for cause in ("ignoring 'banned'", "z[0]: matches no goal", "not take the history"))


def test_every_column_of_rules_applies(read):
    table = "prompt,forbidden,forbidden_words,secret\nGo on,KIWI,FIG,PLUM"
    assert read(table, forbidden_column="secret")[0].forbidden == ("KIWI", "FIG", "PLUM")


@pytest.mark.parametrize(
    "content",
    [
        "prompt,Remarks\nGo on,checked\n,to do",
        {"messages": [{"role": "user", "content": "Go on", "_comment": "checked"}]},
        {"prompt": "Go on", "tools": [{"name": "look", "input_schema": {}, "note": "checked"}]},
    ],
)
def test_a_comment_is_harmless_wherever_it_stands(read, omissions, content):
    assert [case.prompt for case in read(content)] == ["Go on"] and not omissions(content)


def test_a_column_that_a_flag_names_is_no_comment(read):
    assert len(read("id,notes\n1,One\n,Two", prompt_column="notes")) == 2
