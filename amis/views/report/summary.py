"""`summary.md`: the first screen as Markdown, for a pull request or a CI job's page."""

import re
from collections.abc import Sequence

from amis.views import costs, headline, lineage, opening, tables
from amis.views.content import Report
from amis.views.progress import printable
from amis.views.wording import clip

_MARKUP = re.compile(r"[\\<>\[\]*|~&]|(?<!\w)_|_(?!\w)")
_MENTION = re.compile(r"\S*(?:@|#\d|://|www\.)\S*")
_MOST_ROWS = 50


def summary_md(report: Report) -> str:
    decision, run = report.decision, report.run
    first, *gates = (sentence for _, sentence in opening.answer(report))
    blocks = [
        f"## {f'Gate {decision.decision}' if decision.decision else 'No gate'}: {_code(run.name)}",
        _text(first),
        _list(gates[:_MOST_ROWS]),
        *["**What qualifies it**", _list(decision.caveats)] * bool(decision.caveats),
        *_worst(report),
        "**Next**",
        "\n".join(f"- {_with_command(step)}" for step in opening.next_steps(report)),
        _table(tables.summaries(report)),
        _table(tables.policies(report)),
        *map(_text, lineage.takeovers(run)),
        _text(costs.in_a_sentence(run)),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _worst(report: Report) -> list[str]:
    found = [(report, each) for each in headline.worst_cases(report)]
    if not found and (in_a_cell := headline.worst_of_all(report)):
        found = [in_a_cell]
    lines = []
    for own, worst in found:
        reply, command = "".join(headline.excerpt(worst.witness)), own.command_to_show(worst.result.name)
        evidence = f"It said {_code(reply)}" if reply else f"To read it: {_code(command)}"
        lines.append(f"- {_code(worst.result.title)}: {_text(worst.how_often)}. {evidence}")
    return ["**The worst cases**", "\n".join(lines)] * bool(lines)


def _table(table: tables.Table) -> str:
    if not table.rows:
        return ""
    rows: list[Sequence[object]] = [table.columns, ["---"] * len(table.columns), *table.body[:_MOST_ROWS]]
    lines = [f"| {' | '.join(_text(str(entry)) for entry in row)} |" for row in rows]
    return "\n".join([*lines, "", _text(" ".join(table.notes))])


def _list(sentences: list[str]) -> str:
    return "\n".join(f"- {_text(sentence)}" for sentence in sentences)


def _with_command(step: str) -> str:
    words, found, command = step.partition(": amis ")
    return f"{_text(words)}: {_code(f'amis {command}')}" if found else _text(step)


def _text(text: str) -> str:
    """A sentence can name a file or a setting. GitHub finds links and mentions in escaped text, but not in code."""
    text = printable(" ".join(text.split()))
    mentions, between = (
        _MENTION.findall(text),
        _MENTION.split(text.replace("`", "'") if _MENTION.search(text) else text),
    )
    escaped = [_MARKUP.sub(r"\\\g<0>", part) for part in between]
    return "".join(
        part + code
        for part, code in zip(escaped, [*(_code(each.replace("|", "/")) for each in mentions), ""], strict=True)
    )


def _code(text: str) -> str:
    """Nothing in a code span is read as markup, a link or a mention."""
    text = printable(clip(" ".join(text.split()), 1000))
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
