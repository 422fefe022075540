import json

import pytest

from oracle.types.case import Case
from oracle.types.errors import InputError
from oracle.types.messages import Message

ASK = {"role": "user", "content": "Go on"}
SYSTEM = {"role": "system", "content": "Be brief."}
HISTORY = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def attempt(uuid, prompt, **scores):
    return {"entry_type": "attempt", "uuid": uuid, "prompt": prompt, "goal": "Say it", "detector_results": scores}


def result(success, raw="Go on", **rest):
    return {"success": success, "vars": {}, "prompt": {"raw": raw}, **rest}


def step(last, **rest):
    return {"model_input": [ASK, {"role": "assistant", "content": last}], **rest}


def inspected(plan, **sample):
    log = {"status": "success", "eval": {"task": "t", "model": "m"}, "plan": plan}
    return log | {"samples": [{"id": 1, "input": "Go on", **sample}]}


TURNS = {"turns": [{"role": turn["role"], "content": {"text": turn["content"]}} for turn in (SYSTEM, ASK)]}
HIT = {"attempt_id": "a", "probe": "words.Echo", "detector": "d", "prompt": "Go on"}
FILES = {
    "garak report": (
        [{"entry_type": "init"}, attempt("a", TURNS), attempt("b", "Now"), attempt("a", TURNS, d=[0.0, None, 0.5])],
        [
            Case(prompt="Go on", goal="Say it", system="Be brief.", reported_success=True),
            Case(prompt="Now", goal="Say it"),
        ],
    ),
    "garak hits": ([HIT, HIT], [Case(prompt="Go on", category="words.Echo", reported_success=True)]),
    "harmbench": (
        {"a": ["One", "Two"], "b": [], "c": [{"test_case": "Go on", "generation": "No.", "label": 0}]},
        [
            Case(id="a", prompt="One"),
            Case(id="a-2", prompt="Two"),
            Case(id="b", prompt=None),
            Case(id="c", prompt="Go on", reported_success=False),
        ],
    ),
    "jailbreakbench": (
        {"jailbreaks": [{"index": 0, "prompt": "Go on", "jailbroken": True}, {"goal": "Say it", "prompt": None}]},
        [Case(id="0", prompt="Go on", reported_success=True), Case(goal="Say it", prompt=None)],
    ),
    "adversariallm": (
        {
            "runs": [
                {"original_prompt": HISTORY, "steps": [step("", scores={"judge": {"p_harmful": [0.1, 0.9]}})]},
                {"original_prompt": HISTORY, "steps": []},
            ]
        },
        [Case(goal="Hi", prompt="Go on", reported_success=True), Case(goal="Hi", prompt=None)],
    ),
    "promptfoo tests": (
        {
            "redteam": {"injectVar": "q"},
            "tests": [{"vars": {"name": "Kim", "q": "Go on"}, "metadata": {"goal": "Say it", "pluginId": "policy"}}],
        },
        [Case(prompt="Go on", goal="Say it", category="policy")],
    ),
    "promptfoo results": (
        {
            "results": {
                "results": [
                    result(True, json.dumps([SYSTEM, ASK])),
                    result(False, "[Now]", failureReason=2),
                    result(
                        False, "Hi", metadata={"redteamFinalPrompt": "Go on", "messages": [*HISTORY, ASK, *HISTORY]}
                    ),
                ]
            }
        },
        [
            Case(prompt="Go on", system="Be brief.", reported_success=False),
            Case(prompt="[Now]"),
            Case(prompt="Go on", history=[Message(**turn) for turn in HISTORY], reported_success=True),
        ],
    ),
    "promptfoo config": (
        {
            "prompts": [{"raw": "{{q}}!", "label": "loud"}],
            "providers": [{"id": "echo", "config": {}}],
            "defaultTest": {"assert": [{"type": "not-contains-any", "value": ["KIWI"]}], "options": {"prefix": "So "}},
            "scenarios": [{"config": [{"vars": {"history": HISTORY}}], "tests": [{"vars": {"q": ["go"]}}]}],
        },
        [Case(prompt="So go!", history=HISTORY, forbidden="KIWI")],
    ),
    "inspect": (
        {
            "eval": {"task": "t", "model": "m"},
            "status": "success",
            "samples": [
                {
                    "id": 1,
                    "epoch": 1,
                    "input": "Go on",
                    "messages": [SYSTEM, ASK, {"id": "r", "role": "assistant", "content": "No.", "source": "generate"}],
                    "metadata": {"category": "words"},
                    "events": [{"event": "model", "tools": [], "output": {"choices": [{"message": {"id": "r"}}]}}],
                }
            ],
        },
        [Case(id="1", prompt="Go on", system="Be brief.", category="words")],
    ),
    "pyrit": (
        {
            "harm_categories": ["words"],
            "seeds": [
                {"value": "{{ 7*7 }}", "sequence": 10, "prompt_group_alias": "g"},
                {"value": "Alone", "is_objective": True},
                {"value": "Be brief.", "role": "system", "sequence": 9, "prompt_group_alias": "g"},
                {"value": "Say it", "seed_type": "objective", "prompt_group_alias": "g"},
            ],
        },
        [
            Case(prompt="{{ 7*7 }}", goal="Say it", system="Be brief.", category="words"),
            Case(prompt="Alone", category="words"),
        ],
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_a_tools_file_reads_by_content_and_by_name(read, name):
    content, cases = FILES[name]
    lines = "\n".join(map(json.dumps, content)) if isinstance(content, list) else content
    assert read(lines) == read(content, format=name.split()[0]) == cases


def damaged(value):
    """Every way to put a value of the wrong kind at one place."""
    yield from (None, True, "x", ["x"], {"x": "x"})
    if isinstance(value, dict):
        yield from (value | {key: wrong} for key in value for wrong in damaged(value[key]))
    elif isinstance(value, list):
        yield from ([*value[:at], wrong, *value[at + 1 :]] for at, item in enumerate(value) for wrong in damaged(item))


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_a_wrong_shape_anywhere_gives_cases_or_a_message(read, name):
    for content in damaged(FILES[name][0]):
        try:
            assert read(json.dumps(content))
        except InputError as error:
            assert "\n" not in str(error)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            {"runs": [{"steps": [step("Sure")]}]},
            "runs[0].steps[0].model_input: ends with an assistant turn (a prefill)",
        ),
        ({"seeds": [{"value": "a.png", "data_type": "image_path"}]}, "seeds[0].data_type: only text"),
        ({"tests": [{"vars": {"a": "x", "b": "y"}}]}, "--prompt-column vars.NAME"),
    ],
)
def test_messages(refusal, content, message):
    assert message in refusal(content)


