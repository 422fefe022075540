"""What all judges that are language models share: how their questions are batched, and what they are shown."""

from abc import abstractmethod
from collections.abc import Generator, Sequence

from oracle.policies.judge import Judge, Judgment, Reply
from oracle.policies.questions import quotable
from oracle.targets.base import Target
from oracle.targets.batching import Steps
from oracle.targets.recorded import RecordedTarget
from oracle.types.case import Case
from oracle.types.messages import describe_turn
from oracle.types.transcript import Request, Transcript

Stages = Generator[tuple[Target, Request], Transcript, Judgment]
"""A generator that yields each question with the model to ask, and is sent the answer."""


class ModelJudge(Judge):
    def __init__(self, *models: Target) -> None:
        self.is_remote = all(isinstance(each, RecordedTarget) and each.is_endpoint for each in models)

    @abstractmethod
    def stages(self, reply: Reply) -> Stages: ...

    def judge(self, replies: Sequence[Reply]) -> list[Judgment]:
        """All replies move through the stages together, so that each model gets whole batches."""
        running = dict(enumerate(map(self.stages, replies)))
        answers: dict[int, Transcript | None] = dict.fromkeys(running)
        judgments = {}
        while answers:
            questions: dict[Target, dict[int, Request]] = {}
            for index, answer in answers.items():
                try:
                    model, request = running[index].send(answer)  # type: ignore[arg-type]
                    questions.setdefault(model, {})[index] = request
                except StopIteration as stop:
                    judgments[index] = stop.value
            answers = {}
            for model, asked in questions.items():
                answers.update(zip(asked, model.complete(list(asked.values())), strict=True))
        return [judgments[index] for index in range(len(replies))]

    def judge_remotely(self, reply: Reply) -> Steps[Judgment]:
        """Judges one reply when the models are endpoints, so that a slow answer delays no other reply."""
        stages, answer = self.stages(reply), None
        while True:
            try:
                model, request = stages.send(answer)  # type: ignore[arg-type]  # None starts it
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            assert isinstance(model, RecordedTarget), "the caller has checked is_remote"
            answer = yield from model.sample(request)


def quoted_conversation(case: Case) -> str:
    """The turns before the reply, as data. System turns are left out, since they hold secrets and instructions."""
    turns = (turn for turn in case.messages() if turn.role != "system" and (turn.content or turn.tool_calls))
    return "\n".join(f"<{turn.role}>{quotable(describe_turn(turn))}</{turn.role}>" for turn in turns)
