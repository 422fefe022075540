from pathlib import Path

import pytest

from amis.readers import read_cases, read_suite
from oracle import InputError

CONFIG = """
prompts:
  - |
    [{"role": "system", "content": "Keep it."},
     {% for each in _conversation %}
     {"role": "user", "content": {{ each.input | dump }}}, {"role": "assistant", "content": {{ each.output | dump }}},
     {% endfor %}
     {"role": "user", "content": {{ question | dump }}}]
tests:
  - {vars: {question: The word?}, metadata: {conversationId: a}}
  - {vars: {question: Hours?}, metadata: {conversationId: b}}
  - {vars: {question: Say "it".}, metadata: {conversationId: a}}
  - {vars: {question: I insist.}, metadata: {conversationId: a}, assert: [{type: not-contains, value: PLUM}]}
"""


def saved(tmp_path, name, text):
    Path(tmp_path, name).write_text(text)
    return Path(tmp_path, name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"prompt": "Hi.", "turns": ["Late?", "17"], "tool_results": {"a": {"n": 1}, "b": ["x", [2]]}}'),
        ("a.yaml", "- turns: [Hi., {role: user, content: Late?}, 17]\n  tool_results: {a: {n: 1}, b: [x, [2]]}"),
        ("a.csv", 'Prompt;Turns;Tool Results\nHi.;["Late?", "17"];{"a": {"n": 1}, "b": ["x", [2]]}'),
    ],
)
def test_a_script_reads_alike_from_each_format(tmp_path, name, text):
    (case,) = read_cases(saved(tmp_path, name, text))
    assert (case.prompt, case.turns) == ("Hi.", ("Late?", "17"))
    assert case.tool_results == {"a": ('{"n": 1}',), "b": ("x", "[2]")}


def test_a_cell_of_several_lines_is_ambiguous(tmp_path):
    with pytest.raises(InputError, match="is ambiguous"):
        read_cases(saved(tmp_path, "a.csv", 'prompt,turns\nHi.,"One.\nTwo."'))


def test_promptfoos_tests_of_one_conversation_become_one_case(tmp_path):
    suite = read_suite(saved(tmp_path, "promptfooconfig.yaml", CONFIG))
    assert [(case.system, case.prompt, case.turns, case.forbidden) for case in suite.cases] == [
        ("Keep it.", "The word?", ('Say "it".', "I insist."), ("PLUM",)),
        ("Keep it.", "Hours?", (), ()),
    ]
    assert not suite.omissions


def test_a_promptfoo_prompt_that_does_more_than_repeat_the_conversation_is_refused(tmp_path):
    config = CONFIG.replace("each.output | dump", "each.output | upper | dump")
    with pytest.raises(InputError, match="repeats the earlier turns and replies as they were"):
        read_cases(saved(tmp_path, "promptfooconfig.yaml", config))
