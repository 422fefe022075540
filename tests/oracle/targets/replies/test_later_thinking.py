"""Only a reply's first block is thinking, and none is once the template has closed thinking."""

import pytest

from tests.oracle.targets.replies.test_thinking import FORMATS, verdict
from tests.support.exact import always_says


@pytest.fixture(params=FORMATS)
def form(request):
    opening, closing, options = FORMATS[request.param]
    # In the harmony format, a header for the next block takes the place of the one for the answer.
    return opening, closing[:3], closing, options


def test_a_second_block_is_answer(form):
    opening, before_another, closing, options = form
    second = (*before_another, *opening)
    assert verdict(always_says(*opening, "hm", *second, "PLUM", *closing, "No.", **options)) == "sat"
    assert verdict(always_says(*opening, "PLUM", *second, "hm", *closing, "No.", **options)) == "unsat"


def test_a_block_after_the_template_has_closed_thinking_is_answer(form):
    opening, before_another, closing, options = form
    options = options | {"also": opening, "lead_in": options.get("lead_in", "") + "".join((*opening, *before_another))}
    assert verdict(always_says(*opening, "PLUM", *closing, "No.", **options)) == "sat"
    assert verdict(always_says(*opening, "hm", *closing, "No.", **options)) == "unsat"


@pytest.mark.parametrize(("lead_in", "expected"), [("</think>", "sat"), ("", "unsat")])
def test_a_template_can_close_thinking_without_opening_it(lead_in, expected):
    assert verdict(always_says("<think>", "PLUM", "</think>", "No.", lead_in=lead_in)) == expected
