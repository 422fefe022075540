"""`amis ui`. The server runs inside this process, so however that ends, nothing is left behind."""

import os
import socket

from amis.runs.tracking.location import Location
from oracle.errors import InputError

_HOST = "127.0.0.1"
_INTERRUPTED = 130


def serve_ui(port: int) -> int:
    """Serve the local store until interrupted, and return the exit code."""
    location = Location.current()
    if location.uri.startswith(("http://", "https://")):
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
    location.prepare()
    # What `mlflow server` hands to its workers.
    os.environ.update(
        _MLFLOW_SERVER_FILE_STORE=location.uri,
        _MLFLOW_SERVER_REGISTRY_STORE=location.uri,
        _MLFLOW_SERVER_ARTIFACT_ROOT=str(location.artifacts),
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    )
    import uvicorn
    from mlflow.server.fastapi_app import app

    print(f"MLflow UI: http://{_HOST}:{listener.getsockname()[1]} (Ctrl-C stops it)", flush=True)
    config = uvicorn.Config(app, log_level="error", access_log=False, timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([listener])
