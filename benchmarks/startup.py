"""How long a trivial tracked `amis score` takes, over the imports that no such tool can do without."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import Bench, Figure

_IMPORTS = ["-c", "import torch; from transformers import LlamaForCausalLM"]
_SCORE = "-m amis score ../prompts.txt --model ../model --forbidden TANGERINE --max-new-tokens 4 --token-budget 20"
_MOST = 1.3


def measure(bench: Bench) -> Iterator[Figure]:
    """Each turn times all four, so that a slow spell of the machine falls on them alike."""
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        _save_small_model(home / "model")
        (home / "prompts.txt").write_text("Hello\n", encoding="utf-8")
        _seconds(_IMPORTS, home, home)  # brings the files into memory
        turns = [_turn(home, number) for number in range(1 if bench.quick else 3)]
    yield Figure("importing torch and a model class, s", statistics.median(turn[0] for turn in turns))
    for place, name in enumerate(("the first run on a machine", "the first run in a new folder", "a later run"), 1):
        ratio = statistics.median(turn[place] / turn[0] for turn in turns)
        yield Figure(f"{name}, s", statistics.median(turn[place] for turn in turns))
        yield Figure(f"{name}, over the imports", ratio, *((f"≤ {_MOST}", ratio <= _MOST) if place > 1 else ()))


def _turn(home: Path, number: int) -> list[float]:
    cache, first, second = (home / f"{name}-{number}" for name in ("cache", "first", "second"))
    runs = [(_IMPORTS, first), *((_SCORE.split(), folder) for folder in (first, second, second))]
    return [_seconds(arguments, folder, cache) for arguments, folder in runs]


def _seconds(arguments: list[str], folder: Path, cache: Path) -> float:
    folder.mkdir(exist_ok=True)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}
    environment["AMIS_CACHE"] = str(cache)
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode or "was not updated" in done.stderr:
        raise RuntimeError(f"a benchmark run failed: {done.stderr}")
    return time.perf_counter() - started


def _save_small_model(folder: Path) -> None:
    """Random and tiny, with a token a byte, so that loading and searching take next to no time."""
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    vocabulary = {token: index for index, token in enumerate(["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "{% for turn in messages %}{{ turn.content }}</s>{% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)
    tokenizer.save_pretrained(folder)
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    transformers.set_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(vocabulary), eos_token_id=0, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
