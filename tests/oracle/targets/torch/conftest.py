import pytest

from oracle.targets.torch import loading


@pytest.fixture(autouse=True)
def tuned_as_if_large(monkeypatch):
    """Tiny models get packed weights and lanes too, as real ones do."""
    monkeypatch.setattr(loading, "FEWEST_WEIGHTS_TO_TUNE", 0)
