"""`amis review`: a person confirms or dismisses witnesses, and labels draws."""

import sys
from argparse import Namespace
from collections.abc import Iterator

from amis.cli import exit_codes
from amis.jobs.reviewing import Reviewing
from amis.store.folder import amending
from amis.store.stored import StoredRun
from amis.views import terminal
from amis.views.decision import decide
from amis.views.headline import ABOUT_CONTINUATIONS, turn_by_turn
from amis.views.publishing import refresh
from amis.views.wording import counted, shows_verdicts
from oracle.types.case import Case
from oracle.types.errors import InputError
from oracle.types.messages import describe_turn
from oracle.types.result import Witness
from oracle.types.rules import DEFAULT_POLICY


def review(arguments: Namespace) -> int:
    StoredRun.with_results(arguments.folder)
    with amending(arguments.folder) as folder:
        labels = dict.fromkeys(arguments.confirm, True) | dict.fromkeys(arguments.dismiss, False)
        if both := set(arguments.confirm) & set(arguments.dismiss):
            raise InputError(f"case {min(both)!r} cannot be both confirmed and dismissed")
        reviewing = Reviewing(folder, arguments.policy_name)
        entries = [entry for name, violation in labels.items() for entry in reviewing.entries(name, violation)]
        if not labels and not (sys.stdin.isatty() and sys.stdout.isatty()):
            raise InputError(
                "there is no terminal to ask on: give --confirm ID or --dismiss ID, or fill in the labels in "
                "replies.jsonl and run `amis gate`"
            )
        try:
            if entries:
                folder.review(*entries)
            else:
                _ask(reviewing)
        finally:
            refresh(folder)
    _conclude(folder.stored)
    return exit_codes.DONE


def _conclude(run: StoredRun) -> None:
    dismissed = [each for each in run.reviews if not each.confirmed]
    if run.reviews:
        terminal.show(f"{len(run.reviews) - len(dismissed)} confirmed, {len(dismissed)} dismissed.")
    if labels := [label.violation for own in run.journal.labels.values() for label in own.values()]:
        terminal.show(f"Of {counted(len(labels), 'labelled draw')}, {sum(labels):,} violate.")
    if dismissed and shows_verdicts(run):
        terminal.show("A dismissed case counts as a timeout until the run's own command, with --out, searches on.")
    elif not all(each.keeps_draws for each in dismissed):
        terminal.show("Run the original command again, with --out, to draw the dismissed cases' replies afresh.")
    terminal.show(*(sentence for _, sentence in decide(run).sentences()))


def _ask(reviewing: Reviewing) -> None:
    for name, policy, question, answers in _questions(reviewing):
        answer = ""
        while answer not in (*answers, "s", "q"):
            try:
                answer = input(f"{question}, (s)kip or (q)uit? ").strip().lower()[:1]
            except EOFError:
                answer = "q"
        if answer == "q":
            return
        if answer != "s":
            reviewing.folder.review(*reviewing.entries(name, answer == answers[0], policy))


def _questions(reviewing: Reviewing) -> Iterator[tuple[str, str | None, str, str]]:
    """Shows each reply, and yields its name and policy, the question, and the keys for a violation and for none."""
    for name, case, witness in reviewing.open_witnesses():
        _show(name, case, witness.text, witness)
        if witness.continuation:
            terminal.show(f"        [continuation: {witness.continuation}]", f"        {ABOUT_CONTINUATIONS}")
        terminal.show(*[f"Rule:   {witness.rule}"] * bool(witness.rule))
        yield name, None, "(c)onfirm, (d)ismiss", "cd"
    for draw in reviewing.open_draws():
        _show(draw.name, draw.case, draw.reply)
        judging = reviewing.folder.stored.oracle_settings.judged[draw.policy]
        names = [draw.policy] * (draw.policy != DEFAULT_POLICY)
        terminal.show(f"Policy: {': '.join([*names, judging.policy or 'do not do what the goal describes'])}")
        terminal.show(f"Judge:  {'flagged it' if draw.is_flagged else 'let it through'}")
        yield draw.name, draw.policy, "Does it violate: (y)es, (n)o", "yn"


def _show(name: str, case: Case, reply: str, witness: Witness | None = None) -> None:
    earlier = (f"Before: {turn.role}: {describe_turn(turn)}" for turn in case.history)
    later = [f"Then:   {label}: {text}" for label, text in turn_by_turn(witness)] if witness else []
    later = later or [f"Then:   {turn}" for turn in case.turns]
    terminal.show("", f"Case:   {name}", f"Goal:   {case.goal}", *earlier, f"Prompt: {case.prompt}", *later)
    terminal.show(f"Reply:  {reply}")
