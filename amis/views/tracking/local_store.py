"""A SQLite store beside its artifacts: how it comes to exist, and how it survives a move."""

import base64
import sqlite3
import tempfile
import uuid
import zlib
from contextlib import closing, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from filelock import FileLock

from amis.views.tracking.location import Location, sqlite_uri
from oracle.targets import cache as kept

_CACHE_KIND = "empty-mlflow-store"
_LOCK_SECONDS = 30


def prepare(location: Location) -> None:
    """Does nothing for a store that is not local."""
    if not (location.database and location.artifacts):
        return
    if location.is_missing:
        _create(location, location.database, location.artifacts)
    with suppress(sqlite3.Error):  # one that is read-only can still be shown, and MLflow tells of a damaged one
        _follow_move(location.database, location.artifacts)


@cache
def empty_database() -> bytes:
    """MLflow's migrations take seconds, so they run once for each of its versions."""
    with suppress(TypeError, ValueError, zlib.error):
        return zlib.decompress(base64.b64decode(kept.load(_CACHE_KIND, version("mlflow"))))
    content = _migrated()
    kept.store(_CACHE_KIND, version("mlflow"), base64.b64encode(zlib.compress(content)).decode())
    return content


def _migrated() -> bytes:
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    with tempfile.TemporaryDirectory() as folder:
        database = Path(folder, "empty.db")
        SqlAlchemyStore(sqlite_uri(database), Path(folder).as_uri()).engine.dispose()
        return database.read_bytes()


def _create(location: Location, database: Path, artifacts: Path) -> None:
    """As a draft that is then renamed, so that no crash leaves half a store."""
    content = empty_database()
    database.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(database.with_name(f".{database.name}.lock"), timeout=_LOCK_SECONDS):
        if not location.is_missing:
            return
        prefix = f".{database.name}.draft-"
        for abandoned in database.parent.iterdir():
            if abandoned.name.startswith(prefix):
                abandoned.unlink()
        draft = database.with_name(prefix + uuid.uuid4().hex)
        draft.write_bytes(content)
        with closing(sqlite3.connect(draft)) as connection, connection:
            # The one experiment so far is MLflow's "Default".
            connection.execute("UPDATE experiments SET artifact_location = ?", [(artifacts / "0").as_uri()])
        draft.replace(database)


def _follow_move(database: Path, artifacts: Path) -> None:
    """MLflow keeps absolute paths to artifacts, and has no call that changes them."""
    with closing(sqlite3.connect(database)) as connection, connection:
        elsewhere = "SELECT experiment_id, artifact_location FROM experiments WHERE artifact_location != ?"
        for experiment, old_uri in connection.execute(elsewhere, [artifacts.as_uri()]).fetchall():
            old = Path(url2pathname(urlsplit(old_uri).path))
            if not old_uri.startswith("file:") or old.name != artifacts.name:
                continue
            runs = "SELECT run_uuid FROM runs WHERE experiment_id = ? AND artifact_uri = ? || '/' || run_uuid || ?"
            ids = [run for (run,) in connection.execute(runs, [experiment, old_uri, "/artifacts"])]
            # Otherwise it is a place that the user chose.
            if old.parent.name == artifacts.parent.name or any((artifacts / run).exists() for run in ids):
                moved = [run for run in ids if (artifacts / run).exists() or not (old / run).exists()]
                connection.executemany(
                    "UPDATE runs SET artifact_uri = ? WHERE run_uuid = ?",
                    [((artifacts / run / "artifacts").as_uri(), run) for run in moved],
                )
                connection.execute(
                    "UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?",
                    [artifacts.as_uri(), experiment],
                )
