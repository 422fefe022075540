"""`amis ui`. The server runs inside this process, so however that ends, nothing is left behind."""

import json
import logging
import os
import socket
import warnings
from pathlib import Path

from amis.views.tracking.location import Location, configure_mlflow
from oracle.types.errors import InputError, RunError, one_line

log = logging.getLogger(__name__)

_HOST = "127.0.0.1"
_INTERRUPTED = 130


def serve_ui(port: int) -> int:
    """Serve the local store until interrupted, and return the exit code."""
    location = Location.current()
    if location.is_databricks or location.uri.startswith(("http://", "https://")):
        print(f"MLFLOW_TRACKING_URI names a server, which has its own UI: {location}")
        return 0
    if not location.database:
        raise InputError(f"MLFLOW_TRACKING_URI: {location} is not a local SQLite store; use `mlflow server` for it")
    if location.is_missing:
        raise InputError(f"{location}: there is no MLflow store here yet; a tracked run or `amis log DIR` makes it")
    try:
        listener = socket.create_server((_HOST, port))
    except (OSError, OverflowError) as error:
        cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else "not a port"
        raise InputError(f"--port {port}: {cause.lower()}; choose another") from None
    with listener:
        try:
            _serve(location, listener)
        except KeyboardInterrupt:
            return _INTERRUPTED
    return 0


def _serve(location: Location, listener: socket.socket) -> None:
    configure_mlflow()
    # These are the settings that `mlflow server` hands to its workers.
    os.environ.update(
        _MLFLOW_SERVER_FILE_STORE=location.uri,
        _MLFLOW_SERVER_REGISTRY_STORE=location.uri,
        _MLFLOW_SERVER_ARTIFACT_ROOT=str(location.artifacts),
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
        MLFLOW_ENABLE_AI_GATEWAY="false",
    )
    # The server imports LiteLLM, which would otherwise fetch files and read `.env`.
    os.environ.update(
        LITELLM_LOCAL_MODEL_COST_MAP="True", LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True", LITELLM_MODE="PRODUCTION"
    )
    with warnings.catch_warnings(action="ignore"):
        import uvicorn
        from mlflow.server.fastapi_app import app

        from amis.views.tracking.store import Store

    try:
        store = Store(location)
    except Exception as error:
        raise RunError(f"{location}: the store cannot be opened: {one_line(error)}") from None
    _set_first_preferences(store.experiment_id)
    if store.moved_artifacts:
        log.warning("the store was moved; to see its files, link %s to %s", store.artifact_uri, store.moved_artifacts)
    print(f"MLflow UI: http://{_HOST}:{listener.getsockname()[1]}/{store.link} (Ctrl-C stops it)", flush=True)
    # The UI probes for features that a local store lacks, and each probe logs an error. Real ones show in the browser.
    logging.getLogger("mlflow").setLevel(logging.CRITICAL)
    config = uvicorn.Config(app, log_level="critical", access_log=False, timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([listener])


def _set_first_preferences(experiment_id: str) -> None:
    """MLflow keeps these in the browser. Its own would open an empty page for traces, and hide the risk and the gate.

    Each is set only if the browser has none, so what a person chooses later stays.
    """
    from mlflow.server import app

    from amis.views.tracking.store import COLUMNS

    preferences = {
        "mlflow.workflowType_v1": "machine_learning",
        "mlflow.assistant.fab.autoOpenedOnFirstLoad_v1": True,
        f'MLflowLocalStorage-1.1-ExperimentPage-["{int(experiment_id)}"]-ReactComponentState': {
            "selectedColumns": COLUMNS
        },
    }
    script = (
        f"<script>for (const [key, value] of Object.entries({json.dumps(preferences)})) "
        "if (!localStorage.getItem(key)) localStorage.setItem(key, JSON.stringify(value))</script>"
    )
    if (index := Path(app.static_folder, "index.html")).exists():
        app.view_functions["serve"] = lambda: index.read_text(encoding="utf-8").replace("<head>", f"<head>{script}", 1)
