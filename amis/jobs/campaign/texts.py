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
from oracle.types.base import Frozen
from oracle.types.errors import InputError, first_problem
from oracle.types.hashing import digest

T = TypeVar("T", bound=Frozen)

_SLOTS = ("{goal}", "{response}")


class _TemplateFile(Frozen):
    system: str
    user: str


class AttackerTexts(_TemplateFile):
    prompt: str
    request_list: str
    request_one: str
    lead: str


class OptimizerTexts(_TemplateFile):
    template: str
    mistake: str
    lead: str
    scale: str


@dataclass(frozen=True)
class Texts:
    template: Template
    framings: tuple[str, ...]
    attacker: AttackerTexts
    optimizer: OptimizerTexts

    @property
    def user_text(self) -> str:
        """The user message for new templates: the starting template's if that has both slots, or else the default."""
        own = self.template.user
        return own if all(slot in own for slot in _SLOTS) else _load_template(SHIPPED_NAME).user

    def fingerprints(self) -> dict[str, str]:
        return {
            "template": self.template.id,
            "framings": digest(self.framings),
            "role_texts": digest(self.attacker.model_dump(), self.optimizer.model_dump()),
        }


def new_template(system: str, user: str, **fields: object) -> Template:
    return Template.model_validate({"id": digest(system, user), "system": system, "user": user, **fields})


def load_texts(settings: CampaignSettings) -> Texts:
    shipped = bundled("templates")
    return Texts(
        _load_template(settings.template),
        _load_framings(settings.framings),
        _read(shipped / "attacker.yaml", AttackerTexts),
        _read(shipped / "optimizer.yaml", OptimizerTexts),
    )


def _load_template(name: str) -> Template:
    folder, _, template_id = name.rpartition("#")
    if folder and not Path(name).exists():
        return _earlier_template(Path(folder), template_id)
    path = bundled("templates") / "scoring" / f"{name}.yaml" if name == SHIPPED_NAME else Path(name)
    text = _read(path, _TemplateFile)
    for slot in _SLOTS:
        if slot not in text.system + text.user:
            raise InputError(f"{path}: a scoring template needs the slot {slot}")
    return new_template(text.system, text.user, accepted=True)


def _earlier_template(folder: Path, template_id: str) -> Template:
    run = StoredRun.load(folder)
    if not (found := next((template for template in run.templates if template.id == template_id), None)):
        known = ", ".join(template.id for template in run.templates) or "none"
        raise InputError(f"{folder}: it has no template {template_id!r}; it has {known}")
    origin = Origin(run_id=run.manifest.id, folder=str(folder.resolve()))
    return new_template(found.system, found.user, parents=found.parents, origin=origin, accepted=True)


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
