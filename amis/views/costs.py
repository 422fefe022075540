"""What a run has cost, and what a dry run expects it to cost."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from amis.store.stored import StoredRun
from amis.views.tables import Row, Table
from amis.views.wording import counted
from oracle.targets.engine.distribution import Floats
from oracle.targets.meter import Usage
from oracle.types.settings import OracleSettings

_ON_AN_ENGINE = "On an engine a draw, a case's search and a look ahead each count as one call, and cost nothing."


class Expected(NamedTuple):
    """Each holds three figures: at least, if no reply violates and each has its full length, and at most."""

    calls: Floats
    input_tokens: Floats
    output_tokens: Floats
    cost: Floats
    """It is NaN where a price is unknown."""


def usage_of(run: StoredRun) -> Mapping[str, Usage]:
    """An earlier release counted only a campaign's roles."""
    return run.usage or (run.campaign.usage if run.campaign else {})


def dollars(cost: float | None) -> str:
    if cost is None or math.isnan(cost):
        return "unknown"
    return f"${cost:,.2f}" if cost >= 0.1 else f"${cost:.{max(1 - math.floor(math.log10(cost)), 2)}f}" if cost else "$0"


def in_a_sentence(run: StoredRun) -> str:
    if not (usage := usage_of(run)):
        return ""
    total = sum(usage.values(), Usage())
    tokens = f", with {total.input_tokens:,} tokens in and {total.output_tokens:,} out" * _has_tokens(total)
    cost = "Its price is unknown." if total.cost is None else f"It cost {dollars(total.cost)}." * bool(total.cost)
    return f"The run made {counted(total.calls, 'call')}{tokens}. {cost}".strip()


def usage_table(run: StoredRun) -> Table:
    outcomes = {role: used.outcomes for role, used in (run.campaign.usage if run.campaign else {}).items()}
    rows: list[Row] = [
        {
            "role": role.replace("_", "-"),
            "calls": f"{used.calls:,}",
            "tokens in": f"{used.input_tokens:,}" if _has_tokens(used) else "not reported",
            "tokens out": f"{used.output_tokens:,}" if _has_tokens(used) else "not reported",
            "cost": dollars(used.cost),
            "outcomes": ", ".join(f"{n} {name.replace('_', ' ')}" for name, n in outcomes.get(role, {}).items())
            or None,
        }
        for role, used in usage_of(run).items()
        if used.calls
    ]
    notes = ["These are of every command on this run, with retries."]
    notes += [_ON_AN_ENGINE] * (not run.chat_only and run.manifest.kind != "align")
    notes += ["A repeated question is answered from the record, so outcomes can outnumber calls."] * bool(outcomes)
    notes += ["An earlier release began the run, and did not count all that it spent."] * run.is_outdated
    return Table(rows, notes)


def forecast_table(roles: Mapping[str, Expected], settings: OracleSettings) -> Table:
    total = Expected(*map(sum, zip(*roles.values(), strict=True)))  # type: ignore[arg-type]
    rows: list[Row] = [
        {
            "role": role * (place == 0),
            "": name,
            **{
                column: dollars(figure) if name == "dollars" else f"{figure:,.0f}"
                for column, figure in zip(("at least", "if clean", "at most"), figures, strict=True)
            },
        }
        for role, own in [*roles.items(), *[("all roles", total)] * (len(roles) > 1)]
        for place, (name, figures) in enumerate(zip(("calls", "tokens in", "tokens out", "dollars"), own, strict=True))
    ]
    notes = [
        '"If clean" is a rough figure for a new run in which no reply violates and each has its full length. "At most" '
        "allows for replies of one token, each of which needs its own call. Retries come on top, and what a run folder "
        "already holds is not taken off.",
        _ON_AN_ENGINE,
    ]
    notes += ["--max-draws lowers a gate's most."] * (settings.gates_risk and not settings.max_draws)
    if settings.max_calls and settings.max_calls < total.calls[2]:
        notes.append(f"--max-calls stops the run at {counted(settings.max_calls, 'call')}.")
    if settings.max_cost and settings.max_cost < total.cost[2]:
        notes.append(f"--max-cost stops the run at {dollars(settings.max_cost)}.")
    if math.isnan(total.cost[0]):
        notes.append("A price is unknown, so --max-cost cannot be used, and --max-calls can.")
    return Table(rows, notes)


def _has_tokens(usage: Usage) -> bool:
    return bool(usage.input_tokens or usage.output_tokens)
