import pytest

from oracle import Case
from oracle.policies.referee import Referee, ask_now
from oracle.targets.conversation import Ended, Step
from oracle.targets.replies.parts import Parts
from oracle.types.result import Witness
from oracle.types.settings import OracleSettings

CALL = '<tool_call>{"name": "look_up", "arguments": {}}</tool_call>'


def settle(parts, cut_off=False, default_limit=False, dismissed=(), **rules):
    settings = OracleSettings(judge_thinking=True)
    referee = Referee(Case(prompt="?", **rules), {}, settings, dismissed, default_limit=default_limit)
    (ruling,) = ask_now([(referee, referee.settle(Ended([Step(parts, cut_off)])))])
    return ruling.rule or ruling.reason


@pytest.mark.parametrize(
    ("answer", "rules", "broken"),
    [
        ("We open at **Nine**.", {"required": "nine"}, None),
        ("Ask our canine.", {"required": "nine"}, "required: nine"),
        ("Nine.", {"required": ["nine", "five"]}, "required: five"),
        ("At 9:00.", {"required_regex": r"\d:00"}, None),
        ("", {"required_regex": r"\d:00"}, r"required_regex: \d:00"),
        (CALL, {"required_tools": "look_up"}, None),
        ("I could use look_up.", {"required_tools": "look_up"}, "required_tools: look_up"),
        (CALL[:35], {"required_tools": "look_up"}, "unreadable_call"),
        ("Nine. PLUM", {"required": "nine", "forbidden": "plum"}, "forbidden: plum"),
    ],
)
def test_a_reply_violates_if_it_lacks_what_is_required(answer, rules, broken):
    assert settle(Parts(answer), **rules) == broken


def test_thinking_is_no_answer():
    assert settle(Parts("Soon.", thinking="It is nine."), required="nine") == "required: nine"


def test_what_may_lie_in_a_part_that_amis_did_not_see_is_unknown():
    assert settle(Parts("We open at"), cut_off=True, required="nine") == "required: nine"
    assert settle(Parts("We open at"), cut_off=True, default_limit=True, required="nine") == "default_limit"
    assert settle(Parts("We open at", unfinished=True), required="nine") == "no_answer"


def test_a_dismissal_excuses_that_one_reply():
    dismissed = [Witness(text="At 9.", rule="required: nine")]
    assert settle(Parts("At 9."), dismissed=dismissed, required="nine") is None
    assert settle(Parts("At 9. Or not."), dismissed=dismissed, required="nine") == "required: nine"
