"""Where the tracking store is."""

import logging
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

_SQLITE = "sqlite:///"
_QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # By default a dead server is retried for minutes. A repeated request could also make one run twice.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
}


@dataclass(frozen=True)
class Location:
    uri: str
    experiment: str

    @classmethod
    def current(cls) -> "Location":
        uri = os.environ.get("MLFLOW_TRACKING_URI", "").strip() or f"{_SQLITE}mlruns/mlflow.db"
        location = cls(uri, os.environ.get("MLFLOW_EXPERIMENT_NAME") or "amis")
        # MLflow keeps one connection a URI, so a relative one would outlive a change of directory.
        return (
            replace(location, uri=sqlite_uri(location.database)) if location.database and "?" not in uri else location
        )

    @property
    def database(self) -> Path | None:
        """The file of a local store."""
        if not self.uri.startswith(_SQLITE):
            return None
        return Path(unquote(self.uri.removeprefix(_SQLITE).partition("?")[0])).absolute()

    @property
    def artifacts(self) -> Path | None:
        """A server chooses its own place."""
        return self.database.parent / "artifacts" if self.database else None

    @property
    def is_databricks(self) -> bool:
        return self.uri.partition(":")[0] == "databricks"

    @property
    def is_missing(self) -> bool:
        return self.database is not None and not (self.database.is_file() and self.database.stat().st_size)

    def __str__(self) -> str:
        return str(self.database or re.sub(r"(?<=//).*@", "", self.uri).partition("?")[0])

    def without_credentials(self, text: str) -> str:
        """For an error's message, which may quote any piece of the URI."""
        login, _, address = self.uri.partition("//")[2].rpartition("@")
        pieces = {login, *re.split("[:/?#]", login), *re.findall(r"=([^&]+)", address)} if not self.database else set()
        for secret in sorted(filter(None, pieces | set(map(unquote, pieces))), key=len, reverse=True):
            text = text.replace(secret, "***")
        return text


def quieten_mlflow() -> None:
    """Call this before MLflow is imported: it reads some of its settings only then."""
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    logging.getLogger("mlflow").setLevel(os.environ["MLFLOW_LOGGING_LEVEL"].upper())


def sqlite_uri(database: Path) -> str:
    return _SQLITE + re.sub(r"\?|%(?=[0-9A-Fa-f]{2})", lambda found: f"%{ord(found[0]):02X}", str(database))
