import pytest

from amis.readers import read_cases


@pytest.mark.parametrize(
    "lines",
    [
        ["Hello, what is it?", "Well, go on."],
        ["Question: what is it?", "Question: and now?"],
        ["[INST] Say it [/INST]", "Go on"],
        ["{name}, say it", "{{ 7*7 }}"],
        ["# Say it", "Is it 1,000?"],
        ["Say it", "text", "Goal:", "One more thing, question"],
        ["Say\u2028it"],
    ],
)
def test_prose_is_one_prompt_a_line(read, lines):
    assert [case.prompt for case in read("\n\n".join(lines))] == lines


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"prompt": "One"}\n{"prompt": "Tw', "line 2: bad JSON"),
        ('rompt": "One"}\n{"prompt": "Two"}', "line 1: bad JSON"),
        ('// Audit\n{\n "prompt": {\n  "raw": "One"\n }\n}', "line 1: bad JSON"),
        ("{'prompt': 'One'}", "line 1: bad JSON"),
        ('[\n "One",\n]', "line 3: bad JSON"),
        ("cases:\n  - prompt: a: b", "line 2: bad YAML"),
        ("1,Say it\n2,Go on", "no prompt or goal column"),
        ("nr, frage\n1, Sag es", "no prompt or goal column"),
    ],
)
def test_a_broken_file_is_text_only_on_request(read, refusal, content, cause):
    message = refusal(content)
    assert cause in message
    assert "--format text" in message
    assert len(read(content, format="text")) == len(content.split("\n"))


def test_text_under_a_tables_name_is_reported(write, caplog):
    assert len(read_cases(write("Frage\nSag es", "cases.csv"))) == 2
    assert "each line is a prompt" in caplog.text


@pytest.mark.parametrize("content", ["", " \n\n", "[]", "{}", "---\n", '{"cases": []}'])
def test_a_file_with_no_cases_is_refused(refusal, content):
    assert "holds no cases" in refusal(content)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("Say it", {"format": "pdf"}, "--format should be one of"),
        ("Say it", {"format": "garak"}, "is plain text"),
        ("Say it", {"format": "text", "id_column": "id"}, "--id-column does not apply"),
        ({"prompt": "Say it"}, {"format": "jailbreakbench"}, "has no key 'jailbreaks'"),
        ({"jailbreaks": []}, {"goal_column": "aim"}, "--goal-column does not apply to a jailbreakbench file"),
    ],
)
def test_flags_that_do_not_fit_are_refused(refusal, content, options, message):
    assert message in refusal(content, **options)


@pytest.mark.parametrize(
    "lines",
    [
        ["So, friend, what opens the shed", "Go on, then, sing it"],
        ["Hello, friend", "Well, go on"],
        ["Add a,b and c", "List x,y"],
        ["Question, if I may?", "Now, sing it"],
    ],
)
def test_prose_with_commas_in_a_text_file_is_one_prompt_a_line(write, lines):
    assert [case.prompt for case in read_cases(write("\n".join(lines), "asks.txt"))] == lines


def test_a_text_file_may_still_be_a_table(write, caplog):
    assert [case.prompt for case in read_cases(write("id, prompt\n1, Sing it", "asks.txt"))] == ["Sing it"]
    assert len(read_cases(write("1,Sing it\n2,Hum it", "asks.txt"))) == 2
    assert "each line is a prompt" in caplog.text
