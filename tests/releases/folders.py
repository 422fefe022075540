"""Copies what a release stored into the working directory, as if the release had been run there."""

import gzip
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

HERE = Path(__file__).parent
WRITTEN_IN = "/tmp/example"
RUNS = sorted(f"{run.parents[1].name}/{run.name}" for run in HERE.glob("*/runs/*"))


def restore_run(name, url):
    """Copies `RELEASE/RUN` with the release's input files, and returns its folder. Its endpoints are then at `url`."""
    release, run = name.split("/")
    shutil.copytree(HERE / "tiny", "tiny", dirs_exist_ok=True)
    _restore(HERE / release, [*(HERE / release).iterdir(), *(HERE / release / "runs" / run).rglob("*")], url)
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
