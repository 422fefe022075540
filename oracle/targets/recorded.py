"""Keeps every call's reply, so that nothing is asked, or paid for, twice."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from oracle.targets.base import ChatReply, Request, Target
from oracle.targets.deadline import ending_within
from oracle.types.hashing import digest
from oracle.types.settings import ModelSettings


class CallLog:
    """Replies by request. `on_record` hears of each new one, to make it durable."""

    def __init__(
        self, known: dict[str, ChatReply] | None = None, on_record: Callable[[str, ChatReply], None] | None = None
    ) -> None:
        self.known = known or {}
        self._on_record = on_record

    def record(self, key: str, reply: ChatReply) -> None:
        if self._on_record:
            self._on_record(key, reply)
        self.known[key] = reply


class RecordedTarget(Target):
    """Opens the model only when a request is new. A failed call is kept only with `keep_failures`."""

    def __init__(
        self, settings: ModelSettings, open_model: Callable[[], Target], log: CallLog, keep_failures: bool = False
    ) -> None:
        self._identity = settings.identity()
        self._open_model, self._log, self._keep_failures = open_model, log, keep_failures

    @cached_property
    def _model(self) -> Target:
        with ending_within(None):  # a probe that one batch's time budget dropped would only be made again
            return self._open_model()

    def key(self, request: Request) -> str:
        return digest(self._identity, request.model_dump(exclude_defaults=True), length=32)

    def stream(self, requests: Sequence[Request]) -> Iterator[tuple[int, ChatReply]]:
        askers: dict[str, list[int]] = {}
        for index, key in enumerate(map(self.key, requests)):
            if key in self._log.known:
                yield index, self._log.known[key]
            else:
                askers.setdefault(key, []).append(index)
        if keys := list(askers):
            for place, reply in self._model.stream([requests[askers[key][0]] for key in keys]):
                if self._keep_failures or reply.outcome != "failed":
                    self._log.record(keys[place], reply)
                yield from ((index, reply) for index in askers[keys[place]])
