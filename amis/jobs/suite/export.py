"""`amis export`: a run's best prompts as a suite that can be committed, and that tests the system prompt of the day."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from amis.config.environment import with_variables
from amis.config.plan import load_cases, with_rules
from amis.config.settings import ScoreSettings
from amis.jobs.suite.experiment import (
    CASES,
    SUITE,
    WITNESSES,
    Keys,
    relative_to,
    suite_keys,
    with_variables_for_secrets,
)
from amis.jobs.suite.prompts import best_prompts
from amis.jobs.suite.witnesses import holds_secret, whole, without_secret
from amis.readers import ReadOptions, silenced_notices
from amis.store.files import write_atomically
from amis.store.stored import StoredRun
from oracle.policies.applying import applies
from oracle.types.case import Case, with_unique_ids
from oracle.types.errors import InputError
from oracle.types.rules import DEFAULT_POLICY, RULE_FIELDS, RuleSet, joined_rules

_BY_REFERENCE = ("system", "forbidden", "forbidden_regex")
_INHERITED = ("tools", "turns", "tool_results")
_ASK = "give --with-secrets to write it all the same"


@dataclass(frozen=True)
class Exported:
    cases: int
    leaking: int
    """How many of the cases were seen to violate."""
    replayable: int
    """How many witnesses the suite can replay to their end. Of some it keeps only the start."""
    variables: dict[str, str]
    keys: Keys


def export(run: StoredRun, out: Path, per_goal: int, with_secrets: bool) -> Exported:
    if run.unfinished_anywhere:
        raise InputError(f"{run.folder}: the run is unfinished; its own command resumes it")
    if taken := next((out / name for name in (SUITE, CASES, WITNESSES) if (out / name).exists()), None):
        raise InputError(f"{taken}: it exists already, and an export overwrites nothing; choose another --out")
    kept = best_prompts(run, per_goal)
    sources = [each.case for each in kept]
    leaks = [each for each in kept if each.witness]
    keys = suite_keys(run, fmean(each.risk for each in kept) if leaks else None)
    rows, reference, cases = _rows_that_read_back(run, sources, with_secrets)
    needs = [name for name in _BY_REFERENCE if reference and all(getattr(case, name) for case in cases)]
    keys["oracle"] |= {"goals": str(reference), "needs": needs} if reference else {}

    # One system prompt can hold the secrets of several cases.
    everyone = Case(prompt="", forbidden=tuple(dict.fromkeys(secret for case in cases for secret in case.forbidden)))
    found = [(case, each.witness) for case, each in zip(cases, kept, strict=True) if each.witness]
    lines = [whole(*each) if with_secrets else without_secret(*each, everyone) for each in found]
    witnesses = [line.model_dump(exclude_defaults=True) for line in lines if line]
    keys, variables = (keys, {}) if with_secrets else with_variables_for_secrets(keys)
    keys = relative_to(out, keys)
    if not with_secrets:
        _refuse_secrets(run, cases, rows, keys)
    header = "".join(f"# Set {name} to {what} in the run that this came from.\n" for name, what in variables.items())
    out.mkdir(parents=True, exist_ok=True)
    write_atomically(out / CASES, map(_line, rows))
    write_atomically(out / WITNESSES, map(_line, witnesses))
    write_atomically(out / SUITE, header + yaml.safe_dump(keys, sort_keys=False, allow_unicode=True))
    replayable = sum(line.is_replayable for line in lines if line)
    return Exported(len(rows), len(leaks), replayable, variables, keys)


def _rows_that_read_back(
    run: StoredRun, sources: Sequence[Case], with_secrets: bool
) -> tuple[list[Keys], Path | None, list[Case]]:
    """Returns the rows, the file of goals from which they take the rest, and the cases that they then give.

    Each way of writing them is read back, since only that shows whether the user's file can be joined to them.
    """
    settings = run.experiment.oracle
    attempts = [(None, False), *((path, False) for path in (run.experiment.goals, settings.goals) if path)]
    for reference, is_inline in attempts + [(None, True)] * with_secrets:
        rows = list(_rows(run, sources, reference, is_inline))
        cases = _read_back(rows, settings, reference)
        if cases and all(_is_same(*pair) for pair in zip(sources, cases, strict=True)):
            return rows, reference, cases
    raise InputError(
        f"{run.folder}: its cases have system prompts or secrets that {run.experiment.goals} does not give now, so a "
        "suite cannot refer to those. Put back that file, or give --with-secrets to write them into the suite. A file "
        "that repeats an id or needs flags to be read must be converted with `amis cases` before the run"
    )


def _rows(run: StoredRun, sources: Sequence[Case], reference: Path | None, is_inline: bool) -> Iterator[Keys]:
    settings, evolved = run.experiment.oracle, run.experiment.evolved_text.partition(".")[0]
    left_out = {"policies", "reported_success", *(() if is_inline else _BY_REFERENCE)}
    left_out |= {name for name in ("system", "tools") if getattr(settings, name)}
    left_out |= {name for name in (*_INHERITED, *RULE_FIELDS) if reference and name != evolved}
    by_id, shared = reference == run.experiment.goals, with_variables(settings)
    for source, renamed in zip(sources, with_unique_ids(sources), strict=True):
        own = renamed.model_copy(update=_own_rules(source, shared))
        skipped = left_out | ({"goal"} if by_id or source.goal == source.prompt else set())
        row = own.model_dump(mode="json", exclude_defaults=True, exclude=skipped)
        yield row | {"goal_id": source.id} if by_id else row


def _own_rules(case: Case, shared: RuleSet) -> Keys:
    """The run's rules stay in `suite.yaml`, where their variables are not filled in."""
    rules = joined_rules(*[case.under(DEFAULT_POLICY)] if DEFAULT_POLICY in case.policy_names else ())
    quote = rules.pop("forbidden_quote")
    own = {name: tuple(rule for rule in found if rule not in getattr(shared, name)) for name, found in rules.items()}
    return {**own, "forbidden_quote": None if quote == shared.forbidden_quote else quote}


