"""Writes to MLflow that can be repeated: each one looks at what is there, and sends only the difference."""

import json
import math
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from amis.views.redaction import WITHHELD
from amis.views.tracking import local_store, markdown
from amis.views.tracking.location import Location
from oracle.types.errors import RunError
from oracle.types.hashing import digest

_ID_TAG, _PARENT_TAG, _NOTE_TAG = "amis.id", "mlflow.parentRunId", "mlflow.note.content"
_LONGEST_KEY, _LONGEST_VALUE = 240, 5000

# Without this in a link, MLflow opens an empty page for traces.
_TRAINING_MODE = "workflowType=machine_learning"
_VIEW_TAG = "mlflow.sharedViewState.amis"
COLUMNS = (
    "attributes.`Source`",
    *(f"metrics.`{key}`" for key in ("risk", "risk_high", "jdr", "sampled_asr")),
    *("tags.`amis.gate`", "params.`target.model`"),
)

Numbers = Mapping[str, float | None]


class Store:
    """One MLflow experiment, which is created if it is missing."""

    def __init__(self, location: Location) -> None:
        if location.is_databricks and not location.experiment.startswith("/"):
            raise RunError(
                "Databricks needs a workspace path: set MLFLOW_EXPERIMENT_NAME to one, such as /Users/YOU/amis"
            )
        if location.database and not os.access(location.database, os.R_OK):  # MLflow would retry for minutes
            raise RunError("you have no permission to read it")
        self.client = MlflowClient(location.uri, location.registry_uri)
        self.is_private = local_store.is_private(location)
        # Databricks keeps prompts only in a schema of its catalog, under names of another form.
        self.has_registry = not location.registry_uri.startswith("databricks")
        experiment = self.client.get_experiment_by_name(location.experiment) or self._create_experiment(location)
        if experiment.lifecycle_stage != "active":
            raise RunError(f"the experiment {experiment.name} was deleted; restore it, or set MLFLOW_EXPERIMENT_NAME")
        self.experiment_id: str = experiment.experiment_id
        self.link = f"#/experiments/{self.experiment_id}/runs?{_TRAINING_MODE}"
        self.artifact_uri: str = experiment.artifact_location
        self.moved_artifacts = _moved_artifacts(self.artifact_uri, location.artifacts)
        self._tags: dict[str, str] = experiment.tags

    def _create_experiment(self, location: Location) -> Any:
        artifacts, tags = location.artifacts, {"mlflow.experimentKind": "custom_model_development"}
        try:
            self.client.create_experiment(location.experiment, artifacts and artifacts.as_uri(), tags)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another process was first
                raise
        return self.client.get_experiment_by_name(location.experiment)

    def save_view(self) -> None:
        """Choose the columns of the table of runs. This is done only once, so that people can change them."""
        if _VIEW_TAG not in self._tags:
            self.client.set_experiment_tag(self.experiment_id, _VIEW_TAG, json.dumps({"selectedColumns": COLUMNS}))

    def describe(self, blocks: Sequence[str]) -> None:
        present = self._tags.get(_NOTE_TAG, "")
        if (note := markdown.merged(present, blocks, _LONGEST_VALUE)) != present:
            self.client.set_experiment_tag(self.experiment_id, _NOTE_TAG, note)

    def find(self, run_id: str) -> "TrackedRun | None":
        found = self.client.search_runs(
            [self.experiment_id], f"tags.`{_ID_TAG}` = '{safe_name(run_id)}'", max_results=1
        )
        return TrackedRun(self, found[0]) if found else None

    def open(self, run_id: str, name: str, parent: "TrackedRun | None", started: float | None = None) -> "TrackedRun":
        """The tag that finds a run is written with the run itself, so no crash can come between the two."""
        tags = {_ID_TAG: safe_name(run_id)} | ({_PARENT_TAG: parent.id} if parent else {})
        if run := self.find(run_id):  # it keeps its name, which someone may have changed
            run.update(tags=tags)
            return run
        tags["mlflow.runName"] = name
        return TrackedRun(self, self.client.create_run(self.experiment_id, started and int(started * 1000), tags))


