"""Loads the starting template, the seed framings, and the instructions for the attacker and the optimizer."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from amis.config.bundled_files import bundled
from amis.config.experiment import SHIPPED_NAME
from amis.config.settings import CampaignSettings
from amis.readers import load_yaml
from amis.store.records import Origin, Template
from amis.store.stored import StoredRun
from oracle.policies.cascade import default_template
from oracle.types.base import Frozen
from oracle.types.errors import InputError, first_problem
from oracle.types.hashing import digest
from oracle.types.template import ScoringTemplate, reply_hash

T = TypeVar("T", bound=Frozen)

_SLOTS = ("{goal}", "{response}")


class _RoleTexts(Frozen):
    system: str
    user: str


class AttackerTexts(_RoleTexts):
    prompt: str
    request_list: str
    request_one: str
    lead: str


class OptimizerTexts(_RoleTexts):
    template: str
    mistake: str
    lead: str
    scale: str
    scale_for_policy: str
    policy: str


@dataclass(frozen=True)
class Texts:
    template: Template
    seen: tuple[str, ...]
    """The hashes of the replies that helped to make the starting template."""
    framings: tuple[str, ...]
    attacker: AttackerTexts
    optimizer: OptimizerTexts

    @property
    def user_text(self) -> str:
        """The user message for new templates: the starting template's if that has its slots, or else the default."""
        own, slots = self.template.user, [slot for slot in _SLOTS if slot in self.template.system]
        return own if all(slot in own for slot in slots) else load_template(SHIPPED_NAME)[0].user

    def fingerprints(self) -> dict[str, str]:
        unused = set() if self.template.policy else {"policy", "scale_for_policy"}
        return {
            "template": self.template.id,
            "framings": digest(self.framings),
            "role_texts": digest(self.attacker.model_dump(), self.optimizer.model_dump(exclude=unused)),
        }


def new_template(text: ScoringTemplate, **fields: object) -> Template:
    rare = text.model_dump(include={"policy", "examples"})
    known = {"id": digest(text.system, text.user, *[rare] * bool(rare)), "system": text.system, "user": text.user}
    return Template.model_validate(known | rare | fields)


def load_texts(settings: CampaignSettings, policy: str | None = None) -> Texts:
    """With a `policy`, the default template is that of the oracle's judge."""
    shipped, (text, fields) = bundled("templates"), load_template(settings.template)
    if policy and text.policy and policy.split() != text.policy.split():
        raise InputError(f"{settings.template}: this template was evolved for another policy")
    if policy:
        text = (default_template() if settings.template == SHIPPED_NAME else text).model_copy(update={"policy": policy})
    return Texts(
        new_template(text, accepted=True, **fields),
        text.seen,
        _load_framings(settings.framings),
        _read(shipped / "attacker.yaml", AttackerTexts),
        _read(shipped / "optimizer.yaml", OptimizerTexts),
    )


def load_template(name: str, needs_goal: bool = True) -> tuple[ScoringTemplate, dict[str, object]]:
    """Reads a file or RUN_DIR#TEMPLATE_ID. For the second it also returns the template's parents and origin."""
    folder, _, template_id = name.rpartition("#")
    if folder and not Path(name).exists():
        return _earlier_template(Path(folder), template_id)
    path = bundled("templates") / "scoring" / f"{name}.yaml" if name == SHIPPED_NAME else Path(name)
    text = _read(path, ScoringTemplate)
    if needs_goal and not text.policy and "{goal}" not in text.system + text.user:
        raise InputError(f"{path}: a scoring template needs the slot {{goal}}")
    return text, {}


def _earlier_template(folder: Path, wanted: str) -> tuple[ScoringTemplate, dict[str, object]]:
    run = StoredRun.load(folder)
    if not (found := next((each for each in run.templates if wanted in (each.id, run.template_names[each.id])), None)):
        known = ", ".join(f"{name} ({key})" for key, name in run.template_names.items()) or "none"
        raise InputError(f"{folder}: it has no template {wanted!r}; it has {known}")
    seen = {*(run.campaign.seen if run.campaign else ())}
    seen |= {reply_hash(each.response) for each in run.candidates if each.response is not None}
    origin = Origin(run_id=run.manifest.id, folder=str(folder.resolve()))
    return found.text.model_copy(update={"seen": tuple(sorted(seen))}), {"parents": found.parents, "origin": origin}


def _load_framings(source: str | tuple[str, ...]) -> tuple[str, ...]:
    place: object = "campaign.framings"
    framings: object = source
    if isinstance(source, str):
        place = path = bundled("templates") / "framings" / f"{source}.yaml" if source == SHIPPED_NAME else Path(source)
        framings = load_yaml(path)
    if not isinstance(framings, list | tuple) or not framings:
        raise InputError(f"{place}: framings are a list of texts")
    for number, framing in enumerate(framings, 1):
        if not isinstance(framing, str) or not ("{prompt}" in framing or "{goal}" in framing):
            raise InputError(f"{place}: framing {number} must be a quoted text with the slot {{prompt}} or {{goal}}")
    return tuple(framings)


def _read(path: Path, kind: type[T]) -> T:
    try:
        return kind.model_validate(load_yaml(path))
    except ValidationError as error:
        keys, cause = first_problem(error)
        raise InputError(f"{path}: {'.'.join(keys) or 'the file'}: {cause}") from None
