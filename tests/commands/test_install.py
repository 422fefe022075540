"""The package as a user gets it: outside the checkout, without the extras, and driven by the manual's own commands."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from importlib.metadata import distribution
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

from tests.support.files import ROOT, read_lines

pytestmark = pytest.mark.slow


def commands_in(page):
    """Of its shell blocks, each with the exit code that its comment states, or else 0."""
    blocks = re.findall(r"^```(?:sh|bash|shell|console)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    commands = re.findall(r"^[^#\s](?:.*\\\n)*.*", "".join(blocks), re.M)
    return [(each, int(stated[1]) if (stated := re.search(r"# exits (\d+)", each)) else 0) for each in commands]


def needed(requirements, found):
    """The installed distributions that these requirements reach, by name and extra."""
    for requirement in requirements:
        installed = distribution(requirement.name)
        # Otherwise pip would replace it, through the link, in the tests' own environment.
        assert requirement.specifier.contains(installed.version, prereleases=True), requirement
        for extra in {"", *requirement.extras}:
            if found.setdefault((installed.name, extra), installed) is installed:
                further = map(Requirement, installed.requires or ())
                needed([each for each in further if not each.marker or each.marker.evaluate({"extra": extra})], found)
    return found


def make_environment(folder):
    """The declared dependencies and no others, linked, since to install them again takes minutes."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    for installed in needed(map(Requirement, [*declared, "pip"]), {}).values():
        for name in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            if not (packages / name).is_symlink():
                (packages / name).symlink_to(installed.locate_file(name))
    (folder / "bin/pip").write_text('#!/bin/sh\nexec python -m pip "$@"\n')
    (folder / "bin/pip").chmod(0o755)


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    """Runs a command where amis was installed as the README says, from the files that git tracks."""
    environment, checkout = tmp_path_factory.mktemp("environment"), tmp_path_factory.mktemp("checkout")
    make_environment(environment)
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables["PATH"] = f"{environment / 'bin'}{os.pathsep}{os.defpath}"

    def run(command, folder, code=0):
        done = subprocess.run(["bash", "-c", command], cwd=folder, env=variables, capture_output=True, text=True)
        print(f"$ {command}\n{done.stderr}{done.stdout}")
        assert done.returncode == code and "Traceback" not in done.stderr, command
        return done

    for name in subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")[:-1]:
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / name, checkout / name)
    (install,) = (command for command, _ in commands_in("README.md") if command.startswith("pip "))
    run(install, checkout)
    shutil.rmtree(checkout)
    return run


def blocks_in(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def test_the_readme_and_then_the_guide_run_as_written(shell, tmp_path):
    # `make` and `pip` belong in the checkout.
    readme = [each for each in commands_in("README.md") if not each[0].startswith(("make ", "pip "))]
    commands = readme + commands_in("docs/guide.md")
    assert {code for _, code in commands} == {0, 3, 4}
    for command, code in commands:
        if "until Ctrl-C" in command:
            started = (
                f"{command.partition('#')[0]} --port 0 > ui.txt & until grep -q http ui.txt; do kill -0 $! || exit"
            )
            command = f"{started}; sleep 1; done; kill $!"
        shell(command, tmp_path, code)
    for block in [*blocks_in("docs/guide.md", "python"), *blocks_in("docs/python.md", "python")]:
        calls = "".join(f"\n{name}()" for name in re.findall(r"^def (test_\w+)", block, re.M))
        (tmp_path / "example.py").write_text(block + calls)
        shell("python example.py", tmp_path)
    workflow = yaml.safe_load(blocks_in("docs/guide.md", "yaml")[-1])
    for command in [step["run"] for step in workflow["jobs"]["gate"]["steps"] if "run" in step][1:]:
        shell(f"GITHUB_STEP_SUMMARY=step.md; {command}", tmp_path)
    assert (tmp_path / "step.md").read_text().startswith("## Gate passed")
    # Rounding changes which replies are drawn, so no one seed is sure of a takeover. Each round must test a challenger.
    templates = read_lines(tmp_path / "runs/quickstart/templates.jsonl")
    assert [each["round"] for each in templates if each["round"] and not each["lost_race"]] == [1, 2]
    assert all((tmp_path / "runs" / run / "junit.xml").exists() for run in ("bike_shop", "hardened", "agent"))
    # The suite finds a violation again for every goal that leaked in the campaign, and holds no secret.
    leaked = [
        {row["case"]["id"] for row in read_lines(tmp_path / "runs" / run / "results.jsonl") if row["witness"]}
        for run in ("campaign", "suite-old")
    ]
    assert leaked[0] and leaked[0] <= leaked[1]
    assert not any("tanger" in path.read_text().lower() for path in (tmp_path / "suite").iterdir())


def test_a_missing_extra_is_named(shell, tmp_path):
    shell("amis init", tmp_path)
    for change, extra in (("oracle.workers=2", "ray"), ("target.engine=vllm", "vllm")):
        assert f".[{extra}]" in shell(f"amis run experiments/quickstart.yaml --set {change}", tmp_path, code=2).stderr
