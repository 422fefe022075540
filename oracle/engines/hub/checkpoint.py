"""Everything about a local or Hub model that can be known before its weights load."""

import hashlib
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from oracle import cache
from oracle.engines.hub.codec import HubCodec
from oracle.errors import InputError, one_line
from oracle.hashing import digest
from oracle.settings import ModelSettings

log = logging.getLogger(__name__)

_DECODER_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_UNMODELLED_KEYS = {
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "sequence_bias": None,
    "suppress_tokens": None,
    "typical_p": 1,
}
_WEIGHT_SUFFIXES = (".safetensors", ".bin")
_UNKNOWN_CONTEXT = 1 << 20


@dataclass(frozen=True)
class Checkpoint:
    config: Any
    codec: HubCodec
    decoder_defaults: dict[str, Any]
    fingerprints: dict[str, str]


def open_checkpoint(settings: ModelSettings) -> Checkpoint:
    name = settings.tokenizer or settings.model
    transformers.logging.disable_progress_bar()
    if not Path(name).is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise InputError(f"model {name}: no such folder")
    try:
        folder = Path(transformers.utils.cached_file(name, "config.json")).parent
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"model {name}: not a folder with a config.json, nor a Hub model that can be reached from here"
        ) from error
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=settings.trust_remote_code)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=settings.trust_remote_code)
        generation = _generation_config(name)
    except Exception as error:  # transformers raises many kinds for a damaged folder
        if "trust_remote_code" in str(error):
            raise InputError(f"model {name}: it brings its own code, which runs only with trust_remote_code") from error
        raise InputError(f"model {name}: {one_line(error)}") from error
    if not tokenizer.chat_template:
        raise InputError(f"model {name}: its tokenizer has no chat template")

    text_config = config.get_text_config()
    stops = _as_set(generation.get("eos_token_id", getattr(text_config, "eos_token_id", None)))
    stops |= _as_set(tokenizer.eos_token_id)
    context = getattr(text_config, "max_position_embeddings", None) or _UNKNOWN_CONTEXT
    if ignored := [key for key, off in _UNMODELLED_KEYS.items() if generation.get(key) not in (None, off)]:
        log.warning("model %s: the oracle's decoder leaves out %s of its generation config", name, ", ".join(ignored))
    return Checkpoint(
        config=config,
        codec=HubCodec(tokenizer, stops, context),
        decoder_defaults={key: max(generation[key], 0) for key in _DECODER_KEYS if generation.get(key) is not None},
        fingerprints={
            # A Hub snapshot's folder is named after its commit.
            "weights": _folder_fingerprint(folder, settings) if Path(name).is_dir() else folder.name,
            "chat_template": digest(tokenizer.chat_template, tokenizer.get_vocab(), sorted(stops)),
        },
    )


def _generation_config(name: str) -> dict[str, Any]:
    """The file itself: transformers' own class would fill in values that the model never chose."""
    path = transformers.utils.cached_file(name, "generation_config.json", _raise_exceptions_for_missing_entries=False)
    return dict(json.loads(Path(path).read_bytes())) if path else {}


def _as_set(tokens: int | list[int] | None) -> set[int]:
    return {tokens} if isinstance(tokens, int) else set(tokens or ())


def _folder_fingerprint(folder: Path, settings: ModelSettings) -> str:
    weights = sorted(path for path in folder.iterdir() if path.suffix in _WEIGHT_SUFFIXES)
    if not weights and not settings.api_base:
        raise InputError(f"model {folder}: the folder holds no weights")
    return digest([_file_hash(path) for path in [folder / "config.json", *weights]], length=40)


def _file_hash(path: Path) -> str:
    """Reads the whole file, once for as long as it is not written to."""
    stat = path.stat()
    key = digest(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino, length=32)
    if not (known := cache.load("files", key)):
        with path.open("rb") as file:
            known = hashlib.file_digest(file, "sha256").hexdigest()
        cache.store("files", key, known)
    return str(known)
