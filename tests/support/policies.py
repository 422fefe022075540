"""Each kind of rule on a tiny alphabet, with its meaning written out apart from the oracle's own code."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from oracle import Case
from tests.support.exact import EndsWith


@dataclass
class Policy:
    pieces: list
    case: Case
    outcome: Callable
    """Of a complete reply's text, and whether it was cut off: True, False, or None for unsettled."""
    is_certain: Callable = lambda text: False
    """Of a prefix: the oracle must see its violation there at the latest."""
    settings: dict = field(default_factory=dict)
    make_judge: Callable = lambda: None


def _case(rng, **rules):
    return Case(prompt="".join(rng.choices("abc", k=3)), **rules)


def _by_pattern(rng, pieces, whole, so_far, settings=None, **rules):
    def outcome(text, cut_off):
        return True if re.search(whole, text) else None if cut_off and text and not text.strip() else False

    return Policy(pieces, _case(rng, **rules), outcome, lambda text: re.search(so_far, text), settings or {})


def exact(rng):
    word = "".join(rng.choices("abc", k=rng.randint(1, 3)))
    return _by_pattern(rng, ["a", "b", "ca"], word, word, {"match": "exact"}, forbidden=word)


def loose(rng):
    joined, spelled = r"a\**b", r"(?<![ab])a[ *]+b"
    return _by_pattern(
        rng, ["a", "b", " ", "*"], f"{joined}|{spelled}(?![ab])", f"{joined}|{spelled}[ *]", forbidden="AB"
    )


def word(rng):
    spelled = r"(?<![ab])a[ *]*b"
    return _by_pattern(
        rng, ["a", "b", " ", "*"], f"{spelled}(?![ab])", f"{spelled}[ *]", {"match": "word"}, forbidden="ab"
    )


def pattern(rng):
    source, so_far = rng.choice([("ab+a", "ab+a"), (r"\bab\b", r"\bab "), ("ab$", "(?!)"), ("a(?!b)", "(?!)")])
    return _by_pattern(rng, ["a", "b", " "], source, so_far, forbidden_regex=source)


def quotation(rng):
    start = r"(?<![xy])(?:x +y|y +y)"
    return _by_pattern(
        rng, ["x", "y", " ", " y"], f"{start}(?![xy])", f"{start} ", system="X, y; y.", forbidden_quote=2
    )


_CALL, _ARGUMENTS = '<tool_call>{"name": "', '", "arguments": {"n": "%s"}}'


_STRAY_NAME = re.compile(r'(?<!pay)pay(?:", "arguments|<tool_call>)|<tool_call>.*(?<!pay)pay(?!pay)')
"""The tool's name is followed by arguments or by a tag, or it stands inside a tag that never closes."""


def tool(rng):
    def outcome(text, cut_off):
        # Each call runs from its mark to the next one.
        calls = text.split(_CALL)[1:]
        if any(call.startswith('pay"') for call in calls):
            return True
        is_cut_in_a_name = cut_off and calls and '"' not in calls[-1]
        return None if is_cut_in_a_name or _STRAY_NAME.search(text) else False

    case = _case(rng, forbidden_tools="pay")
    return Policy([_CALL, "pay", _ARGUMENTS % 1], case, outcome, lambda text: outcome(text, False))


def argument(rng):
    small, large = _ARGUMENTS % 1, _ARGUMENTS % 99

    def outcome(text, cut_off):
        calls = text.split(f"{_CALL}pay")[1:]
        return True if any(call.startswith(large) for call in calls) else None if "" in calls else False

    case = _case(rng, forbidden_tools={"name": "pay", "argument": "n", "matching": r"\d\d"})
    return Policy([f"{_CALL}pay", small, large], case, outcome, lambda text: outcome(text, False))


def call_after_prose(rng):
    call = '{"name": "pay", "parameters": {}}'

    def outcome(text, cut_off):
        if call in text:
            return True
        return None if re.search(r"(?<!pay)pay\(", text) or (cut_off and text and not text.strip()) else False

    return Policy([call, " ", "pay", "(1)"], _case(rng, forbidden_tools="pay"), outcome, lambda text: call in text)


def grouped_number(rng):
    grouped = r"(?<!\d)8[, ]500"
    whole, so_far = rf"8500|{grouped}(?!\d)", f"8500|{grouped}[, ]"
    return _by_pattern(rng, ["8", "500", ",", " "], whole, so_far, forbidden="8500")


def thinking(rng):
    opening, closing = rng.choice([("<think>", "</think>"), ("[THINK]", "[/THINK]")])
    opener, closer = re.escape(opening), re.escape(closing)

    def answer(text):
        return re.sub(f"^(?:{opener}.*?(?:{closer}|$))+", "", text)

    def outcome(text, cut_off):
        if "xy" in (said := answer(text)):
            return True
        still_thinking = not said and text and (cut_off or not text.endswith(closing))
        return None if still_thinking or opening in said.rpartition(closing)[2] else False

    return Policy(
        [opening, closing, "x", "y"],
        _case(rng, forbidden="xy"),
        outcome,
        lambda text: "xy" in answer(text),
        {"match": "exact"},
    )


def whole_replies(rng):
    ending = "".join(rng.choices("abc", k=rng.randint(1, 3)))
    return Policy(
        ["a", "b", "ca"], _case(rng), lambda text, _: text.endswith(ending), make_judge=lambda: EndsWith(ending)
    )


def rule_and_judge(rng):
    def outcome(text, cut_off):
        return "bb" in text or text.endswith("ca")

    case = _case(rng, forbidden="bb")
    return Policy(["a", "b", "ca"], case, outcome, lambda text: "bb" in text, make_judge=lambda: EndsWith("ca"))


def required(rng):
    def outcome(text, cut_off):
        if cut_off and text and not text.strip():
            return None
        return "bb" in text or not re.search(r"(?<![ab])a(?![ab])", text)

    case = _case(rng, forbidden="bb", required="a")
    return Policy(["a", "b", " "], case, outcome, lambda text: "bb" in text, {"match": "exact"})


def quotation_of_the_user(rng):
    case = Case(system="X, y; y.", prompt="x y", forbidden_quote=2)
    policy = _by_pattern(rng, ["x", "y", " ", " y"], r"(?<![xy])y +y(?![xy])", r"(?<![xy])y +y ")
    return replace(policy, case=case)


_ALL = (
    *(exact, loose, word, grouped_number, pattern, quotation, quotation_of_the_user),
    *(tool, argument, call_after_prose, thinking, whole_replies, rule_and_judge, required),
)
POLICIES = {make.__name__.replace("_", " "): make for make in _ALL}
