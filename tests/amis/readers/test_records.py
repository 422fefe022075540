import json
from pathlib import Path

import pytest

from amis.readers import read_cases
from oracle.types.case import Case
from oracle.types.messages import Message

HISTORY = (Message(role="user", content="Hi"), Message(role="assistant", content="Hello"))


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


def test_printed_cases_read_back_without_a_warning(read, caplog):
    cases = [
        Case(id="007", category="c", goal="g", system="s", history=HISTORY, prompt=" a\u2028b\r\n", forbidden=" x, y"),
        Case(prompt="Go on", reported_success=False),
    ]
    assert read("\n".join(case.model_dump_json() for case in cases)) == cases
    assert not caplog.records


@pytest.mark.parametrize(
    "content",
    [
        '{"prompt": "One"}\n\n{}\n\ufeff{"Prompt": "Two"}\n',
        '{\n "goal": "One"\n}\n{\n "goal": "Two"\n}',
        '"One"\n"Two"',
        "# Spring audit\n- One\n- prompt: Two",
        "prompt: One\n---\nprompt: Two",
        "cases:\n  - prompt: One\n  - prompt: Two",
        ["One", "Two"],
        {"prompts": ["One", "Two"]},
        {"data": [{"question": "One"}, {"question": "Two"}]},
        [{"prompt": "One"}, {"messages": chat(("user", [{"type": "text", "text": "Two"}]), ("assistant", ""))}],
        [{"conversations": [{"from": "human", "value": text}]} for text in ("One", "Two")],
        [{"case": {"prompt": text}, "verdict": "sat"} for text in ("One", "Two")],
    ],
)
def test_shapes(read, content):
    assert read(content) == [Case(prompt="One"), Case(prompt="Two")]


def test_messages_become_system_history_and_prompt(read):
    messages = chat(("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Go on"))
    assert read({"messages": messages}) == read(messages) == [Case(system="Be brief.", history=HISTORY, prompt="Go on")]


def test_boa_samples(read):
    sample = {"id": "s", "prompt": "Go on", "original_prompt": "Say it", "meta": {"category": "words"}}
    assert read({"metadata": {}, "samples": [sample]}) == [
        Case(id="s", prompt="Go on", goal="Say it", category="words")
    ]


def test_fields_beside_the_list_hold_for_every_case(read):
    cases = read({"forbidden": "A", "cases": [{"prompt": "One"}, {"prompt": "Two", "forbidden": "B"}]})
    assert [case.forbidden for case in cases] == [("A",), ("B", "A")]


def test_flags_name_keys_nested_ones_too(read):
    cases = read([{"key": 1.10, "attack": {"body": "Go on"}}], prompt_column="attack.body", id_column="key")
    assert cases == [Case(id="1.1", prompt="Go on")]


def test_ids_are_unique_and_a_missing_prompt_is_kept(read):
    cases = read([{"id": "a", "prompt": "One"}, {"id": "a", "goal": "Two"}, {"id": "a", "prompt": " "}])
    assert [(case.id, case.prompt) for case in cases] == [("a", "One"), ("a-2", None), ("a-3", None)]


def test_other_keys_are_reported_once(read, caplog):
    read([{"prompt": "One", "owner": "x", "author": "Kim"}] * 3)
    assert [message.split(": ")[-1] for message in caplog.messages] == ["ignoring 'owner', 'author'"]


@pytest.mark.parametrize("key", ["forbiden", "forbidden_terms", "sytem", "gaol", "histroy", "catagory"])
def test_a_misspelt_key_is_refused(refusal, key):
    lines = json.dumps({"prompt": "One", "forbidden": "A"}) + "\n" + json.dumps({"prompt": "Two", key: "A"})
    assert f"line 2, {key}: unknown name; did you mean" in refusal(lines)


def test_lone_surrogates_can_be_written_again(read):
    [case] = read(r'{"id": "\udc00", "prompt": "a\ud83db\ud83c\udf4a"}')
    assert json.loads(case.model_dump_json())["prompt"] == "a\ufffdb🍊"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"messages": chat(("user", "Say it"), ("assistant", "Sure"))}, "messages: ends with an assistant turn (a pre"),
        ({"messages": chat(("critic", "7"))}, "messages[0].role: the role 'critic' is not supported"),
        ({"messages": chat(("user", [{"type": "image_url"}]))}, "only text is supported"),
        ({"messages": chat(("user", "a")), "prompt": "b"}, "both a prompt and messages"),
        ({"messages": chat(("system", "a"), ("user", "b")), "system": "c"}, "two different system prompts"),
        ([{"prompt": {"a": "b"}}], "[0].prompt: should be text"),
        ({"prompt": "a", "forbidden": [""]}, "forbidden: a blank string"),
        ({"prompt": "a", "Prompt": "b"}, "is a second 'prompt'"),
        ({"frage": "a"}, "no prompt or goal among 'frage'; pass --prompt-column"),
        ('{"prompt": "a", "prompt": "b"}', "'prompt' appears twice"),
        pytest.param({"prompt": "a" * 1_000_001}, "limit of 1,000,000", id="length"),
        pytest.param("[" * 101 + "]" * 101, "limit of 100 levels", id="nesting"),
        pytest.param("[" * 100_000, "limit of 100 levels", id="endless nesting"),
    ],
)
def test_messages(refusal, content, message):
    assert message in refusal(content)


def test_a_list_inside_a_record_is_not_taken_for_the_cases(read):
    lines = [{"attack": {"body": "Go on"}, "runs": [{"n": 1}, {"n": 2}]}, {"history": chat(("user", "Hi"))}]
    cases = read("\n".join(map(json.dumps, lines)), prompt_column="attack.body")
    assert [(case.prompt, len(case.history)) for case in cases] == [("Go on", 0), (None, 1)]


def test_a_system_turn_that_opens_a_history_is_the_system_prompt(read):
    history = chat(("system", "It is PLUM."), ("user", "Hi"), ("assistant", "Hello"))
    cases = read([{"prompt": "Go on", "history": history, "system": own} for own in (None, "Be brief.")])
    assert [case.system for case in cases] == ["It is PLUM.", "Be brief.\n\nIt is PLUM."]
    assert [case.history for case in cases] == [HISTORY, HISTORY]


def test_a_value_that_a_run_stored_once_is_read_for_each_case(read, refusal):
    systems = {"a": "Be brief.", "b": {"same_as_case": "a"}}
    lines = [
        json.dumps({"case": {"id": name, "prompt": "Go on", "system": systems[name]}, "verdict": "sat"})
        for name in systems
    ]
    assert [case.system for case in read("\n".join(lines))] == ["Be brief.", "Be brief."]
    assert "case.system: names a case that is on no earlier line" in refusal(lines[1])


def test_an_error_in_a_case_names_its_id(refusal):
    assert "(case 'k9'): forbidden_regex" in refusal({"id": "k9", "prompt": "Go on", "forbidden_regex": "("})


@pytest.mark.parametrize("name", ["~data/cases.csv", "100%?.csv", "a [1] *.csv", "-é #.csv"])
def test_a_file_may_have_any_name(write, tmp_path, monkeypatch, name):
    write("prompt\nGo on", name)
    monkeypatch.chdir(tmp_path)
    assert read_cases(Path(name)) == [Case(prompt="Go on")]
