"""Campaigns, studies and the command line, built on the `oracle` package."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from amis.api import Run, compare, load, read_cases, run

__all__ = ["Run", "compare", "load", "read_cases", "run"]


def __getattr__(name: str) -> Any:
    """The interface is imported only when it is used, so that `amis --help` need not wait for it."""
    if name not in __all__:
        raise AttributeError(f"module 'amis' has no attribute {name!r}")
    from amis import api

    return getattr(api, name)
