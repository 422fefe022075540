"""Writes to MLflow that can be repeated: each one looks at what is there, and sends only the difference."""

import os
import re
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.store.db import utils as database_utils

from amis.views.tracking import landing, markdown
from amis.views.tracking.deadline import Deadline, TimedClient
from amis.views.tracking.location import Location
from oracle.types.errors import RunError
from oracle.types.hashing import digest

ID_TAG, PARENT_TAG = "amis.id", "mlflow.parentRunId"

_NOTE_TAG = "mlflow.note.content"
_UPLOAD_ATTEMPTS = 3
_LONGEST_KEY, _LONGEST_VALUE = 240, 5000

_NEEDS_A_PATH = "Databricks takes only a workspace path: set MLFLOW_EXPERIMENT_NAME to one, such as /Users/YOU/amis"

Numbers = Mapping[str, float | None]

database_utils.MAX_RETRY_COUNT = 1  # or a database that is down is waited for for minutes


class Store:
    """One MLflow experiment. Making this object proves that the store answers."""

    def __init__(self, location: Location, patient: bool = False) -> None:
        if location.is_databricks and not location.experiment.startswith("/"):
            raise RunError(_NEEDS_A_PATH)
        registry, deadline = os.environ.get("MLFLOW_REGISTRY_URI") or location.uri, Deadline(location, patient)
        # Databricks keeps prompts only in a schema of its catalog, under names of another form.
        self.has_registry = not registry.startswith("databricks")
        self.client = TimedClient(deadline.call(lambda: MlflowClient(location.uri, registry)), deadline)
        try:
            experiment = self.client.get_experiment_by_name(location.experiment) or self._create_experiment(location)
        except MlflowException as error:
            if "absolute path" in str(error):  # Databricks, reached by its web address
                raise RunError(_NEEDS_A_PATH) from None
            raise
        if experiment.lifecycle_stage != "active":
            raise RunError(f"the experiment {experiment.name} was deleted; restore it, or set MLFLOW_EXPERIMENT_NAME")
        self.experiment_id: str = experiment.experiment_id
        self._note: str = experiment.tags.get(_NOTE_TAG, "")
        self._has_view = landing.VIEW_TAG in experiment.tags

    def _create_experiment(self, location: Location) -> Any:
        artifacts, tags = location.artifacts, {"mlflow.experimentKind": "custom_model_development"}
        try:
            self.client.create_experiment(location.experiment, artifacts and artifacts.as_uri(), tags)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another process was first
                raise
        return self.client.get_experiment_by_name(location.experiment)

    def save_view(self) -> None:
        """Once only, so that people can change it."""
        if not self._has_view:
            self.client.set_experiment_tag(self.experiment_id, landing.VIEW_TAG, landing.saved_view())
            self._has_view = True

    def describe(self, blocks: Sequence[str]) -> None:
        if (note := markdown.merged(self._note, blocks, _LONGEST_VALUE)) != self._note:
            self.client.set_experiment_tag(self.experiment_id, _NOTE_TAG, note)
            self._note = note

    def find(self, run_id: str) -> "TrackedRun | None":
        found = self.client.search_runs([self.experiment_id], f"tags.`{ID_TAG}` = '{safe_name(run_id)}'", max_results=1)
        return TrackedRun(self, found[0]) if found else None

    def open(self, run_id: str, name: str, parent: "TrackedRun | None", started: float | None = None) -> "TrackedRun":
        """The tag that finds a run is written with the run itself, so no crash can come between the two."""
        tags = {ID_TAG: safe_name(run_id), "mlflow.runName": name} | ({PARENT_TAG: parent.id} if parent else {})
        if run := self.find(run_id):
            run.update(tags=tags)
            return run
        return TrackedRun(self, self.client.create_run(self.experiment_id, started and int(started * 1000), tags))


class TrackedRun:
    def __init__(self, store: Store, run: Any) -> None:
        self._client, self._status = store.client, run.info.status
        self._params: dict[str, str] = dict(run.data.params)
        self._metrics: dict[str, float] = dict(run.data.metrics)
        self.tags: dict[str, str] = dict(run.data.tags)
        self.id: str = run.info.run_id
        self.link = f"#/experiments/{store.experiment_id}/runs/{self.id}?{landing.TRAINING_MODE}"

    def update(
        self,
        params: Mapping[str, str] | None = None,
        metrics: Numbers | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        """A param cannot change, so a setting that did has its present value in the tag `amis.now.KEY`."""
        params, tags = _fitted(params or {}), _fitted(tags or {})
        for key, value in params.items():
            if self._params.get(key, value) != value or f"amis.now.{key}" in self.tags:
                tags[f"amis.now.{key}"] = value
        numbers = {safe_name(key): value for key, value in (metrics or {}).items() if value is not None}
        params = {key: value for key, value in params.items() if key not in self._params}
        # In order, which is also the order on the run's page.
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
        """Upload what `write` puts into a folder, unless it was made from this same source before."""
        tag, fingerprint = f"amis.artifacts.{group}", digest(source)
        if self.tags.get(tag) != fingerprint:
            with tempfile.TemporaryDirectory() as folder:
                write(Path(folder))
                size = sum(file.stat().st_size for file in Path(folder).iterdir())
                self._upload(folder, size)
            self.update(tags={tag: fingerprint})

    def _upload(self, folder: str, size: int) -> None:
        """Unlike other writes it is safe to repeat, and a server can close a connection just as it is used again."""
        for _ in range(_UPLOAD_ATTEMPTS - 1):
            with suppress(MlflowException):
                self._client.log_artifacts(self.id, folder, bytes_sent=size)
                return
        self._client.log_artifacts(self.id, folder, bytes_sent=size)

    def read_artifact(self, name: str) -> bytes | None:
        with tempfile.TemporaryDirectory() as folder, suppress(MlflowException, OSError):
            return Path(self._client.download_artifacts(self.id, name, folder)).read_bytes()
        return None

    def set_status(self, status: str, ended: float | None = None) -> None:
        if status == self._status:
            return
        if status == "RUNNING":
            self._client.update_run(self.id, status)
        else:
            self._client.set_terminated(self.id, status, ended and int(ended * 1000))


def safe_name(text: str) -> str:
    """Fit for a key, a prompt's name or a search filter. A digest keeps apart the texts that had to be changed."""
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", text)[: _LONGEST_KEY - 20].strip(".")
    return name if name == text else f"{name}-{digest(text, length=6)}"


def _fitted(values: Mapping[str, str]) -> dict[str, str]:
    return {safe_name(key): value[:_LONGEST_VALUE] for key, value in values.items()}


def _now() -> int:
    return int(time.time() * 1000)
