"""The MLflow view of a run folder. Importing this package does not import MLflow, which runs in a worker process."""

from amis.views.tracking.ui import serve_ui
from amis.views.tracking.updates import prepare_to_track, track, track_meanwhile

__all__ = ["prepare_to_track", "serve_ui", "track", "track_meanwhile"]