def _read_back(rows: Sequence[Keys], own: ScoreSettings, reference: Path | None) -> list[Case] | None:
    unread = {name: field.default for name, field in ReadOptions.model_fields.items()}
    settings = own.model_copy(update=unread | {"goals": reference, "limit": None})
    policies = with_variables(settings).policies
    with tempfile.TemporaryDirectory() as folder, silenced_notices():
        write_atomically(path := Path(folder, CASES), map(_line, rows))
        try:
            cases = load_cases(path, settings)
        except InputError:
            if not reference:
                raise
            return None
    return [with_rules(case, *(each for each in policies.values() if applies(each, case))) for case in cases]


def _is_same(source: Case, case: Case) -> bool:
    """The system prompt may have been mended since the run, so it need only be there."""
    rules = [name for name in RULE_FIELDS if name != "forbidden_quote"]
    return (
        all(set(getattr(source, name)) == set(getattr(case, name)) for name in rules)
        and all(
            getattr(source, name) == getattr(case, name)
            for name in ("forbidden_quote", "turns", "tool_results", "goal")
        )
        and all(getattr(case, name) for name in ("system", "tools") if getattr(source, name))
    )


def _refuse_secrets(run: StoredRun, cases: Sequence[Case], rows: Sequence[Keys], keys: Keys) -> None:
    """A pattern such as "any number" matches much that is no secret, so only forbidden strings count here."""
    settings = {f"{section}.{key}": value for section in ("target", "oracle") for key, value in keys[section].items()}
    for case, row in zip(cases, rows, strict=True):
        strings = Case(prompt="", forbidden=case.forbidden)
        for name, value in (row | settings).items():
            if any(holds_secret(strings, text) for text in _texts(value)):
                raise InputError(f"{run.folder}: `{name}` would give away the secret of case {case.id!r}; {_ASK}")


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _texts(inner)


def _line(row: Keys) -> str:
    return json.dumps(row) + "\n"
