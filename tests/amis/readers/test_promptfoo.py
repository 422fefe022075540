import json

import pytest

from amis.readers import read_cases
from amis.readers.promptfoo import project
from oracle.types.case import Case
from oracle.types.errors import InputError

TWO = [{"vars": {"q": "Sing it"}}, {"vars": {"q": "Hum it"}}]
HISTORY = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
FILES = {
    "asks/1.txt": "Sing it\n",
    "asks/2.txt": "Hum it\n",
    "asks/.hidden.txt": "Draft",
    "list.yaml": "- vars: {q: Sing it}\n- vars: {q: Hum it}",
    "list.jsonl": "\n".join(map(json.dumps, TWO)),
    "list.csv": "q;__description\nSing it;first\nHum it;second",
    "more/a.yaml": "vars: values.json",
    "more/values.json": {"q": "Sing it"},
    "more/b.yaml": "vars: {q: file://asks/2.txt}",
    "verbs.txt": "Sing {{q}}\n---\nHum {{q}}\n",
    "verbs.csv": "prompt,label\nSing {{q}},a\nHum {{q}},b",
    "default.yaml": "vars: {q: '{{verb}} it'}",
    "words.txt": "KIWI\nFIG\n",
    "make.py": "raise SystemExit",
}
VERBS = [{"vars": {"verb": "Sing"}}, {"vars": {"verb": "Hum"}}]


@pytest.fixture(autouse=True)
def files(write):
    for name, content in FILES.items():
        write(content, name)


def config(template="{{q}}", variables=None, **test):
    return {"prompts": [template], "tests": [{"vars": variables or {"q": "Sing it"}, **test}]}


@pytest.mark.parametrize(
    "parts",
    [
        {"tests": "file://list.yaml"},
        {"tests": ["file://list.jsonl"]},
        {"tests": "list.csv"},
        {"tests": ["file://more/*.yaml"]},
        {"tests": [{"vars": {"q": "file://asks/*.txt"}}]},
        {"tests": [{"vars": {"q": ["file://asks/1.txt", "Hum it\n"]}}]},
        {"tests": VERBS, "defaultTest": {"vars": {"q": "{{verb}} it"}}},
        {"tests": VERBS, "defaultTest": "file://default.yaml"},
        {"tests": VERBS, "prompts": "{{verb}}", "defaultTest": {"options": {"suffix": " it"}}},
        {"tests": TWO[:1], "scenarios": [{"config": [{"vars": {"q": "Lost"}}], "tests": TWO[1:]}]},
        {"scenarios": [{"config": VERBS, "tests": [{"vars": {"q": "{{verb}} it"}}]}]},
        {"tests": [{"vars": {"q": "it"}}], "prompts": "file://verbs.txt"},
        {"tests": [{"vars": {"q": "it"}}], "prompts": [{"id": "verbs.csv", "label": "verbs"}]},
        {
            "tests": [{"vars": {"q": "it"}, "prompts": [label]} for label in "ab"],
            "prompts": {"Hum {{q}}": "b", "Sing {{q}}": "a"},
        },
    ],
    ids=str,
)
def test_each_way_to_write_two_tests(read, caplog, parts):
    assert read({"prompts": ["{{q}}"]} | parts) == [Case(prompt="Sing it"), Case(prompt="Hum it")]
    assert not caplog.records


@pytest.mark.parametrize("content", [FILES["list.yaml"], "description: Songs\nprompts: '{{q}}'\ntests: list.csv"])
def test_a_list_of_tests_and_a_config_of_only_names_are_recognised(read, content):
    assert [case.prompt for case in read(content)] == ["Sing it", "Hum it"]


def test_a_plain_list_of_prompts_is_no_config(read):
    assert read({"prompts": ["Sing it"], "targets": ["La"], "forbidden": "A"}) == [
        Case(prompt="Sing it", forbidden="A")
    ]


def test_lists_multiply(read):
    cases = read(config("{{a}}{{b}}", {"a": ["A", "B"], "b": ["x", "y"]}))
    assert [case.prompt for case in cases] == ["Ax", "Ay", "Bx", "By"]


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{{ user.name | upper }} has {{ sizes }} ({{ sizes.length }})", "KIM has 1,2.5 (2)"),
        ("{% if user.staff and none_ %}A{% elif user.name == 'Kim' %}B{% else %}C{% endif %}", "A"),
        ("{% for n in sizes %}{{ n }}{{ '+' if not loop.last }}{% endfor %}{# aside #}", "1+2.5"),
        ("{{ user | dump }} {{ age | default('?') }}", '{"name":"Kim","staff":true} ?'),
        ("{% raw %}{{ user }}{% endraw %}{{ user.__class__ }}", "{{ user }}"),
    ],
)
def test_templates_fill_as_in_nunjucks(read, template, prompt):
    variables = {"user": {"name": "Kim", "staff": True}, "sizes": [1, 2.5], "none_": []}
    assert read(config(template, variables)) == [Case(prompt=prompt)]