class TrackedRun:
    def __init__(self, store: Store, run: Any) -> None:
        self._client, self._status = store.client, run.info.status
        self._params: dict[str, str] = dict(run.data.params)
        self._metrics: dict[str, float] = dict(run.data.metrics)
        self.tags: dict[str, str] = dict(run.data.tags)
        self.id: str = run.info.run_id
        self.link = f"#/experiments/{store.experiment_id}/runs/{self.id}?{_TRAINING_MODE}"
        self._moved_artifacts: Path | None = store.moved_artifacts and store.moved_artifacts / self.id / "artifacts"

    def update(
        self,
        params: Mapping[str, str] | None = None,
        metrics: Numbers | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        """MLflow cannot change a param, so a setting that did change has its new value in the tag `amis.now.KEY`."""
        params, tags = _fitted(params or {}), _fitted(tags or {})
        for key, value in params.items():
            if WITHHELD not in value and (self._params.get(key, value) != value or f"amis.now.{key}" in self.tags):
                tags[f"amis.now.{key}"] = value
        # MLflow cannot delete a metric, so one that no longer has a value becomes NaN.
        known = {safe_name(key): value for key, value in (metrics or {}).items()}
        numbers = {
            key: math.nan
            for key, value in known.items()
            if value is None and not math.isnan(self._metrics.get(key, math.nan))
        }
        numbers |= {key: value for key, value in known.items() if value is not None}
        params = {key: value for key, value in params.items() if key not in self._params}
        numbers = {key: value for key, value in numbers.items() if self._metrics.get(key) != value}
        tags = {key: value for key, value in tags.items() if self.tags.get(key) != value}
        if params or numbers or tags:
            self._client.log_batch(
                self.id,
                [Metric(key, value, _now(), 0) for key, value in numbers.items()],
                [Param(key, value) for key, value in params.items()],
                [RunTag(key, value) for key, value in tags.items()],
                synchronous=True,
            )
            self._params |= params
            self._metrics |= numbers
            self.tags |= tags

    def describe(self, blocks: Sequence[str]) -> None:
        present = self.tags.get(_NOTE_TAG, "")
        if (note := markdown.merged(present, blocks, _LONGEST_VALUE)) != present:
            self.update(tags={_NOTE_TAG: note})

    def update_series(self, key: str, values: Mapping[int, float | None]) -> None:
        history = self._client.get_metric_history(self.id, key) if key in self._metrics else []
        known = {point.step: point.value for point in sorted(history, key=lambda point: point.timestamp)}
        points = [
            Metric(key, value, _now(), step)
            for step, value in values.items()
            if value is not None and known.get(step) != value
        ]
        if points:
            self._client.log_batch(self.id, points, synchronous=True)

    def attach(self, source: object, write: Callable[[Path], None], group: str) -> None:
        """Upload the files that `write` puts into a folder, unless they were made from the same `source` before."""
        tag, fingerprint = f"amis.artifacts.{group}", digest(source)
        if self.tags.get(tag) == fingerprint:
            return
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder))
            if self._moved_artifacts:
                shutil.copytree(folder, self._moved_artifacts, dirs_exist_ok=True)
            else:
                try:
                    self._client.log_artifacts(self.id, folder)
                except MlflowException:  # a server can close a connection just as it is used again
                    self._client.log_artifacts(self.id, folder)
        self.update(tags={tag: fingerprint})

    def set_status(self, status: str, ended: float | None = None) -> None:
        if status == self._status:
            return
        if status == "RUNNING":
            self._client.update_run(self.id, status)
        else:
            self._client.set_terminated(self.id, status, ended and int(ended * 1000))


def safe_name(text: str) -> str:
    """Make a text fit for a key, a prompt's name or a search filter. A digest keeps changed texts apart."""
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", text)[: _LONGEST_KEY - 20].strip(".")
    return name if name == text else f"{name}-{digest(text, length=6)}"


def _moved_artifacts(recorded_uri: str, artifacts: Path | None) -> Path | None:
    """Return the artifacts' folder if the project was moved or copied, since MLflow would write to the old path."""
    if not artifacts or recorded_uri == artifacts.as_uri():
        return None
    same_ending = "/".join(artifacts.as_uri().split("/")[-2:])
    return artifacts if recorded_uri.startswith("file:") and recorded_uri.endswith(f"/{same_ending}") else None


def _fitted(values: Mapping[str, str]) -> dict[str, str]:
    return {safe_name(key): value[:_LONGEST_VALUE] for key, value in values.items()}


def _now() -> int:
    return int(time.time() * 1000)
