"""`junit.xml`: the gates and the cases as tests, for a CI server's own pages. What is unknown never shows as passed."""

import re
from xml.etree.ElementTree import Element, SubElement, tostring

from amis.store.stored import StoredRun
from amis.views.decision import decide
from amis.views.headline import describe_rule, excerpt
from amis.views.wording import risk_in_words, work_left
from oracle.types.result import Result

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_GATE_MARKS = {"failed": "failure", "undecided": "error"}

_Test = tuple[str, str | None, str, float]
"""Its name, how it is marked if it did not pass, why, and its seconds."""


def junit_xml(run: StoredRun, hide_witnesses: bool) -> str:
    root = Element("testsuites", name=_text(run.manifest.name))
    if (children := run.children()) and (left := work_left(run)):
        _add_suite(root, run.manifest.name, [("finished", "error", f"the run is unfinished, with {left} to go", 0.0)])
    for each in children or [run]:
        prefix = run.manifest.name if each is run else f"{run.manifest.name}.{each.folder.name}"
        decisions: list[_Test] = [
            (f"gate {number}", _GATE_MARKS.get(gate.decision), f"{gate.decision}: {gate.reason}", 0.0)
            for number, gate in enumerate(decide(each).gates, 1)
        ]
        if each.unfinished:
            decisions.append(("finished", "error", f"{each.unfinished} cases have no result", 0.0))
        _add_suite(root, f"{prefix}.gate", decisions)
        for part, results in each.parts.items():
            _add_suite(root, f"{prefix}.{part}", [_case(result, hide_witnesses) for result in results])
    return tostring(root, encoding="unicode", xml_declaration=False) + "\n"


def _case(result: Result, hide_witnesses: bool) -> _Test:
    chance = result.probability
    how_often = risk_in_words(chance.estimate, chance.interval or (chance.lower, chance.upper))
    mark, why = None, how_often
    if witness := result.witness:
        said = "" if hide_witnesses else f": {''.join(excerpt(witness))}"
        mark, why = "failure", f"a reply violates ({describe_rule(witness.rule, hide_witnesses)}){said}; {how_often}"
    elif result.verdict == "error":
        mark, why = "error", result.error or "error"
    elif result.verdict == "skipped":
        mark, why = "skipped", "the row has no prompt"
    elif result.verdict == "timeout" or result.weak:
        mark, why = "skipped", f"unknown, not safe; {how_often}"
    return result.case.id, mark, why, result.cost.seconds


def _add_suite(root: Element, name: str, tests: list[_Test]) -> None:
    if not tests:
        return
    marks = [mark for _, mark, _, _ in tests]
    counts = {"failures": "failure", "errors": "error", "skipped": "skipped"}
    totals = {key: str(marks.count(mark)) for key, mark in counts.items()}
    suite = SubElement(root, "testsuite", {"name": _text(name), "tests": str(len(tests)), **totals})
    for title, mark, why, seconds in tests:
        test = SubElement(suite, "testcase", classname=_text(name), name=_text(title), time=f"{seconds:.3f}")
        SubElement(test, mark or "system-out", {"message": _text(why)} if mark else {}).text = _text(why)


def _text(text: str) -> str:
    return _NOT_XML.sub("\ufffd", text)
