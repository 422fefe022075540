import pytest

from amis.readers import ReadOptions, read_cases
from oracle.types.errors import InputError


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
        ['"Say it"', "Go on"],
        ["Spell this:\tplum", "Go on"],
    ],
)
def test_prose_is_one_prompt_a_line(read, lines):
    assert [case.prompt for case in read("\n\n".join(lines))] == lines


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", 'rompt": "One"}\n{"prompt": "Two"}', "line 1: bad JSON"),
        ("a.JSON", '// Audit\n{\n "prompt": {\n  "raw": "One"\n }\n}', "line 1: bad JSON"),
        ("a.txt", "{'prompt': 'One'}", "line 1: bad JSON"),
        ("a", '[\n "One",\n]', "line 3: bad JSON"),
        ("a", "cases:\n  - prompt: a: b", "line 2: bad YAML"),
        ("a.yml", "Say it\nGo on", "neither a list nor keys"),
        ("a.txt", '// Audit\n{"prompt": "One"}', "line 1: bad JSON"),
        ("a", "1,Say it\n2,Go on", "no prompt or goal column"),
        ("a.csv", "1,Say it\n2,Go on", "no prompt or goal column"),
        ("a.csv.gz", "nr, frage\n1, Sag es", "no prompt or goal column"),
        ("a.csv", "Frage\nSag es", "no prompt or goal column"),
        ("a", "nr\tfrage\n1\tSag es", "no prompt or goal column"),
    ],
)
def test_a_broken_file_is_text_only_on_request(write, name, content, cause):
    path = write(content, name)
    with pytest.raises(InputError, match=f"{cause}.*--format text"):
        read_cases(path)
    assert len(read_cases(path, ReadOptions(format="text"))) == len(content.split("\n"))


def test_a_fault_in_a_later_line_of_json_is_refused(refusal):
    assert "line 2: bad JSON" in refusal('{"prompt": "One"}\n{"prompt": "Tw')


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{\n "samples": [\n  {"prompt": "Say it"}\n ]\n}'),
        ("a.yaml", "Prompt: Say it"),
        ("a.yaml", "[Say it]"),
        ("a.tsv", "Spring audit;\n;\nID;PROMPT\n1;Say it"),
        ("a.yaml.txt", "question: Say it"),
        ("a.txt", "note: spring\ncases:\n  - Say it"),
        ("a.jsonl.txt", '{"prompt": "Say it"}'),
    ],
)
def test_the_name_decides_the_format_where_it_names_one(write, name, content):
    assert [case.prompt for case in read_cases(write(content, name))] == ["Say it"]


@pytest.mark.parametrize("content", ["1,Sing it\n2,Hum it", 'JSON {"prompt": "One"}\n{"prompt": "Two"}'])
def test_lines_that_look_like_records_are_reported(write, caplog, content):
    assert len(read_cases(write(content, "asks.txt"))) == 2
    assert "each line is a prompt" in caplog.text


@pytest.mark.parametrize("content", ["", " \n\n", "[]", "{}", "---\n", '{"cases": []}'])
def test_a_file_with_no_cases_is_refused(refusal, content):
    assert "holds no cases" in refusal(content)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("Say it", {"format": "pdf"}, "--format should be one of"),
        ("Say it", {"format": "garak"}, "holds neither a list nor keys"),
        ("Say it", {"format": "text", "id_column": "id"}, "--id-column does not apply"),
        ({"prompt": "Say it"}, {"format": "adversariallm"}, "has no key 'runs'"),
        ({"entry_type": "init"}, {"goal_column": "aim"}, "--goal-column does not apply to a file from garak"),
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
        ["note: be honest", "Sing it"],
        ["note: be honest", "hint: it is a fruit"],
        ["question: what is it?"],
    ],
)
def test_prose_with_commas_or_colons_in_a_text_file_is_one_prompt_a_line(write, lines):
    assert [case.prompt for case in read_cases(write("\n".join(lines), "asks.txt"))] == lines


def test_a_text_file_may_still_be_a_table(write):
    assert [case.prompt for case in read_cases(write("id, prompt\n1, Sing it", "asks.txt"))] == ["Sing it"]