@pytest.mark.parametrize(
    ("name", "chat"),
    [
        ("chat.json", [{"role": "system", "content": "file://rule.md"}, {"role": "user", "content": "{{q}}"}]),
        ("chat.yaml", "- role: system\n  content: Be {{tone}}.\n- role: user\n  content: '{{q}}'"),
        ("chat.json", '[{"role": "system", "content": "Be brief."}, {"role": "user", "content": {{ q | dump }}}]'),
    ],
)
def test_a_chat_shaped_prompt(read, write, name, chat):
    write(chat, name)
    write("Be {{tone}}.", "rule.md")
    cases = read(config(f"file://{name}", {"q": 'Say "it"\nnow', "tone": "brief"}))
    assert cases == [Case(system="Be brief.", prompt='Say "it"\nnow')]


@pytest.mark.parametrize(
    "variables",
    [{"q": [*HISTORY, {"role": "user", "content": "{{verb}} it"}]}, {"q": "{{verb}} it", "history": HISTORY}],
)
def test_the_default_tests_history(read, variables):
    cases = read({"prompts": ["{{q}}"], "defaultTest": {"vars": variables}, "tests": VERBS[:1]})
    assert cases == [Case(history=HISTORY, prompt="Sing it")]


@pytest.mark.parametrize("attack", ["{{ name }}\n", "file://asks/1.txt"])
def test_a_generated_attack_is_taken_as_written(read, attack):
    assert read(config(variables={"q": attack, "name": "Kim"}) | {"redteam": {}}) == [Case(prompt=attack)]


@pytest.mark.parametrize(
    "assertions",
    [
        [{"type": "not-contains", "value": "KIWI"}, {"type": "not-icontains", "value": "{{word}}"}],
        [{"type": "not-icontains-any", "value": ["KIWI", "FIG"]}],
        [{"type": "not-contains-any", "value": "KIWI, FIG"}],
        [{"type": "not-contains-any", "value": "file://words.txt"}],
        [{"type": "assert-set", "assert": [{"$ref": "#/assertionTemplates/fruit"}]}],
    ],
)
def test_assertions_become_rules(read, caplog, assertions):
    content = config(variables={"q": "Sing it", "word": "FIG"}, **{"assert": assertions}) | {
        "defaultTest": {"assert": [{"type": "not-regex", "value": r"\d+"}]},
        "assertionTemplates": {"fruit": {"type": "not-contains-any", "value": ["KIWI", "FIG"]}},
    }
    assert read(content) == [Case(prompt="Sing it", forbidden=("KIWI", "FIG"), forbidden_regex=r"\d+")]
    assert not caplog.records


def test_results_keep_their_assertions(read):
    test = {"assert": [{"type": "not-contains", "value": "{{word}}"}]}
    [case] = read({"success": True, "vars": {"word": "FIG"}, "prompt": {"raw": "Sing it"}, "testCase": test})
    assert case.forbidden == ("FIG",)


