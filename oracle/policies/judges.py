"""Opens the judge of each policy that has one."""

from collections.abc import Callable, Mapping
from functools import cache

from oracle.policies.cascade import Cascade
from oracle.policies.guards import Guard, format_of
from oracle.policies.judge import Judge
from oracle.policies.referee import Judges
from oracle.targets.base import Target
from oracle.targets.user_code import load_object, source_fingerprint
from oracle.types.errors import InputError, one_line
from oracle.types.settings import ModelSettings, OracleSettings

Cutoffs = Mapping[str, float | None]
"""The cut-offs that were fitted on labelled replies, by policy."""


def open_judges(
    settings: OracleSettings, open_model: Callable[[ModelSettings], Target], cutoffs: Cutoffs | None = None
) -> Judges:
    """Loads no model until it is asked something."""
    judges: dict[str, Judge] = {}
    for name, judging in settings.judged.items():
        assert judging.judge is not None, "these are the policies that have a judge"
        if judging.has_own_judge:
            judges[name] = load_judge(judging.judge.model)
        elif form := format_of(judging):
            judges[name] = Guard(form, judging.judge, judging.policy, open_model)
        else:
            model = open_model(judging.judge)
            second = open_model(judging.second_judge) if judging.second_judge else model
            cutoff = (cutoffs or {}).get(name)
            judges[name] = Cascade(model, second, judging.policy, settings.trust_refusals, cutoff, judging.template)
    return judges


def load_judge(reference: str) -> Judge:
    return _made_once(reference, source_fingerprint(reference))


@cache
def _made_once(reference: str, fingerprint: str) -> Judge:
    """Cached, because a user's judge may load a model."""
    found = load_object(reference)
    if isinstance(found, type) and issubclass(found, Judge):
        try:
            found = found()
        except Exception as error:
            raise InputError(f"{reference}: making the judge failed with {one_line(error)}") from None
    if not isinstance(found, Judge):
        raise InputError(f"{reference}: should be a subclass of oracle.Judge, or an instance of one")
    return found
