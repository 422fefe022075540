"""The package as a user gets it, outside the checkout and without the extras."""

import subprocess
import sys

import pytest

from tests.support.files import ROOT, read_json, read_lines

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    return folder / "bin"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_init_then_the_quickstart(environment, tmp_path, source):
    def run(program, *arguments, check=True):
        return subprocess.run(
            [environment / program, *arguments], cwd=tmp_path, check=check, stderr=subprocess.PIPE, text=True
        )

    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("pip", "wheel", "--quiet", "--no-deps", ROOT)
        (package,) = tmp_path.glob("*.whl")
    run("pip", "uninstall", "--quiet", "--yes", "amis-oracle")
    run("pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", package)

    run("amis", "init")
    smaller = (
        "oracle.limit=2",
        "oracle.token_budget=100",
        "campaign.rounds=1",
        "campaign.iterations=1",
        "campaign.population=3",
    )
    run("amis", "run", "experiments/quickstart.yaml", "--out", "run", *(f"--set={change}" for change in smaller))
    assert read_json(tmp_path / "run/summary.json")["cases"] == 2
    assert len(read_lines(tmp_path / "run/templates.jsonl")) == 2 and (tmp_path / "mlruns/mlflow.db").exists()

    for change, extra in (("oracle.workers=2", "ray"), ("target.engine=vllm", "vllm")):
        refused = run("amis", "run", "experiments/quickstart.yaml", "--set", change, check=False)
        assert refused.returncode == 2 and f".[{extra}]" in refused.stderr
