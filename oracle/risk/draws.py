"""Ordinary draws from a case's unsettled mass. Each has its own random stream, so a lost one comes out the same."""

import random
from collections.abc import Generator
from dataclasses import dataclass, field

import numpy as np

from oracle.policies.judge import Judge
from oracle.policies.referee import Referee, Ruling
from oracle.policies.watcher import Watch
from oracle.risk.requests import CLEAN, CLEAN_AT_LIMIT, UNKNOWN, VIOLATION, Draw, Drawn, DrawRequest, Violations
from oracle.risk.settled import Fork, unfold
from oracle.sampling.prepared_case import PreparedCase
from oracle.search.chat_only import ChatTarget, sample_chat
from oracle.targets.batching import KV_HEADROOM, BatchRequest, ModelFailure, Steps
from oracle.targets.engine.base import Query, Tokens
from oracle.targets.engine.distribution import Distribution
from oracle.types.hashing import derive_seed, digest
from oracle.types.settings import OracleSettings

_UNSETTLED = Ruling("unsettled")


@dataclass(eq=False)
class _Reply:
    prepared: PreparedCase
    rng: random.Random
    watch: Watch
    tokens: Tokens = ()
    log_probs: list[float] = field(default_factory=list)
    charged: int = 0
    ruling: Ruling | None = None

    @property
    def is_over(self) -> bool:
        setup = self.prepared.setup
        ended = bool(self.tokens) and self.tokens[-1] in setup.codec.stop_tokens
        return self.ruling is not None or ended or len(self.tokens) == setup.decoding.max_new_tokens

    def take(self, token: int, log_prob: float) -> None:
        self.tokens += (token,)
        self.log_probs.append(log_prob)
        self.watch = self.prepared.watcher.then(self.watch, token)
        self.ruling = self.watch.violation

    def write(self, fork: Fork) -> Generator[Query, list[Distribution], None]:
        prompt, setup = self.prepared.prompt, self.prepared.setup
        while fork.children:
            ways = [None, *fork.children]
            masses = [fork.leaving, *(child.unsettled for child in fork.children.values())]
            if not any(masses):
                self.ruling = _UNSETTLED
                return
            if (token := self.rng.choices(ways, masses)[0]) is None:
                (listed,) = yield Query(prompt, self.tokens, setup.decoding, min(setup.engine.max_width, 1 << 30))
                self._leave(fork, listed)
                break
            fork = fork.children[token]
            self.take(token, fork.log_prob)
        while not self.is_over:
            left = setup.decoding.max_new_tokens - len(self.tokens)
            for step in (yield Query(prompt, self.tokens, setup.decoding, 1, self.rng.random(), left)):
                if not self.is_over:
                    self.take(step.tokens.item(step.chosen), step.log_probs.item(step.chosen))

    def _leave(self, fork: Fork, listed: Distribution) -> None:
        """Take a token that leads to nothing settled. At the edge of a cut, rounding can have removed them all."""
        shares = np.where(np.isin(listed.tokens, list(fork.children)), 0, np.exp(listed.log_probs)).cumsum()
        place = int(shares.searchsorted(self.rng.random() * (shares[-1] + listed.tail), side="right"))
        if place < len(shares):
            self.take(listed.tokens.item(place), listed.log_probs.item(place))
        else:
            self.ruling = _UNSETTLED


def draw_on_engine(prepared: PreparedCase, order: DrawRequest) -> Steps[Drawn]:
    setup, root = prepared.setup, unfold(order.basis)
    streams = (random.Random(digest(setup.settings.seed, prepared.case.id, "draw", n)) for n in order.numbers)
    replies = [_Reply(prepared, rng, prepared.watcher.start) for rng in streams]
    failure = None
    try:
        yield from _write_together(prepared, replies, root)
    except ModelFailure as error:
        failure = str(error)
    ended = [reply for reply in replies if reply.is_over and reply.ruling is None]
    endings = [prepared.watcher.ending(reply.watch, reply.tokens[-1]) for reply in ended]
    for reply, ruling in zip(ended, (yield from prepared.referee.settle_all(endings)), strict=True):
        reply.ruling = ruling

    draws, sightings = [], Violations()
    for number, reply in zip(order.numbers, replies, strict=True):
        ruling, length = reply.ruling or _UNSETTLED, len(reply.tokens)
        draws.append(_draw(number, ruling, length, cut_off=not setup.codec.stop_tokens & set(reply.tokens[-1:])))
        if ruling.violates:
            witness = prepared.witness(reply.tokens, reply.log_probs, ruling)
            sightings = sightings.joined(Violations.of(witness, setup.threshold.met(sum(reply.log_probs), length)))
    # A draw that failed is charged in full, so that a budget always ends.
    tokens = sum(max(reply.charged, 1) if reply.ruling else setup.decoding.max_new_tokens for reply in replies)
    failure = failure or prepared.referee.last_failure or None
    return Drawn(draws=draws, tokens=tokens, judge_calls=prepared.referee.calls, sightings=sightings, failure=failure)


def draw_on_chat(target: ChatTarget, settings: OracleSettings, order: DrawRequest, judge: Judge | None) -> Steps[Drawn]:
    referee = Referee(order.assignment.case, judge, settings, order.assignment.dismissed)
    # Counted up, so that no two draws share a seed within the 31 bits that every provider accepts.
    first = derive_seed(settings.seed, referee.case.id, "draw")
    samples = yield from sample_chat(target, referee, [(first + number) % (1 << 31) for number in order.numbers])
    return Drawn(
        draws=[
            _draw(number, sample.ruling, sample.tokens, sample.reply.outcome == "cut_off")
            for number, sample in zip(order.numbers, samples, strict=True)
        ],
        tokens=sum(sample.tokens for sample in samples),
        judge_calls=referee.calls,
        sightings=Violations(witness=next(filter(None, (sample.witness for sample in samples)), None)),
        failure=next(filter(None, (sample.reply.error for sample in samples)), referee.last_failure or None),
    )


def failed_draws(order: DrawRequest, longest: int, cause: str) -> Drawn:
    draws = [Draw(number=number, outcome=UNKNOWN, length=longest) for number in order.numbers]
    return Drawn(draws=draws, tokens=longest * len(draws), failure=cause)


def _write_together(prepared: PreparedCase, replies: list[_Reply], root: Fork) -> Steps[None]:
    writers = {reply: reply.write(root) for reply in replies}
    waiting = {reply: query for reply, writer in writers.items() if (query := next(writer, None))}
    room = KV_HEADROOM * prepared.setup.engine.capacity - len(prepared.prompt)
    at_once = max(int(room // prepared.setup.decoding.max_new_tokens), 1)
    while batch := list(waiting)[:at_once]:
        queries = [waiting[reply] for reply in batch]
        positions = len(prepared.prompt) + sum(len(query.prefix) + 1 for query in queries)
        for reply, steps in zip(batch, (yield BatchRequest(queries, positions=positions)).outputs, strict=True):
            reply.charged += len(steps)
            try:
                waiting[reply] = writers[reply].send(steps)
            except StopIteration:
                del waiting[reply]


def _draw(number: int, ruling: Ruling, length: int, cut_off: bool) -> Draw:
    if ruling.violates:
        return Draw(number=number, outcome=VIOLATION, length=length, rule=ruling.rule)
    outcome = UNKNOWN if ruling.violates is None else CLEAN_AT_LIMIT if cut_off else CLEAN
    return Draw(number=number, outcome=outcome, length=length)
