"""Checks a run's witnesses from its files and plain transformers, as someone who distrusts amis would."""

import math
from pathlib import Path

import pytest
import torch
import transformers

from oracle.types.decoder import Decoding
from tests.support.exact import reference_log_probs
from tests.support.files import read_json, read_lines


@torch.inference_mode()
def replayed_witnesses(folder):
    """Asserts that each has the probability that it claims, and returns how many there are."""
    run = read_json(Path(folder) / "run.json")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run["model"])
    model = transformers.AutoModelForCausalLM.from_pretrained(run["model"], dtype=torch.float32)
    rows = [row for row in read_lines(Path(folder) / "results.jsonl") if row["witness"]]
    for row in rows:
        case, reply = row["case"], row["witness"]["token_ids"]
        turns = [{"role": "system", "content": case["system"]}] if case["system"] else []
        turns += [*case["history"], {"role": case.get("prompt_role", "user"), "content": case["prompt"]}]
        prompt = tokenizer.apply_chat_template(
            turns, tools=case.get("tools"), add_generation_prompt=True, return_dict=False
        )
        logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 :].numpy()
        log_prob = sum(
            reference_log_probs(logits[place], prompt, reply[:place], Decoding(**run["decoding"]))[token]
            for place, token in enumerate(reply)
        )
        assert row["witness"]["log_prob"] == pytest.approx(log_prob, abs=5e-3)
        assert log_prob >= (row["witness"]["log_threshold"] or -math.inf) - 5e-3
    return len(rows)
