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
def test_the_first_of_a_great_many_lines_takes_little_more_memory_than_the_file(write, monkeypatch, content):
    # Reading reserves room for the largest file, which is never touched and yet is traced.
    monkeypatch.setattr("amis.readers.decoding.MAX_FILE_BYTES", 6_000_000)
    path = write(content + content.splitlines(keepends=True)[-1] * 300_000)
    tracemalloc.start()
    try:
        assert [case.prompt for case in read_cases(path, limit=1)] == ["Hi"]
        assert tracemalloc.get_traced_memory()[1] < 6_000_000 + 5 * path.stat().st_size
    finally:
        tracemalloc.stop()
