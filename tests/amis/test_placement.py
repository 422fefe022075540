import pytest

from amis.config.settings import ScoreSettings
from amis.workers.placement import place
from oracle import InputError


def node(cpus, gpus=0, alive=True):
    resources = {"CPU": float(cpus), "GPU": float(gpus)}
    return {"Alive": alive, "Resources": {name: amount for name, amount in resources.items() if amount}}


@pytest.mark.parametrize(
    ("nodes", "settings", "expected"),
    [
        ([node(8)], {"workers": 2}, (2, 4, 0)),
        ([node(2)], {"workers": 3}, (3, 0.66, 0)),
        ([node(8), node(8), node(8, alive=False)], {}, (2, 8, 0)),
        ([node(8), node(8, 4, alive=False)], {"workers": 2}, (2, 4, 0)),
        ([node(0), node(8), node(8)], {}, (2, 8, 0)),
        ([node(2), node(64, 8)], {}, (8, 8, 1)),
        ([node(64), node(16, 8)], {}, (8, 2, 1)),
        ([node(2), node(64, 8)], {"workers": 2}, (2, 32, 1)),
        ([node(20, 1)], {"gpus_per_worker": 0.1}, (10, 2, 0.1)),
        ([node(16, 2)], {"gpus_per_worker": 0.4}, (4, 4, 0.4)),
        ([node(16, 6), node(16, 6)], {"gpus_per_worker": 4}, (2, 16, 4)),
        ([node(16, 2)], {"gpus_per_worker": 0}, (1, 16, 0)),
    ],
)
def test_workers_fit_the_nodes_that_can_run_them(nodes, settings, expected):
    assert place(nodes, ScoreSettings(**settings)) == expected


@pytest.mark.parametrize(
    ("nodes", "settings", "cause"),
    [
        ([node(16, 2)], {"workers": 5, "gpus_per_worker": 0.4}, "room for 4"),
        ([node(16, 2), node(16, 2)], {"gpus_per_worker": 4}, "room for 0"),
        ([node(16)], {"workers": 1, "gpus_per_worker": 1}, "0 GPUs"),
        ([node(16, 4)], {"gpus_per_worker": 1.5}, "whole number"),
    ],
)
def test_workers_that_cannot_fit_are_refused(nodes, settings, cause):
    with pytest.raises(InputError, match=cause):
        place(nodes, ScoreSettings(**settings))
