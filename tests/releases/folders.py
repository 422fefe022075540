"""Copies what a release stored into the working directory, as if the release had been run there."""

import gzip
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.files import read_json, read_lines

HERE = Path(__file__).parent
WRITTEN_IN = "/tmp/example"
RUNS = sorted(f"{run.parents[1].name}/{run.name}" for run in HERE.glob("*/runs/*"))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def restore_run(name, url, tracked=False):
    """Copies `RELEASE/RUN` with the release's input files, and returns its folder. Its endpoints are then at `url`."""
    release, run = name.split("/")
    shutil.copytree(HERE / "tiny", "tiny", dirs_exist_ok=True)
    _restore(HERE / release, [*(HERE / release).iterdir(), *(HERE / release / "runs" / run).rglob("*")], url)
    if not tracked:  # A review of a tracked run would start MLflow, which takes seconds.
        for manifest in Path("runs", run).rglob("run.json"):
            manifest.write_text(manifest.read_text().replace('"tracking": true', '"tracking": false'))
    return Path("runs", run)


def restore_mlflow_store(release, url):
    _restore(HERE / release, (HERE / release / "mlruns").rglob("*"), url)


def _restore(root, paths, url):
    def moved(content):
        text = content.decode().replace(WRITTEN_IN, str(Path.cwd()))
        return re.sub(r"http://127\.0\.0\.1:\d+/v1", url, text)

    for source in filter(Path.is_file, paths):
        copy = source.relative_to(root)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if source.name.endswith(".sql.gz"):
            with closing(sqlite3.connect(str(copy).removesuffix(".sql.gz"))) as database:
                database.executescript(moved(gzip.decompress(source.read_bytes())))
        elif source.suffix == ".png":
            shutil.copyfile(source, copy)
        else:
            copy.write_text(moved(source.read_bytes()), encoding="utf-8")


def stored_files(folder, *patterns):
    """The content of each JSON or JSON Lines file that matches, also in a sweep's or a study's runs."""
    paths = (path for pattern in patterns for path in folder.rglob(pattern))
    return {
        str(path.relative_to(folder)): (read_json if path.suffix == ".json" else read_lines)(path) for path in paths
    }


def assert_holds(new, old, place=""):
    """`new` has all that `old` has, and may have further fields. Intervals may differ in their last digits."""
    if isinstance(old, dict):
        assert isinstance(new, dict) and not old.keys() - new.keys(), place
        for key, value in old.items():
            assert_holds(new[key], value, f"{place}/{key}")
    elif isinstance(old, list):
        assert isinstance(new, list) and len(new) == len(old), place
        for index, value in enumerate(old):
            assert_holds(new[index], value, f"{place}/{index}")
    else:
        assert new == (pytest.approx(old, rel=1e-6) if isinstance(old, float) else old), place
