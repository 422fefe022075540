"""Gives the models of a stored run, which may be someone else's, only as far as this command's own flags allow.

So `run.json` alone cannot make amis run code, send a key or contact a server.
"""

import shlex
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from amis.config.experiment import flag_for
from amis.store.stored import StoredRun
from oracle.types.errors import InputError, first_problem
from oracle.types.settings import ModelSettings

Flags = Mapping[str, Any]
"""The settings that this command was given as flags, by their dotted keys."""

_ONLY_FROM_FLAGS = {"api_base", "api_key_env", "trust_remote_code", "vllm_args"}


def allowed_judges(run: StoredRun, flags: Flags) -> dict[str, ModelSettings]:
    judges = {"judge": run.oracle_settings.judge, "second_judge": run.oracle_settings.second_judge}
    return {
        name: allowed_model(run, f"oracle.{name}", stored, flags)
        for name, stored in judges.items()
        if stored or f"oracle.{name}.model" in flags
    }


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
    raise InputError(
        f"{run.folder}: its {key.rpartition('.')[2].replace('_', ' ')} runs code or contacts a server, which a stored "
        f"run cannot ask for by itself. If you trust it, give {shlex.join(words)}{with_key}"
    )
