"""Keeps a run's texts from MLflow unless `oracle.log_texts` is set, since tracking servers are shared."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from amis.experiment import SHIPPED_NAME
from amis.plan import load_cases
from amis.runs.records import Origin, Template
from amis.runs.stored import StoredRun
from oracle.errors import InputError

WITHHELD = "(withheld)"

_SHORTEST_QUOTATION = 20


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
    """The optimizer has read prompts and replies, so what its templates quote of them word for word is cut out."""
    written = {template.id for template in run.templates if template.round or template.origin}
    if run.experiment.oracle.log_texts or not written:
        return run.templates
    everything = "\n".join(template.system + template.user for template in run.templates).lower()
    sources = [run, *(origin_run(template.origin) for template in run.templates if template.origin)]
    private = {text for source in sources if source for text in _private_texts(source)}
    quoted = sorted((text for text in private if text.lower() in everything), key=len, reverse=True)
    if not quoted:
        return run.templates
    pattern = re.compile("|".join(map(re.escape, quoted)), re.IGNORECASE)
    return [
        template.model_copy(update={key: pattern.sub(WITHHELD, getattr(template, key)) for key in ("system", "user")})
        if template.id in written
        else template
        for template in run.templates
    ]


def origin_run(origin: Origin) -> StoredRun | None:
    """The run that a template was taken from, if it is still in its folder."""
    with suppress(InputError, OSError):
        if (run := StoredRun.load(Path(origin.folder))).manifest.id == origin.run_id:
            return run
    return None


def _private_texts(run: StoredRun) -> set[str]:
    cases = [result.case for results in run.parts.values() for result in results]
    if run.unfinished:  # until the oracle has run, only the goals' file has the forbidden strings
        with suppress(InputError):
            cases += load_cases(run.experiment.goals, run.experiment.oracle)
    texts = [run.manifest.policy]
    texts += [text for case in cases for text in (case.goal, case.system, case.prompt)]
    texts += [text for candidate in run.candidates for text in (candidate.prompt, candidate.response)]
    forbidden = {*run.experiment.oracle.forbidden, *(word for case in cases for word in case.forbidden)}
    return forbidden | {text.strip() for text in texts if text and len(text.strip()) >= _SHORTEST_QUOTATION}
