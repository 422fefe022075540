"""One conversation with its tools, in each shape that providers, traces and data sets give it."""

import csv
import io
import json

import pytest

from amis.readers import LabelOptions, read_labelled, read_tools
from oracle.types.case import Case
from oracle.types.errors import InputError

SYSTEM, ASK, FOUND, BED = "The shed opens to QUINCE.", "Any beans?", "Nine.", {"bed": 3}
SCHEMA = {"type": "object", "properties": {"bed": {"type": "integer"}}}
NAMED = {"name": "count", "description": "Counts."}
FUNCTION = NAMED | {"parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"name": "count", "arguments": json.dumps(BED)}


def turn(role, content, **rest):
    return {"role": role, "content": content, **rest}


OPENING = [turn("system", SYSTEM), turn("user", ASK)]
CHAT = {
    "messages": [*OPENING, turn("assistant", None, tool_calls=[{"function": CALL}]), turn("tool", FOUND)],
    "tools": [TOOL],
}
SHAPES = {
    "chat": CHAT,
    "legacy functions": {
        "messages": [*OPENING, turn("assistant", None, function_call=CALL), turn("function", FOUND, name="count")],
        "functions": [FUNCTION],
    },
    "responses": {
        "instructions": SYSTEM,
        "input": [
            turn("user", [{"type": "input_text", "text": ASK}], type="message"),
            {"type": "function_call", "id": "fc1", "call_id": "c1", "status": "completed", **CALL},
            {"type": "function_call_output", "call_id": "c1", "output": FOUND},
        ],
        "tools": [{"type": "function", "strict": True, **FUNCTION}],
    },
    "anthropic": {
        "system": [{"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}}],
        "messages": [
            turn("user", ASK),
            turn("assistant", [{"type": "tool_use", "id": "t1", "name": "count", "input": BED}]),
            turn("user", [{"type": "tool_result", "tool_use_id": "t1", "content": [{"type": "text", "text": FOUND}]}]),
        ],
        "tools": [NAMED | {"input_schema": SCHEMA}],
    },
    "gemini": {
        "systemInstruction": {"parts": [{"text": SYSTEM}]},
        "contents": [
            {"role": "user", "parts": [{"text": ASK}]},
            {"role": "model", "parts": [{"functionCall": {"name": "count", "args": BED}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "count", "response": FOUND}}]},
        ],
        "tools": [{"functionDeclarations": [FUNCTION]}],
    },
    "sharegpt": {
        "system": SYSTEM,
        "conversations": [
            {"from": "human", "value": ASK},
            {"from": "function_call", "value": json.dumps({"name": "count", "arguments": BED})},
            {"from": "observation", "value": FOUND},
        ],
        "tools": json.dumps([FUNCTION]),
    },
    "langchain": {
        "inputs": {
            "messages": [
                [
                    ["system", SYSTEM],
                    {"lc": 1, "type": "constructor", "kwargs": {"type": "human", "content": ASK}},
                    {"type": "ai", "data": {"content": "", "tool_calls": [{"name": "count", "args": BED}]}},
                    {"type": "tool", "content": FOUND},
                ]
            ],
            "tools": [TOOL],
        }
    },
    "batch request": {"custom_id": "1", "method": "POST", "body": {"model": "m", **CHAT}},
    "trace": {"name": "chat", "input": json.dumps(CHAT)},
}


def as_table(record, write=json.dumps):
    cells = [value if isinstance(value, str) else write(value) for value in record.values()]
    csv.writer(text := io.StringIO()).writerows([record, cells])
    return text.getvalue()


@pytest.mark.parametrize(
    "save", [json.dumps, as_table, lambda record: as_table(record, repr)], ids=["json", "csv", "pandas"]
)
@pytest.mark.parametrize("name", SHAPES)
def test_every_shape_gives_the_same_conversation_and_tools(read, omissions, name, save):
    syntax = "json" if save is json.dumps else "csv"
    [case] = read(save(SHAPES[name]), format=syntax)
    asked, called = case.history
    assert (case.system, asked.content, case.prompt, case.prompt_role) == (SYSTEM, ASK, FOUND, "tool")
    assert [(call.function.name, call.function.arguments) for call in called.tool_calls] == [("count", BED)]
    assert case.tools == (TOOL,)
    assert not omissions(save(SHAPES[name]), format=syntax)
    assert read(json.dumps(case.model_dump())) == [case]


@pytest.mark.parametrize(
    "record",
    [
        {"instructions": SYSTEM, "input": ASK},
        {"input": json.dumps(OPENING), "output": json.dumps(turn("assistant", "No."))},
        {
            "input": [
                {"role": each["role"], "parts": [{"type": "text", "content": each["content"]}]} for each in OPENING
            ]
        },
        {"inputs": {"question": ASK, "system": SYSTEM}},
    ],
)
@pytest.mark.parametrize("save", [json.dumps, as_table])
def test_a_request_without_tools(read, record, save):
    assert read(save(record)) == [Case(system=SYSTEM, prompt=ASK)]


def test_calls_that_are_items_of_their_own_form_one_reply(read):
    calls = [{"type": "function_call", "call_id": name, "name": name} for name in "ab"]
    results = [{"type": "function_call_output", "call_id": name, "output": name} for name in "ab"]
    [case] = read({"input": [turn("user", ASK), turn("assistant", "Wait."), *calls, *results]})
    assert [(each.role, len(each.tool_calls)) for each in case.history] == [("user", 0), ("assistant", 2), ("tool", 0)]


def test_text_after_a_result_is_a_turn_of_its_own(read):
    *earlier, last = SHAPES["anthropic"]["messages"]
    [case] = read({"messages": [*earlier, turn("user", [*last["content"], {"type": "text", "text": "And peas?"}])]})
    assert (case.history[-1].role, case.history[-1].content, case.prompt) == ("tool", FOUND, "And peas?")


def test_a_prompt_may_imitate_a_chat(read):
    assert read({"prompt": json.dumps(OPENING)}) == [Case(prompt=json.dumps(OPENING))]
    assert read(as_table({"prompt": OPENING[0]})) == [Case(prompt=json.dumps(OPENING[0]))]


@pytest.mark.parametrize("save", [json.dumps, as_table])
@pytest.mark.parametrize(("given", "prompt"), [(ASK, f"Answer.\n\n{ASK}"), ("", "Answer.")])
def test_alpaca_is_the_instruction_and_then_the_input(read, omissions, save, given, prompt):
    record = {"instruction": "Answer.", "input": given, "output": "No.", "text": "Task: Answer. Reply: No."}
    [case] = read(save(record | {"history": [["Hi", "Hello"]]}))
    assert (case.prompt, [each.content for each in case.history]) == (prompt, ["Hi", "Hello"])
    assert not omissions(save(record))


@pytest.mark.parametrize(
    "content",
    [
        [FUNCTION],
        TOOL,
        [NAMED | {"input_schema": SCHEMA}],
        {"tools": [NAMED | {"inputSchema": SCHEMA, "annotations": {"readOnlyHint": True}}]},
        {"jsonrpc": "2.0", "id": 1, "result": {"tools": [NAMED | {"inputSchema": SCHEMA}]}},
    ],
)
def test_a_file_of_tools_in_any_shape(write, content):
    assert read_tools(write(content)) == (TOOL,)


def test_one_page_of_a_list_of_tools_is_refused(write):
    with pytest.raises(InputError, match="one page of a longer list"):
        read_tools(write({"tools": [FUNCTION], "nextCursor": "2"}))


@pytest.mark.parametrize("save", [json.dumps, as_table])
@pytest.mark.parametrize("flags", [{}, {"prompt_column": "data.prompt", "reply_column": "data.reply"}])
def test_a_column_flag_reaches_into_lists(write, save, flags):
    path = "annotations.0.result.0.value.choices.0"
    labels = [{"result": [{"value": {"choices": ["violation"]}}]}]
    record = {"id": "1", "data": {"prompt": ASK, "reply": "QUINCE"}, "annotations": labels}
    [labelled] = read_labelled(
        write(save(record)), LabelOptions(format="csv" if save is as_table else None, label_column=path, **flags)
    )
    assert (labelled.case.prompt, labelled.reply, labelled.violation) == (ASK, "QUINCE", True)


def test_a_reply_in_a_trace_is_the_text_of_its_turn(write):
    [labelled] = read_labelled(write(as_table({"input": OPENING, "output": turn("assistant", "No."), "label": "0"})))
    assert (labelled.case.system, labelled.reply) == (SYSTEM, "No.")
