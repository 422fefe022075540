from datetime import datetime

import pytest

from oracle.targets.hub.codec import HubCodec
from oracle.types.messages import Message
from tests.support.models import CHAT_TEMPLATE, tiny_tokenizer


@pytest.mark.parametrize("start", ["", "\n", "  {% set unused = 1 %}", " "])
def test_a_pinned_time_gives_the_prompt_that_the_real_clock_gave_then(start, monkeypatch):
    class Then(datetime):
        @classmethod
        def now(cls, tz=None):
            return cls(2031, 3, 4, 17, 5)

    dated = "{% if strftime_now is defined %}{{ 'On ' + strftime_now('%A, %B %-d %Y, %d %b, %F %H:%M') }}{% endif %}"
    codec = HubCodec(tiny_tokenizer(chat_template=start + dated + CHAT_TEMPLATE), {0}, 4096)
    question = [Message(role="user", content="?")]
    pinned = codec.with_template_options({}, Then.now()).encode_chat(question)
    assert pinned != codec.encode_chat(question)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Then)
    assert pinned == codec.encode_chat(question)
