"""Grows a random tree of replies on an engine, and holds every node against plain transformers."""

import numpy as np
import torch
import transformers

from oracle.targets.engine.base import Query
from oracle.types.decoder import Decoding

ACCELERATORS = [
    *(["cuda"] if torch.cuda.is_available() else []),
    *(["mps"] if torch.backends.mps.is_available() else []),
]
DEVICES = ["cpu", *ACCELERATORS]


def largest_gap(engine, name, prompts, steps, rng, vocabulary, loader=transformers.AutoModelForCausalLM):
    """Each step is one batch: branches grow by a token, some from an old node. In the last they grow by several."""
    plain = loader.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    branches, seen = [(prompt, ()) for prompt in prompts], []
    for _ in range(steps):
        answers = engine.run([Query(prompt, prefix, Decoding()) for prompt, prefix in branches])
        seen += [(branch, rollout.lists[0]) for branch, rollout in zip(branches, answers, strict=True)]
        parents = branches + [branch for branch, _ in rng.sample(seen, 2)]
        grown = [(prompt, (*prefix, rng.randrange(vocabulary))) for prompt, prefix in parents]
        branches = rng.sample(grown, len(prompts) + 2)
    last = [(prompt, (*prefix, 2, 3)) for prompt, prefix in branches] + [(prompts[0], ())]
    answers = engine.run([Query(prompt, prefix, Decoding()) for prompt, prefix in last])
    seen += [(branch, rollout.lists[0]) for branch, rollout in zip(last, answers, strict=True)]
    # Then they roll out, for as many steps at once as the engine takes.
    answers = engine.run(
        [Query(*branch, Decoding(), seed=seed, steps=2 + seed % 4) for seed, branch in enumerate(last)]
    )
    for (prompt, prefix), (tokens, _, lists, _) in zip(last, answers, strict=True):
        seen += [((prompt, prefix + tokens[:step]), listed) for step, listed in enumerate(lists)]
    with torch.inference_mode():
        return max(
            np.abs(
                plain(torch.tensor([prompt + prefix]), use_cache=False)
                .logits[0, -1]
                .log_softmax(-1)
                .numpy()[listed.tokens]
                - listed.log_probs
            ).max()
            for (prompt, prefix), listed in seen
        )
