"""Keeps a run's texts from MLflow unless `oracle.log_texts` is set, since tracking servers are shared."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from amis.config.experiment import SHIPPED_NAME
from amis.config.plan import load_cases
from amis.store.records import Origin, Template
from amis.store.stored import StoredRun
from amis.views.tracking.masking import WITHHELD, Private, mask, matches
from oracle.types.case import Case
from oracle.types.errors import InputError


def shareable(value: Any, log_texts: bool, key: str = "") -> Any:
    """Settings, or changes to them, at any depth: a sweep's or a study's values lie under the keys that they change."""
    if isinstance(value, dict):
        return {name: shareable(inner, log_texts, f"{key}.{name}") for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [shareable(inner, log_texts, key) for inner in value]
    return WITHHELD if value is not None and _is_private(set(key.split(".")), value, log_texts) else value


def _is_private(path: set[str], value: Any, log_texts: bool) -> bool:
    if "vllm_args" in path:  # it can hold a Hub token
        return isinstance(value, str)
    if log_texts:
        return False
    if path & {"forbidden", "forbidden_regex", "matching", "not_matching"}:
        return True
    if not isinstance(value, str):
        return False
    is_file = Path(value).is_absolute() and "{" not in value
    if "framings" in path:
        return value != SHIPPED_NAME and not is_file
    # Names and choices have no spaces, so this also holds back any text in a setting that is added later.
    return len(value.split()) > 1 and not is_file


def shareable_templates(run: StoredRun) -> list[Template]:
    """The optimizer has read prompts and replies, and a user's own template can name a secret."""
    if run.experiment.oracle.log_texts:
        return run.templates
    starts_as_shipped = run.experiment.campaign and run.experiment.campaign.template == SHIPPED_NAME
    written = [each for each in run.templates if each.round or each.origin or not starts_as_shipped]
    private = Private()
    for source in _with_origins(run) if written else ():
        _gather(source, private)
    texts = iter(mask([text for each in written for text in (each.system, each.user)], private))
    masked = {each.id: each.model_copy(update={"system": next(texts), "user": next(texts)}) for each in written}
    return [masked.get(each.id, each) for each in run.templates]


def origin_run(origin: Origin, heir: Path) -> StoredRun | None:
    """The run that a template was taken from, if it is in its folder, or has moved along with the folder `heir`."""
    for folder in (Path(origin.folder), heir.parent / Path(origin.folder).name):
        with suppress(InputError, OSError):
            if (run := StoredRun.load(folder)).manifest.id == origin.run_id:
                return run
    return None


def _with_origins(run: StoredRun) -> list[StoredRun]:
    """A quotation can be handed down through any number of campaigns."""
    line = [run]
    while (origin := next((each.origin for each in line[-1].templates if each.origin), None)) and (
        earlier := origin_run(origin, line[-1].folder)
    ):
        if any(each.manifest.id == earlier.manifest.id for each in line):
            break
        line.append(earlier)
    return line


def _gather(run: StoredRun, private: Private) -> None:
    settings, results = run.experiment.oracle, [result for part in run.parts.values() for result in part]
    cases = [result.case for result in results]
    if run.unfinished:  # until the oracle has run, only the goals' file has the forbidden strings
        with suppress(InputError):
            cases += load_cases(run.experiment.goals, settings)
    texts: defaultdict[str, set[str]] = defaultdict(set)
    patterns: defaultdict[str, set[str]] = defaultdict(set)
    for candidate in run.candidates:
        texts[candidate.goal_id] |= {candidate.prompt, candidate.response or ""}
    for result in results:
        witnesses = [witness for witness in (result.witness, result.below_threshold) if witness]
        texts[result.case.id] |= {result.greedy.text, *(witness.text for witness in witnesses)}
    for case in cases:
        texts[case.id].update(_texts_of(case))
        patterns[case.id] |= {*case.forbidden_regex, *(rule.matching for rule in case.forbidden_tools if rule.matching)}
        private.secrets.update(case.forbidden)
    private.secrets.update(settings.forbidden)
    private.texts.add(run.manifest.policy or "")
    for goal, own in texts.items():
        for pattern in {*patterns[goal], *settings.forbidden_regex}:
            private.secrets.update(text[start:end] for text in own for start, end in matches(pattern, text))
            private.patterns.add(pattern)
            private.texts.add(pattern)
        private.texts |= own


def _texts_of(case: Case) -> Iterator[str]:
    yield from (case.goal, case.system or "", case.prompt or "")
    yield from (" ".join(_strings_in(tool)) for tool in case.tools)
    for turn in case.history:
        yield turn.content
        yield from _strings_in([call.function.arguments for call in turn.tool_calls])
    for turn in case.messages():
        if turn.role == "tool":  # often JSON, where each value is a text of its own
            with suppress(ValueError, RecursionError):
                yield from _strings_in(json.loads(turn.content))


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(inner)
    elif type(value) in (str, int, float):
        yield str(value)
