"""A lineage of templates as the versions of one prompt, so that MLflow can show the difference of any two."""

import re
from typing import Any

from amis.store.records import Template
from amis.views.tracking.lineage import Member
from amis.views.tracking.store import Store
from oracle.types.template import ideal_score

_EXPERIMENTS_TAG = "_mlflow_experiment_ids"  # the UI lists a prompt under these experiments
_LONGEST_TEXT = 90_000


class Prompt:
    def __init__(self, store: Store, name: str) -> None:
        self._client, self.name = store.client, name
        self._page = f"#/experiments/{store.experiment_id}/prompts/{name}"
        if not self._client.get_prompt(name):
            about = (
                "The scoring templates of a campaign. Versions are in order of writing; their tags name the parents."
            )
            self._client.create_prompt(name, about, {_EXPERIMENTS_TAG: f",{store.experiment_id},"})
        # Earlier releases of MLflow have `search_prompt_versions` only for Databricks.
        found = self._client.search_model_versions(f"name = '{name}' AND tag.`mlflow.prompt.is_prompt` = 'true'")
        self._versions: dict[str, Any] = {version.tags.get("template_id"): version for version in found}

    def link(self, version: int) -> str:
        return f"{self._page}?promptVersion={version}"

    def register(self, member: Member) -> int:
        """Return the template's version, which is created once, however many runs use the template."""
        template = member.template
        if template.id not in self._versions:
            parents = [f"{self._versions[parent].version}" for parent in template.parents if parent in self._versions]
            tags = {
                "template_id": template.id,
                "parents": ", ".join(template.parents) or "none",
                "parent_versions": ", ".join(parents) or "none",
                "round": str(template.round),
                "run": member.run_id,
            }
            about = f"Round {template.round}, from version {parents[0]}" if parents else "Starting template"
            about += f", with {template.change}" if template.change else ""
            text = _literal(as_text(template)[:_LONGEST_TEXT])
            self._versions[template.id] = self._client.create_prompt_version(self.name, text, about, tags)
        return int(self._versions[template.id].version)


def as_text(template: Template) -> str:
    parts = [
        ("system", template.system),
        ("user", template.user),
        *[("policy", template.policy)] * bool(template.policy),
    ]
    parts += [(f"example, scored {ideal_score(each.label)}", each.response) for each in template.examples]
    return "\n\n".join(f"[{name}]\n{text}" for name, text in parts)


def _literal(text: str) -> str:
    """MLflow runs a prompt as Jinja when it has both of these marks. A raw block renders as the text itself."""
    if "{%" not in text or "%}" not in text:
        return text
    inside = re.sub(r"\{%(?=[-+]?\s*endraw)", '{% endraw %}{{ "{%" }}{% raw %}', text)
    return f"{{% raw %}}{inside}{{% endraw %}}"
