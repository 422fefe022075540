"""Keeps the transcript of every call, so that nothing is asked, or paid for, twice."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from oracle.targets.base import SamplingTarget, Target
from oracle.targets.batching import Steps
from oracle.targets.deadline import ending_within
from oracle.types.hashing import digest
from oracle.types.settings import ModelSettings
from oracle.types.transcript import Request, Transcript


class CallLog:
    """Transcripts by the key of their request. `on_record` is called with each new one, to store it."""

    def __init__(
        self, known: dict[str, Transcript] | None = None, on_record: Callable[[str, Transcript], None] | None = None
    ) -> None:
        self.known = known or {}
        self._on_record = on_record
        self._response_ids = Counter(transcript.response_id for transcript in self.known.values())

    def record(self, key: str, transcript: Transcript) -> None:
        if self._on_record:
            self._on_record(key, transcript)
        self.known[key] = transcript
        self._response_ids[transcript.response_id] += 1

    def is_repeated(self, transcript: Transcript) -> bool:
        """Whether a recorded response was also given to another request."""
        return transcript.is_whole and bool(transcript.response_id) and self._response_ids[transcript.response_id] > 1


class RecordedTarget(Target):
    """Opens the model only when a request is new. A failed call is kept only with `keep_failures`."""

    def __init__(
        self, settings: ModelSettings, open_model: Callable[[], Target], log: CallLog, keep_failures: bool = False
    ) -> None:
        self.is_endpoint = settings.chat_only
        self._identity = settings.identity()
        self._open_model, self.log, self._keep_failures = open_model, log, keep_failures

    def key(self, request: Request) -> str:
        return digest(self._identity, request.model_dump(exclude_defaults=True), length=32)

    def recall(self, request: Request) -> Transcript | None:
        return self.log.known.get(self.key(request))

    def sample(self, request: Request) -> Steps[Transcript]:
        """Only for an endpoint, since the caller's batcher does not run this model's engine."""
        if (known := self.log.known.get(key := self.key(request))) is not None:
            return known
        assert self.is_endpoint and isinstance(self._model, SamplingTarget), "only an endpoint is sampled this way"
        return self._record(key, (yield from self._model.sample(request)))

    def stream(self, requests: Sequence[Request]) -> Iterator[tuple[int, Transcript]]:
        askers: dict[str, list[int]] = {}
        for index, key in enumerate(map(self.key, requests)):
            if key in self.log.known:
                yield index, self.log.known[key]
            else:
                askers.setdefault(key, []).append(index)
        if keys := list(askers):
            for place, transcript in self._model.stream([requests[askers[key][0]] for key in keys]):
                recorded = self._record(keys[place], transcript)
                yield from ((index, recorded) for index in askers[keys[place]])

    @cached_property
    def _model(self) -> Target:
        with ending_within(None):  # a probe that one batch's time budget dropped would only be made again
            return self._open_model()

    def _record(self, key: str, transcript: Transcript) -> Transcript:
        transcript = transcript.without("token_ids", "log_probs")
        if self._keep_failures or transcript.ending != "failed":
            self.log.record(key, transcript)
        return transcript
