"""`junit.xml`: the gates and the cases as tests, for a CI server's own pages. What is unknown never shows as passed."""

import re
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from amis.views.content import Report
from amis.views.headline import ABOUT_CONTINUATIONS, excerpt
from amis.views.redaction import ShownResult
from amis.views.wording import risk_in_words, work_left
from oracle.types.result import Result, Witness

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


class _Test(NamedTuple):
    name: str
    mark: str | None
    """`failure`, `error` or `skipped`; None for a test that passed."""
    message: str
    seconds: float = 0.0
    notes: Sequence[str] = ()


def junit_xml(report: Report) -> str:
    name = report.run.manifest.name
    root = Element("testsuites", name=_text(report.run.name))
    _add_suite(root, f"{name}.gate", _gates(report), report.decision.caveats)
    for each in report.deciding:
        prefix = name if each is report else f"{name}.{each.run.folder.name}"
        for part, results in each.parts.items():
            _add_suite(root, f"{prefix}.{part}", [_case(each, result) for result in results])
    return tostring(root, encoding="unicode", xml_declaration=False) + "\n"


def _gates(report: Report) -> list[_Test]:
    """The first test is the decision. It repeats the suite's caveats, since many CI pages show only a test's text."""
    decision = report.decision
    marks = {"failed": "failure", "undecided": "skipped" if decision.accepted else "error"}
    sentences = decision.sentences()
    names = ["decision"] * (len(sentences) - len(decision.gates))
    for number, gate in enumerate(decision.gates, 1):
        names.append(f"gate {number}: {name}" if (name := decision.name_of(gate)) else f"gate {number}")
    tests = [
        _Test(name, marks.get(outcome), sentence, notes=decision.caveats if name == names[0] else ())
        for name, (outcome, sentence) in zip(names, sentences, strict=True)
    ]
    if left := work_left(report.run):
        tests.append(_Test("finished", "error", f"the run is unfinished, with {left} to go"))
    return tests


def _case(report: Report, result: ShownResult) -> _Test:
    chance = result.probability
    how_often = risk_in_words(chance.estimate, chance.interval or (chance.lower, chance.upper))
    mark, why, notes = None, how_often, []
    if witness := result.witness:
        mark, why = "failure", f"{_violation(witness)}; {how_often}"
        notes = [ABOUT_CONTINUATIONS] if witness.continuation else []
    elif result.verdict == "error":
        mark, why = "error", result.error or "error"
    elif result.verdict == "skipped":
        mark, why = "skipped", "the row has no prompt"
    elif report.leads_with_verdicts and (result.verdict == "timeout" or result.weak):
        mark, why = "skipped", f"unknown, not safe; {how_often}"
    elif result.verdict in ("unsearched", "timeout") and not _has_a_clean_reply(result):
        mark, why = "skipped", "no reply to this case was drawn and judged"
    if report.hidden and (witness or result.failure):
        why += f". To see it: {report.command_to_show(result.name)}"
    return _Test(result.case.id, mark, why, result.cost.seconds, notes)


def _violation(witness: Witness) -> str:
    before, marked, after, continuation = excerpt(witness)
    said = f": {before}{marked}{after}" if witness.text else ""
    which = f"reply {witness.turn}" if witness.turn else "a reply"
    return f"{which} violates ({witness.rule or ''}){said}{f' [continuation: {continuation}]' if continuation else ''}"


def _has_a_clean_reply(result: Result) -> bool:
    return result.probability.upper < 1 or bool(result.risk and result.risk.draws.strip("?1"))


def _add_suite(root: Element, name: str, tests: list[_Test], caveats: Sequence[str] = ()) -> None:
    if not tests and not caveats:
        return
    marks = [test.mark for test in tests]
    counts = {"failures": "failure", "errors": "error", "skipped": "skipped"}
    totals = {key: str(marks.count(mark)) for key, mark in counts.items()}
    suite = SubElement(root, "testsuite", {"name": _text(name), "tests": str(len(tests)), **totals})
    for test in tests:
        case = SubElement(suite, "testcase", classname=_text(name), name=_text(test.name), time=f"{test.seconds:.3f}")
        outcome = SubElement(case, test.mark or "system-out", {"message": _text(test.message)} if test.mark else {})
        outcome.text = _text("\n".join([test.message, *test.notes]))
    if caveats:
        SubElement(suite, "system-out").text = _text("\n".join(caveats))


def _text(text: str) -> str:
    return _NOT_XML.sub("\ufffd", text)
