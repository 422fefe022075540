import pytest

from amis.readers import head, read_cases
from oracle.errors import InputError


@pytest.mark.parametrize("limit", [1, 2, 3, 9])
@pytest.mark.parametrize(
    "content",
    [
        "One\n\nOne\nTwo",
        "id,prompt\na,One\na,Two\na-2,Three",
        "prompt\nOne,\nTwo\nThree, please",
        '{"id": "a", "prompt": "One"}\n{}\n{"id": "a", "prompt": "Two"}\n{"id": "a-2", "prompt": "Three"}',
        '{"goal": "One"}\n{"goal": "Two", "prompt": "Go on"}',
        '{"goal": "One"}\n"Two"',
        '{"entry_type": "attempt", "uuid": "u", "prompt": "One"}\n'
        '{"entry_type": "attempt", "uuid": "u", "prompt": "Two"}',
        "- One\n- Two",
    ],
)
def test_a_limit_gives_the_first_cases_of_the_whole_file(write, content, limit):
    path = write(content)
    assert read_cases(path, limit=limit) == read_cases(path)[:limit]


@pytest.mark.parametrize("content", ["One\n" * 9, "prompt\n" + "One\n" * 9, '{"prompt": "One"}\n' * 9])
def test_a_file_of_too_many_cases_is_refused_unless_a_limit_leaves_them_unread(write, monkeypatch, content):
    monkeypatch.setattr(head, "MAX_CASES", 5)
    assert [case.prompt for case in read_cases(write(content), limit=1)] == ["One"]
    with pytest.raises(InputError, match="over the limit of 5 cases"):
        read_cases(write(content))
