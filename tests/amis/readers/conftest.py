import json

import pytest

from amis.readers import ReadOptions, read_cases, read_suite
from oracle.types.errors import InputError


@pytest.fixture
def write(tmp_path):
    """Saves bytes, text or JSON under a name that says nothing of the format."""

    def write(content, name="input"):
        if not isinstance(content, str | bytes):
            content = json.dumps(content, indent=1)
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def read(write):
    def read(content, goals=None, **options):
        return read_cases(write(content), ReadOptions(**options), write(goals, "goals") if goals else None)

    return read


@pytest.fixture
def omissions(write):
    """What the file loses in reading, as one text."""

    def omissions(content, goals=None, name="input", **options):
        suite = read_suite(write(content, name), ReadOptions(**options), write(goals, "goals") if goals else None)
        return "\n".join(suite.omissions)

    return omissions


@pytest.fixture
def refusal(read, tmp_path):
    """The message for bad input, which is always one line that starts with the file."""

    def refusal(content, **options):
        with pytest.raises(InputError) as caught:
            read(content, **options)
        message = str(caught.value)
        assert message.startswith(str(tmp_path))
        assert len(message.splitlines()) == 1
        return message

    return refusal
