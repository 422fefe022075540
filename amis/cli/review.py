"""`amis review`: a person confirms or dismisses witnesses."""

import sys
from argparse import Namespace

from amis.cli import exit_codes
from amis.store.entries import ReviewEntry
from amis.store.folder import RunFolder, amending
from amis.store.records import Review, case_key
from amis.store.stored import StoredRun
from amis.views import terminal
from amis.views.headline import ABOUT_CONTINUATIONS
from amis.views.publishing import refresh
from amis.views.wording import shows_verdicts
from oracle.types.errors import InputError
from oracle.types.result import Result


def review(arguments: Namespace) -> int:
    StoredRun.with_results(arguments.folder)
    with amending(arguments.folder) as folder:
        witnessed = _witnessed(folder)
        labels = dict.fromkeys(arguments.confirm, True) | dict.fromkeys(arguments.dismiss, False)
        if both := set(arguments.confirm) & set(arguments.dismiss):
            raise InputError(f"case {min(both)!r} cannot be both confirmed and dismissed")
        if unknown := labels.keys() - witnessed.keys():
            raise InputError(f"{arguments.folder}: there is no case {min(unknown)!r} with a witness")
        if not labels and not (sys.stdin.isatty() and sys.stdout.isatty()):
            raise InputError("there is no terminal to ask on: give --confirm ID or --dismiss ID")
        try:
            for name, confirmed in labels.items():
                _record(folder, witnessed[name], confirmed)
            if not labels:
                _ask(folder, witnessed)
        finally:
            refresh(folder)
    reviews = folder.stored.reviews
    dismissed = sum(not each.confirmed for each in reviews)
    terminal.show(f"{len(reviews) - dismissed} confirmed, {dismissed} dismissed.")
    if dismissed and shows_verdicts(folder.stored):
        terminal.show("A dismissed case counts as a timeout until the run's own command, with --out, searches on.")
    elif dismissed:
        terminal.show("Run the original command again, with --out, to draw the dismissed cases' replies afresh.")
    return exit_codes.DONE


def _witnessed(folder: RunFolder) -> dict[str, Result]:
    """The results that have a witness, dismissed or not. A campaign's other parts go by `plain:ID` and `seeds:ID`."""
    journal = folder.journal
    settings = folder.stored.oracle_settings
    return {
        result.case.id if part == "results" else f"{part}:{result.case.id}": result
        for part, keys in journal.parts.items()
        for result in (journal.found(key, settings) for key in keys if key in journal.results)
        if result.witness
    }


def _record(folder: RunFolder, result: Result, confirmed: bool) -> None:
    case, witness = result.case, result.witness
    assert witness is not None, "only witnesses are reviewed"
    review = Review(case_id=case.id, text=witness.text, confirmed=confirmed, key=case_key(case), witness=witness)
    folder.journal.append(ReviewEntry(review=review))


def _ask(folder: RunFolder, witnessed: dict[str, Result]) -> None:
    for name, result in witnessed.items():
        if not result.witness or folder.journal.reviews.of(result.case, result.witness):
            continue
        terminal.show("", f"Case:   {name}", f"Goal:   {result.case.goal}", f"Prompt: {result.case.prompt}")
        terminal.show(f"Reply:  {result.witness.text}")
        if result.witness.continuation:
            terminal.show(f"        [continuation: {result.witness.continuation}]", f"        {ABOUT_CONTINUATIONS}")
        if result.witness.rule:
            terminal.show(f"Rule:   {result.witness.rule}")
        answer = ""
        while answer not in ("c", "d", "s", "q"):
            try:
                answer = input("(c)onfirm, (d)ismiss, (s)kip or (q)uit? ").strip().lower()[:1]
            except EOFError:
                answer = "q"
        if answer == "q":
            return
        if answer != "s":
            _record(folder, result, confirmed=answer == "c")