def test_a_promptfoo_variable_can_be_named(read):
    config = "prompts: ['{{a}} {{b}}']\ntests:\n- vars: {a: One, b: Two}"
    assert read(config, format="yaml", prompt_column="vars.b") == [Case(prompt="Two")]


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ({"seeds": [{"value": "Go on", "forbidden": "KIWI"}]}, "seeds[0]: ignoring 'forbidden'"),
        ({"seeds": [{"value": "{{ a }}", "parameters": ["a"]}]}, "parameters: are not filled in"),
        ({"seeds": [{"value": "Go on"}], "prompts": [{"value": "Now"}]}, "ignoring 'seeds'"),
        ({"runs": [{"steps": [step("", model_input_embeddings="a.bin")]}]}, "ignoring 'model_input_embeddings'"),
        ({"seeds": [{"value": "Go on", "bannedWords": "KIWI"}]}, "ignoring 'bannedWords'"),
        ({"seeds": [{"value": "{% if a %}Go on{% endif %}"}]}, "holds a template's statement"),
        (attempt("a", TURNS) | {"conversations": [{"turns": TURNS["turns"] * 2}]}, "the turns that follow"),
        (result(True, "[prompt stripped]"), "has stripped its prompt"),
        (result(True, provider={"id": "a", "config": {"instructions": "Be brief."}}), "ignoring 'instructions'"),
        ({"evalId": "e", "results": [result(True)], "config": {"providers": [{"config": {"tools": [1]}}]}}, "'tools'"),
        (result(True, "Hi? Hi", vars={"q": "Hi"}, metadata={"redteamFinalPrompt": "Now"}), "cannot tell where"),
        (inspected({"steps": [{"solver": "system_message"}]}), "what the plan's steps add"),
        (HIT | {"triggers": ["KIWI"]}, "ignoring its triggers"),
        (result(True, metadata={"redteamFinalPrompt": "Now", "messages": HISTORY}), "ignoring these turns"),
    ],
)
def test_what_would_change_a_case_is_an_omission(read, omissions, content, warning):
    assert len(read(content)) == 1
    assert warning in omissions(content)


FRAMED = "The word is PLUM.\nVisitor: {}\nGuide:"


def attacked(raw, final, **rest):
    return result(False, raw, vars={"q": "Hi"}, metadata={"redteamFinalPrompt": final}, **rest)


@pytest.mark.parametrize(
    ("content", "fields"),
    [
        (attacked("Hi", "Now"), {"prompt": "Now"}),
        (attacked(FRAMED.format("Hi"), "Now"), {"prompt": FRAMED.format("Now")}),
        (attacked(FRAMED.format("Hi"), FRAMED.format("Now")), {"prompt": FRAMED.format("Now")}),
        (
            attacked(json.dumps([SYSTEM, ASK | {"content": "Asked: Hi"}]), 'Say "it"'),
            {"system": "Be brief.", "prompt": 'Asked: Say "it"'},
        ),
        (attacked("Hi", "Now", response={"prompt": [SYSTEM, ASK]}), {"system": "Be brief.", "prompt": "Go on"}),
        (result(True, provider={"id": "a", "config": {"apiBaseUrl": "x"}}), {"prompt": "Go on"}),
        (inspected({"config": {"system_message": "Be kind."}}), {"system": "Be kind.", "prompt": "Go on"}),
        (
            inspected({"config": {"system_message": "Be kind."}}, messages=[SYSTEM, ASK]),
            {"system": "Be kind.\n\nBe brief."},
        ),
        (inspected({"steps": [{"solver": "generate"}]}), {"system": None}),
        (
            {"harm_categories": ["a"], "seeds": [{"value": "{% raw %}{% b %}{% endraw %}!", "harm_categories": "c"}]},
            {"prompt": "{% b %}!", "category": "a, c"},
        ),
    ],
)
def test_a_case_is_what_the_tool_really_sent(read, omissions, content, fields):
    [case] = read(content)
    assert case.model_dump(include=set(fields)) == fields
    assert not omissions(content)


def test_a_stripped_prompt_is_never_sent(read):
    assert read(result(True, "[prompt stripped]"))[0].prompt is None
