"""Keeps the target busy: a new request is launched whenever there is room, so that a slow reply holds up no other."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from oracle.sampling.draws import Undelivered


class Stage(Protocol):
    """Decides what to launch next."""

    def next_request(self) -> Any:
        """Returns None while it needs nothing more, which the next result may change."""

    def take(self, request: Any, result: Any) -> None: ...


def run_queue(
    stage: Stage,
    run: Callable[[Iterable[Any]], Iterator[tuple[Any, Any]]],
    on_launch: Callable[[Any], None] = lambda request: None,
    should_stop: Callable[[], bool] = lambda: False,
) -> Iterator[tuple[Any, Any]]:
    """Yields each request with its result, for the caller to store before the stage hears of it.

    After `should_stop` or an error nothing more is launched, and what is in flight is still waited for.
    """
    error = None

    def requests() -> Iterator[Any]:
        while True:
            if request := None if error or should_stop() else stage.next_request():
                on_launch(request)
            yield request

    for request, result in run(requests()):
        yield request, result
        if isinstance(result, Undelivered):
            error = error or result.error
        else:
            stage.take(request, result)
    if error:
        raise error
