"""Where the tracking store is, and the settings with which MLflow reaches it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

DEFAULT_DATABASE = Path("mlruns/mlflow.db")

_SQLITE = "sqlite:///"
_MLFLOW_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    # By default MLflow retries a dead server for minutes. A repeated request could also create a run twice.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
}


@dataclass(frozen=True)
class Location:
    uri: str
    registry_uri: str
    experiment: str

    @classmethod
    def current(cls) -> "Location":
        uri = os.environ.get("MLFLOW_TRACKING_URI", "").strip() or f"{_SQLITE}{DEFAULT_DATABASE}"
        # MLflow keeps one connection for each URI, so a relative one would outlive a change of directory.
        if (database := _database_of(uri)) and "?" not in uri:
            uri = sqlite_uri(database)
        return cls(
            uri, os.environ.get("MLFLOW_REGISTRY_URI") or uri, os.environ.get("MLFLOW_EXPERIMENT_NAME") or "amis"
        )

    @property
    def database(self) -> Path | None:
        """The SQLite file of a local store, or None for a server."""
        return _database_of(self.uri)

    @property
    def artifacts(self) -> Path | None:
        return self.database and self.database.parent / "artifacts"

    @property
    def is_databricks(self) -> bool:
        return self.uri.partition(":")[0] == "databricks"

    @property
    def is_missing(self) -> bool:
        return self.database is not None and not (self.database.is_file() and self.database.stat().st_size)

    def __str__(self) -> str:
        return str(self.database or re.sub(r"(?<=//).*@", "", self.uri).partition("?")[0])

    def without_credentials(self, text: str) -> str:
        """Hide the URI's login and query in an error's message, which may quote any piece of them."""
        login, _, address = self.uri.partition("//")[2].rpartition("@")
        pieces = {login, *re.split("[:/?#]", login), *re.findall(r"=([^&]+)", address)} if not self.database else set()
        for secret in sorted(filter(None, pieces | set(map(unquote, pieces))), key=len, reverse=True):
            text = text.replace(secret, "***")
        return text


def configure_mlflow() -> None:
    """Call this before MLflow is imported, since it reads some of its settings only then."""
    for name, value in _MLFLOW_DEFAULTS.items():
        os.environ.setdefault(name, value)


def sqlite_uri(database: Path) -> str:
    return _SQLITE + re.sub(r"\?|%(?=[0-9A-Fa-f]{2})", lambda found: f"%{ord(found[0]):02X}", str(database))


def _database_of(uri: str) -> Path | None:
    return Path(unquote(uri.removeprefix(_SQLITE).partition("?")[0])).absolute() if uri.startswith(_SQLITE) else None