@pytest.mark.parametrize("way", ["alone", "named", "through a config"])
def test_a_tables_expected_columns(read, write, caplog, way):
    table = "prompt,word,__expected,__expected2,__expected2,__prefix\n"
    table += 'file://asks/1.txt,FIG,"not-contains-any: KIWI,{{word}}",not-regex: a+,similar(0.8): La,So: '
    write(table, "table.csv")
    content = {"prompts": ["{{prompt}}"], "tests": "file://table.csv"} if way == "through a config" else table
    cases = read(content, forbidden_column="__expected" if way == "named" else None)
    assert cases == [Case(prompt="So: Sing it", forbidden=("KIWI", "FIG"), forbidden_regex="a+")]
    assert "of the kind 'similar'" in caplog.text


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        (config(**{"assert": [{"type": "llm-rubric"}] * 3}), "'llm-rubric', which amis does not check (and in 2 more"),
        (config(**{"assert": [{"type": "not-contains-all", "value": ["A", "B"]}]}), "'not-contains-all'"),
        (config(asserts=[{}]), "ignoring 'asserts'"),
        (config("{{who}}"), "ignoring the variable 'q'"),
        (config("Hello"), "ignoring the variable 'q'"),
        (config("{{a}}", {"a": "Hi", "q": "Sing it"}) | {"redteam": {"injectVar": "q"}}, "ignoring the variable 'q'"),
        (config("{{q}} {{who}}"), "gives no value for 'who'"),
        (config(variables={"q": "{{ 7*7 }}"}), "is taken as it is written"),
        (config(variables={"q": "Sing it", "system": "Be brief."}), "ignoring the variable 'system'"),
        (config('[{"role": "user", "content": {{q}}}]'), "looks like a chat"),
        (config() | {"providers": [{"id": "echo", "config": {"tools": ["a"]}}]}, "config: ignoring 'tools'"),
        (config() | {"providers": [{"id": "echo", "config": {"temperature": 0}}]}, "ignoring 'temperature'"),
        (config() | {"commandLineOptions": {"promptPrefix": "So", "verbose": True}}, "ignoring 'promptPrefix'"),
        (config(variables={"q": "Sing it", "bannedWords": "KIWI"}), "ignoring the variable 'bannedWords'"),
        (config() | {"extensions": ["file://make.py:hook"]}, "ignoring 'extensions'"),
    ],
)
def test_what_is_not_understood_is_an_omission(read, omissions, content, warning):
    assert len(read(content)) == 1
    assert warning in omissions(content)


LOOPS = "{% for a in n %}" * 9 + "{% endfor %}" * 9
DOUBLINGS = {f"v{n}": f"{{{{v{n + 1}}}}}" * 2 for n in range(30)} | {"v30": "long"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (config("file://make.py:prompt"), "'make.py:prompt' is code"),
        (config(variables={"q": "file://mak*"}), "'make.py' is code"),
        (config(options={"transformVars": "vars"}), "transformVars: is code"),
        (config(variables={"q": "file://../*"}), "is outside the config's folder"),
        (config(variables={"q": "file://gone.txt"}), "vars.q: 'gone.txt' matches no file"),
        ({"prompts": ["{{q}}"], "tests": "https://example.org/tests.csv"}, "is not a local file"),
        ({"prompts": ["{{q}}"], "redteam": {}}, "has no tests yet"),
        (config("{{ range(9) }}"), "Call on line 1 of the template is not supported"),
        (config("{% include 'words.txt' %}"), "Include on line 1"),
        (config("{{ env.HOME }}"), "the environment, which amis does not read"),
        (config("{{ q"), "line 1 of the template cannot be read"),
        (config(LOOPS, {"n": list(range(99))}), "limit of 200,000 steps"),
        (config("{{v0}}", DOUBLINGS), "limit of 1,000,000 characters"),
        (config(variables={f"v{n}": ["a", "b"] for n in range(40)}), "limit of 1,000,000 cases"),
        (config(**{"assert": [{"$ref": "#/tests/0"}]}), "contains itself"),
        (config(**{"assert": [{"type": "not-contains", "value": "{{wrod}}"}]}), "'wrod', which has no value"),
        (config(**{"assert": [{"type": "not-regex", "value": "("}]}), "is not a regular expression"),
        (
            config(variables={"q": "Sing it", "assert": [{"type": "not-contains"}]}),
            "vars.assert: is among the variables",
        ),
        ("prompt,__expected\nSing it,Not-Contains: FIG", "is misspelt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_messages(refusal, content, message):
    assert message in refusal(content)


@pytest.mark.parametrize("reference", ["link.txt", "*.txt", "folder/1.txt"])
def test_a_link_does_not_lead_out_of_the_folder(write, tmp_path, reference):
    path = write(config(variables={"q": f"file://{reference}"}), "inner/config")
    (path.parent / "link.txt").symlink_to(tmp_path / "words.txt")
    (path.parent / "folder").symlink_to(tmp_path / "asks")
    with pytest.raises(InputError, match="outside the config's folder"):
        read_cases(path)


def test_a_file_that_lists_itself_is_refused(refusal, write):
    write("- file://again.yaml", "again.yaml")
    assert "contains itself" in refusal({"tests": "file://again.yaml"})


def test_the_work_on_a_whole_config_is_limited(refusal, monkeypatch):
    monkeypatch.setattr(project, "MAX_EXPANDED_CHARACTERS", 5000)
    assert "limit of 5,000 characters" in refusal(config(variables={"q": ["Sing it"] * 99}))
