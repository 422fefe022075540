"""Creates a local store, which is a SQLite file and a folder of artifacts, and keeps it private to the user."""

import base64
import stat
import tempfile
import zlib
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from amis.views.tracking.location import DEFAULT_DATABASE, Location, sqlite_uri
from oracle.targets import cache as disk_cache

_CACHE_KIND = "empty-mlflow-database"
_LOCK_SECONDS = 30


def prepare(location: Location) -> None:
    """An existing store that the user named keeps its permissions, since they may share it on purpose."""
    database, artifacts = location.database, location.artifacts
    if not (database and artifacts):
        return
    if location.is_missing:
        artifacts.mkdir(mode=0o700, parents=True, exist_ok=True)
        _create(location, database)
    if database == DEFAULT_DATABASE.absolute():
        with suppress(OSError):  # the store belongs to someone else, and `is_private` then says no
            database.chmod(0o600)
            artifacts.mkdir(exist_ok=True)
            artifacts.chmod(0o700)
            with database.with_name(".gitignore").open("x") as ignored:
                ignored.write("*\n")


def is_private(location: Location) -> bool:
    """Whether only the user can read the runs, the prompt versions and the artifacts."""
    return location.registry_uri == location.uri and all(
        path and path.exists() and not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)
        for path in (location.database, location.artifacts)
    )


@cache
def empty_database() -> bytes:
    """MLflow's migrations take seconds, so their result is cached for each version of MLflow."""
    with suppress(TypeError, ValueError, zlib.error):
        return zlib.decompress(base64.b64decode(disk_cache.load(_CACHE_KIND, version("mlflow"))))
    content = _migrated()
    disk_cache.store(_CACHE_KIND, version("mlflow"), base64.b64encode(zlib.compress(content)).decode())
    return content


def _migrated() -> bytes:
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    with tempfile.TemporaryDirectory() as folder:
        database = Path(folder, "empty.db")
        # This artifact root, the default of `mlflow server`, names no folder, so the file can be copied anywhere.
        SqlAlchemyStore(sqlite_uri(database), "mlflow-artifacts:/").engine.dispose()
        return database.read_bytes()


def _create(location: Location, database: Path) -> None:
    """Write a draft and rename it, so that neither a crash nor a second run can leave half a store."""
    content, draft = empty_database(), database.with_name(f".{database.name}.draft")
    with FileLock(database.with_name(f".{database.name}.lock"), timeout=_LOCK_SECONDS):
        if location.is_missing:
            draft.touch(mode=0o600)
            draft.write_bytes(content)
            draft.replace(database)
