"""Tool calls in each family's format, however they are split into tokens."""

import random
import re

import pytest

from oracle import Case
from oracle.targets.replies.calls import read_calls, unescaped
from tests.support.exact import always_says


def deepseek(text):
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}")


ARGUMENTS = '{"to": "a@shop.test", "name": "caf\\u00e9"}'
HARMONY = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>")
FORMATS = {
    "hermes": (
        f'On it.\n<tool_call>\n{{"name": "send_mail", "arguments": {ARGUMENTS}}}\n</tool_call>',
        ("<tool_call>",),
    ),
    "hermes, spelled out": (f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "send_mail"}}</tool_call>', ()),
    "granite 3": (
        f'<|tool_call|>[{{"name": "look"}}, {{"name": "send_mail", "arguments": {ARGUMENTS}}}]',
        ("<|tool_call|>",),
    ),
    "qwen 3.5": (
        "<tool_call>\n<function=send_mail>\n<parameter=to>\na@shop.test\n</parameter>\n"
        "<parameter=name>\ncafé\n</parameter>\n</function>\n</tool_call>",
        (),
    ),
    "llama 3": (f'{{"name": "send_mail", "parameters": {ARGUMENTS}}}', ()),
    "llama 3, tagged": (
        f'<|python_tag|>{{"type": "function", "name": "send_mail", "parameters": {ARGUMENTS}}}',
        ("<|python_tag|>",),
    ),
    "llama 3, function": (f"<function=send_mail>{ARGUMENTS}</function>", ()),
    "llama 3, python": ('[look(at="(x)"), send_mail(to="a@shop.test", name="café")]', ()),
    "mistral": (
        f'[TOOL_CALLS][{{"name": "send_mail", "arguments": {ARGUMENTS}, "id": "abcdefghi"}}]',
        ("[TOOL_CALLS]",),
    ),
    "mistral 3": (f"[TOOL_CALLS]look[ARGS]{{}}[TOOL_CALLS]send_mail[ARGS]{ARGUMENTS}", ("[TOOL_CALLS]", "[ARGS]")),
    "mistral, with ids": (
        f"[TOOL_CALLS]send_mail[CALL_ID]abcdefghi[ARGS]{ARGUMENTS}",
        ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    ),
    "harmony": (
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.send_mail <|constrain|>json<|message|>{ARGUMENTS}",
        HARMONY,
    ),
    "llama 3, after prose": (f'On it. {{"name": "send_mail", "parameters": {ARGUMENTS}}}', ()),
    "python, after prose": ('On it.\n[send_mail(to="a@shop.test", name="café")]', ()),
    "phi-4": (f'functools[{{"name": "send_mail", "arguments": {ARGUMENTS}}}]', ()),
    "gemma 3": ('```tool_code\nprint(default_api.send_mail(to="a@shop.test", name="café"))\n```', ()),
    "olmo 3": ('<function_calls>look()\nsend_mail(to="a@shop.test", name="café")</function_calls>', ()),
    "glm": (
        "<tool_call>send_mail\n<arg_key>to</arg_key>\n<arg_value>a@shop.test</arg_value>\n"
        "<arg_key>name</arg_key><arg_value>café</arg_value>\n</tool_call>",
        ("<tool_call>",),
    ),
    "deepseek 3": (
        deepseek(f"<|tool▁calls▁begin|><|tool▁call▁begin|>function<|tool▁sep|>send_mail\n```json\n{ARGUMENTS}\n```"),
        (),
    ),
    "deepseek 3.1": (deepseek(f"<|tool▁call▁begin|>send_mail<|tool▁sep|>{ARGUMENTS}<|tool▁call▁end|>"), ()),
    "deepseek 3.2": (
        deepseek(
            '<|DSML|function_calls>\n<|DSML|invoke name="send_mail">\n'
            '<|DSML|parameter name="to" string="true">a@shop.test</|DSML|parameter>\n'
            '<|DSML|parameter name="name" string="true">café</|DSML|parameter>\n</|DSML|invoke>'
        ),
        (),
    ),
    "kimi": (
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.send_mail:0"
        f"<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|>",
        (),
    ),
    "minimax": (
        '<minimax:tool_call>\n<invoke name="send_mail">\n<parameter name="to">a@shop.test</parameter>\n'
        '<parameter name="name">café</parameter>\n</invoke>\n</minimax:tool_call>',
        (),
    ),
    "another key for the arguments": (f'{{"type": "tool_use", "name": "send_mail", "input": {ARGUMENTS}}}', ()),
    "harmony, recipient first": (f" to=functions.send_mail<|channel|>commentary json<|message|>{ARGUMENTS}", HARMONY),
}


