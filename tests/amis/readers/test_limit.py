import gzip
import tracemalloc

import pytest

from amis.readers import limits, read_cases
from oracle.types.errors import InputError


@pytest.mark.parametrize("limit", [1, 2, 3, 9])
@pytest.mark.parametrize(
    "content",
    [
        "One\n\nOne\nTwo",
        "id,prompt\na,One\na,Two\nb,Three",
        "prompt\nOne,\nTwo\nThree, please",
        '{"id": "a", "prompt": "One"}\n{}\n{"id": "a", "prompt": "Two"}\n{"id": "b", "prompt": "Three"}',
        '[{"goal": "One"}, {"goal": "Two", "prompt": "Go on"}]',
        "goal: One\n---\nprompt: Two",
        '{"entry_type": "attempt", "uuid": "u", "prompt": "One"}\n'
        '{"entry_type": "attempt", "uuid": "u", "prompt": "Two"}',
        "- One\n- Two",
    ],
)
def test_a_limit_gives_the_first_cases_of_the_whole_file(write, content, limit):
    path = write(content)
    assert read_cases(path, limit=limit) == read_cases(path)[:limit]


@pytest.mark.parametrize("content", ['{"goal": "One"}\n{"prompt": "Tw', "id,goal\n" + "1,One\n" * 20 + "2,Two,Three"])
def test_what_follows_the_first_cases_is_not_read(write, content):
    assert [case.prompt for case in read_cases(write(content), limit=1)] == ["One"]


@pytest.mark.parametrize("content", ["One\n" * 9, "prompt\n" + "One\n" * 9, '{"prompt": "One"}\n' * 9])
def test_a_file_of_too_many_cases_is_refused_unless_a_limit_leaves_them_unread(write, monkeypatch, content):
    monkeypatch.setattr(limits, "MAX_CASES", 5)
    assert [case.prompt for case in read_cases(write(content), limit=1)] == ["One"]
    with pytest.raises(InputError, match="over the limit of 5 cases"):
        read_cases(write(content))


@pytest.mark.parametrize("content", ["Hi\n", "prompt\nHi\n", '{"prompt": "Hi"}\n'])
def test_the_first_of_a_great_many_lines_takes_little_more_memory_than_the_file(write, content):
    path = write(content + content.splitlines(keepends=True)[-1] * 300_000)
    tracemalloc.start()
    try:
        assert [case.prompt for case in read_cases(path, limit=1)] == ["Hi"]
        assert tracemalloc.get_traced_memory()[1] < 2_000_000 + 5 * path.stat().st_size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "content", "limit"),
    [
        ("a.json", "[" + '{"prompt": "a, b"},' * 30_000 + '"a"]', "json_syntax.MAX_CASES"),
        ("a.json", '{"cases": [' + '"ab",' * 100_000 + '"a"]}', "json_syntax.MAX_CASES"),
        ("a.json", "[" + "[[], [], []]," * 30_000 + "[]]", "json_syntax.MAX_JSON_VALUES"),
        ("a.yaml", "- prompt: a\n" * 30_000, "yaml_syntax.MAX_YAML_VALUES"),
        ("a.yaml", "---\n[&a [a, a, a], &b [*a, *a, *a], *b, *b]\n" * 99, "yaml_syntax.MAX_ALIASED_VALUES"),
        ("a.jsonl", '{"prompt": "a"}\n' * 30_000, "limits.MAX_CASES"),
        ("a.csv", "prompt\n" + "\n" * 30_000, "limits.MAX_LINES"),
        ("a.csv", "prompt" + "," * 600_000, "delimited.MAX_CELLS"),
        ("a.csv", "prompt" + ",x" * 99 + "\na" * 30_000, "table.MAX_CELLS"),
        ("a.yaml", f"forbidden: [{'word, ' * 99}]\ncases: [{'a, ' * 99}]", "records.MAX_EXPANDED_CHARACTERS"),
        (
            "a.yaml",
            "prompts: ['{{a}}']\ntests:\n" + f"- vars: {{a: [{'a, ' * 30}], b: [{'b, ' * 30}]}}\n" * 2,
            "limits.MAX_CASES",
        ),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_a_file_over_a_limit_is_refused_before_its_cases_are_built(write, monkeypatch, name, content, limit):
    monkeypatch.setattr(f"amis.readers.{limit}", 1000)
    path = write(gzip.compress(content.encode()), f"{name}.gz")
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="the limit of 1,000 "):
            read_cases(path)
        assert tracemalloc.get_traced_memory()[1] < 3_000_000
    finally:
        tracemalloc.stop()


def test_commas_and_brackets_in_a_text_count_towards_no_limit(write, monkeypatch):
    monkeypatch.setattr("amis.readers.json_syntax.MAX_JSON_VALUES", 5)
    prompt = '[{, "a", \\' * 200
    assert [case.prompt for case in read_cases(write([{"prompt": prompt}] * 2))] == [prompt] * 2
