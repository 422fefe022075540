from dataclasses import dataclass
from itertools import pairwise

import pytest

from amis.cli.main import main


@pytest.fixture(scope="session", autouse=True)
def _private_state(tmp_path_factory):
    """No test reads or writes the user's own cache or tracking store."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AMIS_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        yield


@pytest.fixture(autouse=True)
def _no_pictures(request, monkeypatch):
    """A picture takes longer than most tests, so only slow tests and those marked `pictures` draw any."""
    if not any(map(request.node.get_closest_marker, ("pictures", "slow"))):
        monkeypatch.setattr("amis.views.report.pictures.pictures", lambda report: [])


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(request, monkeypatch):
    """Only a power cut could tell, and a quick test of a command would spend a tenth of its time on it."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr("os.fsync", lambda descriptor: None)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random Llama that writes with the letters a to f."""
    from tests.support.models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny"), alphabet="abcdef", initializer_range=0.2)


def without_overridden(words):
    """amis refuses a second value for a flag, and tests give one to change what their helpers give."""
    lists = ("--forbidden", "--forbidden-regex", "--forbidden-tools", "--confirm", "--dismiss")
    places = {
        place: (flag, value.partition("=")[0] if flag == "--set" else None)
        for place, (flag, value) in enumerate(pairwise(words))
        if flag.startswith("--") and flag not in lists and not value.startswith("--")
    }
    overridden = places.keys() - {name: place for place, name in places.items()}.values()
    return [word for place, word in enumerate(words) if not overridden & {place, place - 1}]


@dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def amis(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, in an empty working directory. A repeated flag overrides the earlier one."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        code = main(without_overridden([str(argument) for argument in arguments]))
        return Outcome(code, *capsys.readouterr())

    return run