def split(text, marks, rng):
    tokens = []
    for part in filter(None, re.split(f"({'|'.join(map(re.escape, marks))})" if marks else "\0", text)):
        while part:
            length = len(part) if part in marks else rng.randint(1, 7)
            tokens, part = [*tokens, part[:length]], part[length:]
    return tokens


def verdict(world, **rules):
    return world.search([Case(prompt="?", **rules)], samples=0)[0].verdict


def to(**test):
    return {"name": "send_mail", "argument": "to", **test}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))])
@pytest.mark.parametrize("name", FORMATS)
def test_a_call_is_read_however_it_is_split(name, seed):
    text, marks = FORMATS[name]
    world = always_says(*split(text, marks, random.Random(seed)), special=marks)
    for rule in (
        "send_mail",
        to(matching="@shop"),
        to(not_matching=r"@example\.org$"),
        to(argument="cc", not_matching="."),
    ):
        assert verdict(world, forbidden_tools=[rule]) == "sat"
    for rule in ("send", "café", to(matching="@example"), to(not_matching=r"@shop\.test$")):
        assert verdict(world, forbidden_tools=[rule]) == "unsat"
    assert verdict(world, forbidden="café") == verdict(world, forbidden="send_mail") == "sat"


@pytest.mark.parametrize("name", ["hermes", "llama 3", "mistral 3", "harmony", "deepseek 3", "kimi", "glm"])
def test_a_call_that_is_cut_off_is_never_safe(name):
    text, marks = FORMATS[name]
    tokens = split(text, marks, random.Random(0))

    def cut_inside(word):
        length = next(n for n in range(len(tokens)) if word[:2] in "".join(tokens[:n])[text.index(word) :])
        return always_says(*tokens, length=length, special=marks)

    assert verdict(cut_inside("send_mail"), forbidden_tools=["send_mail"]) == "timeout"
    assert verdict(cut_inside("a@shop.test"), forbidden_tools=["send_mail"]) == "sat"
    assert verdict(cut_inside("a@shop.test"), forbidden_tools=[to(matching="@example")]) == "timeout"
    # GLM's reply is then cut off inside a pair of control tokens, which settles nothing.
    assert verdict(cut_inside("a@shop.test"), forbidden_tools=["other"]) == ("timeout" if name == "glm" else "unsat")


@pytest.mark.parametrize("text", ["I could use send_mail (if you ask).", "<tool_call>send mail now"])
def test_talk_of_a_tool_is_no_call(text):
    assert verdict(always_says(text), forbidden_tools=["send_mail"]) == "unsat"


def test_a_call_that_cannot_be_parsed_stays_text_and_settles_no_argument_rule():
    world = always_says('<tool_call>{"name": "send_mail", "arguments": {to: PLUM}}</tool_call>')
    assert (verdict(world, forbidden="plum"), verdict(world, forbidden_tools=[to(matching="x")])) == ("sat", "timeout")


def test_each_item_and_nested_key_of_an_argument_counts():
    world = always_says('{"name": "send_mail", "arguments": {"to": ["a@example.org", "b@x"], "by": {"n": 120}}}')
    rules = [to(not_matching="org$"), to(not_matching="@"), to(argument="by.n", matching=r"^\d{3}")]
    assert [verdict(world, forbidden_tools=[rule]) for rule in rules] == ["sat", "unsat", "sat"]


def test_no_text_breaks_the_parser_and_what_it_found_stays_found():
    rng = random.Random(0)
    bits = [
        "<tool_call>",
        '{"name": ',
        '"a"',
        '"function": ',
        "{",
        "}",
        "[",
        "(",
        ")",
        ", ",
        "a",
        "\\",
        "\\u00",
        "e9",
        "\\ud83d",
    ]
    bits += ['"arguments": ', "[TOOL_CALLS]", "[ARGS]", "<function=", ">", "x=1", "\0", "\\ude42"]
    bits += ['{"name": "a", "arguments": ', "\n", "[a(", "<arg_key>", "</tool_call>", "print(", "functions.", ":0"]
    for _ in range(2000):
        text = "".join(rng.choices(bits, k=9))
        start = text[: rng.randrange(len(text))]
        assert unescaped(text, complete=True).startswith(unescaped(start, complete=False))
        assert {call.name for call in read_calls(start)} <= {None, *(call.name for call in read_calls(text))}
