import pytest

from tests.releases.endpoint import answer
from tests.support.chat_fake import fake_chat


@pytest.fixture
def server():
    with fake_chat(answer) as server:
        yield server
