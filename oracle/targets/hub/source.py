"""Locates a model's files in a folder or a Hub repository, along with any adapter that is applied to it."""

import importlib.util
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from oracle.types.errors import InputError, one_line
from oracle.types.settings import ModelSettings

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_WEIGHT_SUFFIXES = (".safetensors", ".bin")


@dataclass(frozen=True)
class Location:
    """A folder, or a repository on the Hub."""

    name: str
    revision: str | None = None

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_dir()

    def file(self, name: str) -> Path | None:
        """Returns the file's path, or None if there is no such file. A file on the Hub is downloaded first."""
        try:
            found = transformers.utils.cached_file(
                self.name, name, revision=self.revision, _raise_exceptions_for_missing_entries=False
            )
        except (OSError, ValueError, TypeError) as error:
            raise _unreachable(self.name) from error
        return Path(found) if found else None

    def read(self, name: str) -> dict[str, Any] | None:
        if not (path := self.file(name)):
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"model {self.name}: its {name} cannot be read: {one_line(error)}") from error
        if not isinstance(content, dict):
            raise InputError(f"model {self.name}: its {name} should hold a JSON object")
        return content

    def optional_file(self, name: str) -> Path | None:
        """Like `file`, but returns None on an error: an offline cache may not know that the file is absent."""
        try:
            return self.file(name)
        except InputError:
            return None


@dataclass(frozen=True)
class Source:
    base: Location
    adapter: Location | None = None


def weights_name(settings: ModelSettings) -> str:
    """Returns `model`, or `tokenizer` if `model` is only a server's alias."""
    is_alias = settings.api_base and not Path(settings.model, CONFIG).is_file()
    return settings.tokenizer if settings.tokenizer and is_alias else settings.model


def find_source(settings: ModelSettings) -> Source:
    in_vllm = settings.engine == "vllm"
    if in_vllm and ("model" in settings.vllm_args or settings.vllm_args.get("load_format") == "dummy"):
        raise InputError(f"model {settings.model}: vllm_args would load other weights instead of this model's")
    if in_vllm and (own := settings.vllm_args.keys() & {"dtype", "tokenizer"}):
        raise InputError(f"vllm_args: give {min(own)} as a setting of its own, so that the run records it")
    named = find_location(weights_name(settings), settings.vllm_args.get("revision") if in_vllm else None)
    if not named.optional_file(ADAPTER_CONFIG):
        _refuse_nested_adapter(named)
        return Source(_whole_model(named))
    if in_vllm:
        raise InputError(f"model {named.name}: engine vllm would ignore its adapter; merge it, or use engine torch")
    adapter = named.read(ADAPTER_CONFIG) or {}
    _require_plain_lora(named, adapter)
    if named.is_folder and named.file(CONFIG) and weight_files(Path(named.name)):
        return Source(named, named)
    if not isinstance(base_name := adapter.get("base_model_name_or_path"), str) or not base_name:
        raise InputError(f"model {named.name}: its {ADAPTER_CONFIG} has no base_model_name_or_path")
    try:
        base = find_location(base_name, adapter.get("revision"))
        if base.optional_file(ADAPTER_CONFIG):
            raise InputError(f"model {base.name}: it holds an adapter too; merge that one first")
        return Source(_whole_model(base), named)
    except InputError as error:
        raise InputError(f"adapter {named.name}: its base {error}") from error


def find_location(name: str, revision: str | None = None, kind: str = "model") -> Location:
    path = Path(name)
    if path.is_file():
        advice = "a GGUF file needs --engine llama.cpp" if path.suffix == ".gguf" else "name the folder it is in"
        raise InputError(f"{kind} {name}: this is a file, not a folder; {advice}")
    if not path.is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise InputError(f"{kind} {name}: no such folder")
    return Location(name, None if path.is_dir() else revision)


def weight_files(folder: Path) -> list[Path]:
    files = (path for path in folder.iterdir() if path.suffix in _WEIGHT_SUFFIXES)
    # transformers' Trainer saves its arguments beside an adapter, with the same suffix as a weight file.
    skipped = (*ADAPTER_WEIGHTS, "training_args.bin") if (folder / ADAPTER_CONFIG).exists() else ()
    return sorted(path for path in files if path.name not in skipped)


def adapter_weights(adapter: Location) -> Path:
    if found := next(filter(None, map(adapter.optional_file, ADAPTER_WEIGHTS)), None):
        return found
    raise InputError(f"model {adapter.name}: it has an {ADAPTER_CONFIG} and no {ADAPTER_WEIGHTS[0]}")


def _whole_model(location: Location) -> Location:
    if location.is_folder and (stray := next(filter(None, map(location.file, ADAPTER_WEIGHTS)), None)):
        raise InputError(f"model {location.name}: its {stray.name} cannot be applied without an {ADAPTER_CONFIG}")
    if not location.file(CONFIG):
        raise _unreachable(location.name)
    return location


def _refuse_nested_adapter(location: Location) -> None:
    """Refuses a folder with an adapter in a subfolder, which is where peft saves an adapter that has a name."""
    if location.is_folder and (found := min(Path(location.name).glob(f"*/{ADAPTER_CONFIG}"), default=None)):
        raise InputError(
            f"model {location.name}: the adapter in its subfolder {found.parent.name} would not be applied; "
            f"name {found.parent} to test the adapter, or move it away to test the model alone"
        )


def _require_plain_lora(location: Location, adapter: dict[str, Any]) -> None:
    kind = "activated LoRA" if adapter.get("alora_invocation_tokens") else adapter.get("peft_type")
    if kind != "LORA":
        raise InputError(f"model {location.name}: its adapter's type is {kind}, and only LoRA can be applied")
    if (task := adapter.get("task_type")) not in (None, "CAUSAL_LM"):
        raise InputError(f"model {location.name}: its adapter is for the task {task}, not for writing text")
    if importlib.util.find_spec("peft") is None:
        raise InputError(f'model {location.name}: its adapter needs the peft extra (pip install ".[peft]")')


def _unreachable(name: str) -> InputError:
    return InputError(f"model {name}: not a folder with a config.json, nor a Hub model that can be reached from here")
