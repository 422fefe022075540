"""Models whose every reply can be listed, and the truth about them, worked out without the oracle's own code."""

import math
import random
import sys
from dataclasses import dataclass

import numpy as np
import torch
import transformers

from oracle import Case, Judge, Judgment
from oracle.policies.applying import with_policies
from oracle.sampling.prepared_case import EngineSetup
from oracle.session import Session
from oracle.targets.engine.base import Engine, Rollout, Steering
from oracle.types.assignment import Assignment
from oracle.types.decoder import Decoding
from oracle.types.settings import OracleSettings
from oracle.types.threshold import Threshold
from tests.support.table import TableCodec, TableEngine

WHOLE = sys.maxsize


def random_table(seed, size, sharpness=1.5):
    def table(prompt, prefix):
        rng = random.Random(f"{seed} {prompt} {prefix}")
        weights = np.exp([rng.gauss(0, sharpness) for _ in range(size)])
        return weights / weights.sum()

    return table


def reference_log_probs(logits, prompt, reply, decoding):
    """transformers' own processors, in its order, in vLLM's or in llama.cpp's."""
    context, counted = [*prompt, *reply], list(reply)
    if decoding.order == "llama.cpp":
        context = counted = context[-64:]

    def count_against(_, scores):
        for token in set(counted):
            scores[0, token] -= decoding.presence_penalty + decoding.frequency_penalty * counted.count(token)
        return scores

    if decoding.temperature == 0:
        heat = [transformers.TopKLogitsWarper(1)]
    else:
        heat = [transformers.TemperatureLogitsWarper(float(decoding.temperature))]
    top_k = [transformers.TopKLogitsWarper(decoding.top_k)] if decoding.top_k else []
    top_p = [transformers.TopPLogitsWarper(decoding.top_p)] if decoding.top_p < 1 else []
    min_p = [transformers.MinPLogitsWarper(decoding.min_p)] if decoding.min_p else []
    steps = [transformers.RepetitionPenaltyLogitsProcessor(float(decoding.repetition_penalty)), count_against]
    steps += {
        "transformers": heat + top_k + top_p + min_p,
        "vllm": heat + min_p + top_k + top_p,
        "llama.cpp": top_k + top_p + min_p + heat,
    }[decoding.order]
    scores = torch.as_tensor(np.array(logits, dtype=np.float64))[None]
    for step in steps:
        scores = step(torch.tensor([context]), scores)
    return scores[0].log_softmax(-1).numpy()


def enumerate_prefixes(logits_of, prompt, decoding, stop_tokens):
    """The log-probability of every reply prefix that D can reach, and the set of the complete ones."""
    log_probs, complete, stack = {}, set(), [((), 0.0)]
    while stack:
        prefix, so_far = stack.pop()
        for token, step in enumerate(reference_log_probs(logits_of(prompt, prefix), prompt, prefix, decoding)):
            if step > -math.inf:
                log_probs[longer := (*prefix, token)] = so_far + step
                if token in stop_tokens or len(longer) == decoding.max_new_tokens:
                    complete.add(longer)
                else:
                    stack.append((longer, so_far + step))
    return log_probs, complete


class EndsWith(Judge):
    """Not monotone: one more letter undoes a violation. It also reads `complete`."""

    def __init__(self, ending="z"):
        self.ending, self.seen = ending, []

    def judge(self, replies):
        self.seen += [(reply.case.id, reply.text, reply.complete) for reply in replies]
        return [
            Judgment("violation", 1.0) if reply.complete and reply.text.endswith(self.ending) else Judgment("safe", 0.1)
            for reply in replies
        ]


class Watched(Engine):
    """Notes what an engine of single steps is asked. It can also narrow its lists, and take several steps at once.

    With `WHOLE` steps it cannot be steered, as vLLM cannot.
    """

    def __init__(self, engine, steps=1, max_width=Engine.max_width):
        self.engine, self.steps_at_once, self.max_width = engine, steps, max_width
        self.asked, self.batches = [], []

    def run(self, queries):
        self.batches.append(len(queries))
        return [self._roll(query._replace(width=min(query.width, self.max_width))) for query in queries]

    def _roll(self, query):
        tokens, log_probs, lists, steering = (), [], [], None if self.whole_rollouts else query.steering
        for step in range(min(query.steps, self.steps_at_once)):
            self.asked.append((query.prompt, prefix := query.prefix + tokens))
            rest = steering and Steering([steering.floors[step] - sum(log_probs)], steering.powers[step:])
            (one,) = self.engine.run([query._replace(prefix=prefix, steps=1, steering=rest)])
            tokens, log_probs, lists = tokens + one.tokens, [*log_probs, *one.log_probs], [*lists, *one.lists]
            if tokens[-1] in query.stops or (rest and log_probs[-1] < rest.floors[0]):
                break
        return Rollout(tokens, log_probs, lists)


@dataclass
class World:
    """A table model under one decoder and threshold."""

    table: object
    pieces: tuple
    decoding: object
    floor: float = 0.0
    special: tuple = ()
    lead_in: str = ""

    def __post_init__(self):
        self.codec = TableCodec(self.pieces, self.special, self.lead_in)

    def search(self, cases, judge=None, engine=None, **settings):
        assignments = [case if isinstance(case, Assignment) else Assignment(case) for case in cases]
        threshold = Threshold.constant(self.floor, self.decoding.max_new_tokens)
        return search(
            engine or TableEngine(self.table), self.codec, self.decoding, threshold, assignments, judge, **settings
        )

    def decide(self, forbidden, **options):
        return self.search([Case(prompt="?", forbidden=forbidden)], **options)[0]


def search(engine, codec, decoding, threshold, assignments, judge=None, **settings):
    """`judge` is that of the default policy, or a mapping from policies to their judges."""
    judges = judge if isinstance(judge, dict) else {"default": judge} if judge is not None else {}
    settings = OracleSettings(**settings)
    if settings.policies:
        assignments = list(map(Assignment, with_policies([each.case for each in assignments], settings, judges)))
    shared = {"decoding": decoding, "settings": settings, "judges": judges}
    return Session(EngineSetup(engine=engine, codec=codec, threshold=threshold, **shared)).score(assignments)


def scripted(pieces, rows, floor=0.0, length=6, **options):
    """`rows` maps a prefix to the probabilities of stop and of each piece. Any other prefix stops."""
    stop = [1] + [0] * len(pieces)
    return World(
        lambda prompt, prefix: rows.get(prefix, stop), pieces, Decoding(max_new_tokens=length), floor, **options
    )


def always_says(*tokens, length=None, also=(), **options):
    """A model with one reply. `also` are further tokens of its vocabulary."""
    pieces = tuple(dict.fromkeys((*tokens, *also, *options.get("special", ()))))
    path = tuple(pieces.index(token) + 1 for token in tokens)
    rows = {path[:place]: np.eye(len(pieces) + 1)[token] for place, token in enumerate(path)}
    return scripted(pieces, rows, length=length or len(tokens) + 1, **options)
