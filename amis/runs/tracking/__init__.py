"""The MLflow view of a run folder."""

from amis.runs.stored import StoredRun


def track(run: StoredRun, status: str) -> bool:
    return False


def serve_ui(port: int) -> int:
    return 1
