"""Gives the models of a stored run, which may be someone else's, only as far as this command's own flags allow.

So `run.json` alone cannot make amis run code, send a key or contact a server.
"""

import shlex
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from amis.config.experiment import flag_for, settings_from_flags
from amis.store.stored import StoredRun
from oracle.types.errors import InputError, first_problem
from oracle.types.settings import Judging, ModelSettings, OracleSettings

Flags = Mapping[str, Any]
"""The settings that this command was given as flags, by their dotted keys."""

_ROLES, _POLICIES = ("judge", "second_judge"), "oracle.policies"
_ONLY_FROM_FLAGS = {"api_base", "api_key_env", "trust_remote_code", "vllm_args"}


def with_allowed_judges(run: StoredRun, flags: Flags) -> OracleSettings:
    """The judges' flags stand for every policy's judge, unless `--policies` gives that policy one of its own."""
    given = settings_from_flags({_POLICIES: flags[_POLICIES]}).policies if _POLICIES in flags else {}

    def allowed(judging: Judging, may_be_added: bool) -> dict[str, ModelSettings]:
        return {
            role: allowed_model(run, f"oracle.{role}", getattr(judging, role), flags)
            for role in _ROLES
            if getattr(judging, role) or (may_be_added and f"oracle.{role}.model" in flags)
        }

    settings, policies = run.oracle_settings, {}
    for name, policy in settings.policies.items():
        own = {role: getattr(given[name], role) for role in _ROLES} if name in given and given[name].judge else None
        policies[name] = policy.model_copy(update=own or allowed(policy, may_be_added=False))
    return settings.model_copy(update=allowed(settings, may_be_added=not policies) | {"policies": policies})


def allowed_model(run: StoredRun, key: str, stored: ModelSettings | None, flags: Flags) -> ModelSettings:
    """Returns the stored model with the flags applied or, if they name another model, that one."""
    given = {name.removeprefix(f"{key}."): value for name, value in flags.items() if name.startswith(f"{key}.")}
    if stored and given.get("model", stored.model) == stored.model:
        _require_flags(run, key, stored, given)
        given = stored.model_dump(exclude=_ONLY_FROM_FLAGS) | given
    try:
        return ModelSettings.model_validate(given)
    except ValidationError as error:
        path, cause = first_problem(error)
        raise InputError(f"{flag_for('.'.join([key, *path]))}: {cause}") from None


def _require_flags(run: StoredRun, key: str, stored: ModelSettings, given: Flags) -> None:
    needed = ["engine", "model"] if stored.chat_only else []
    needed += [name for name in ("api_base", "trust_remote_code") if getattr(stored, name)]
    if given.keys() >= set(needed):
        return
    words = [word for name in needed for word in (flag_for(f"{key}.{name}"), getattr(stored, name)) if word is not True]
    with_key = f", and {flag_for(f'{key}.api_key_env')} if it needs a key" if stored.api_key_env else ""
    or_file = (
        "; or give --policies with your own file" if key.startswith("oracle") and run.oracle_settings.policies else ""
    )
    raise InputError(
        f"{run.folder}: its {key.rpartition('.')[2].replace('_', ' ')} runs code or contacts a server, which a stored "
        f"run cannot ask for by itself. If you trust it, give {shlex.join(words)}{with_key}{or_file}"
    )
