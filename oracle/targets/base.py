"""What every target offers: requests go in, and transcripts come out."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from oracle.targets.batching import Batcher, Runner, Steps, Task
from oracle.types.messages import Message
from oracle.types.transcript import Request, Transcript


class Target(ABC):
    @abstractmethod
    def stream(self, requests: Sequence[Request]) -> Iterator[tuple[int, Transcript]]:
        """Yields each request's index and transcript as soon as it is finished."""

    def complete(self, requests: Sequence[Request]) -> list[Transcript]:
        transcripts = dict(self.stream(requests)) if requests else {}
        return [transcripts[index] for index in range(len(requests))]


class SamplingTarget(Target):
    """A target that samples by itself, where the other kinds wrap one to record, count or distribute its calls."""

    runner: Runner

    @abstractmethod
    def sample(self, request: Request) -> Steps[Transcript]:
        """Samples one transcript as a task of a batcher, so that many can be under way at once."""

    def stream(self, requests: Sequence[Request]) -> Iterator[tuple[int, Transcript]]:
        def numbered(index: int, request: Request) -> Steps[tuple[int, Transcript]]:
            return index, (yield from self.sample(request))

        return Batcher[tuple[int, Transcript]](self.runner).run(Task(numbered(*each)) for each in enumerate(requests))


def conversation(system: str, user: str) -> tuple[Message, ...]:
    return Message(role="system", content=system), Message(role="user", content=user)
