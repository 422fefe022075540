import pytest
import torch

from oracle.targets.torch import loading


@pytest.fixture(autouse=True)
def tuned_as_if_large(monkeypatch):
    """Tiny models get packed weights, lanes and paged attention too, as real ones do."""
    monkeypatch.setattr(loading, "FEWEST_WEIGHTS_TO_TUNE", 0)


@pytest.fixture
def tiled(monkeypatch):
    """Gives a CPU the attention that other devices and dtypes decode with."""
    monkeypatch.setattr(loading, "can_page", lambda model: False)


@pytest.fixture(params=["paged", "tiled"])
def each_attention(request):
    if request.param == "tiled":
        request.getfixturevalue("tiled")


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)
