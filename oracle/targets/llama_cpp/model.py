"""A model on llama.cpp. If amis runs the server, it starts it only when tokens or probabilities are first needed."""

from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

from oracle.targets.llama_cpp.codec import LlamaCodec
from oracle.targets.llama_cpp.engine import LlamaEngine
from oracle.targets.llama_cpp.gguf_file import GgufFile
from oracle.targets.llama_cpp.process import OwnServer, find_program, refuse_config_files
from oracle.targets.llama_cpp.sampling import notes_on_defaults
from oracle.targets.llama_cpp.server import LlamaTransport
from oracle.targets.served.client import Client, address_of
from oracle.types.errors import InputError, short
from oracle.types.hashing import digest
from oracle.types.settings import ModelSettings

_UNSUPPORTED = {
    "tokenizer": "takes its tokens from the server",
    "dtype": "runs a GGUF file as it is",
    "vllm_args": "takes no vLLM arguments",
}


class Connection:
    """A llama-server that has passed the probes, and what it says of its model."""

    def __init__(self, client: Client, settings: ModelSettings) -> None:
        props, context, slots = client.ask("/props", None, _read_props, patient=False)
        # Requests beyond the number of slots would only wait in the server's queue, and use up their timeouts.
        client.concurrency = settings.concurrency or slots
        names, vocabulary, parameters, size = client.ask("/v1/models", None, _read_card)
        self.path = str(props.get("model_path") or names[0])
        if settings.api_base and not _is_served(settings.model, names, self.path, size):
            raise InputError(
                f"model {settings.model}: {client.name} serves only {short(names[0])}, from the file "
                f"{short(self.path)} with {size:,} bytes of weights"
            )
        self.adapters = client.ask("/lora-adapters", None, _read_adapters)
        if unapplied := next((path for path, scale in self.adapters if not scale), None):
            raise InputError(
                f"model {settings.model}: {client.name} has loaded the adapter {short(unapplied)} and does not apply "
                "it; restart it with the adapter applied, or without the adapter"
            )
        transport = LlamaTransport(client, context, vocabulary, [scale for _, scale in self.adapters])
        self.codec = LlamaCodec(client, transport, props)
        self.engine = LlamaEngine(transport, self.codec)
        self.sampling_defaults = props["default_generation_settings"].get("params", {})
        self.bits_per_weight = 8 * size / max(parameters, 1)
        # A server does not expose its weights, but their size tells one quantisation from another.
        self.fingerprints = {
            "served_model": digest(parameters, size, self.adapters),
            "chat_template": self.codec.fingerprint,
        }


class LlamaModel:
    def __init__(self, settings: ModelSettings) -> None:
        for name, reason in _UNSUPPORTED.items():
            if getattr(settings, name) != ModelSettings.model_fields[name].default:
                raise InputError(f"{name}: engine llama.cpp {reason}")
        self._settings, self._resources = settings, ExitStack()
        self._file = None
        if not settings.api_base:
            find_program()
            refuse_config_files()
            self._file = GgufFile(settings.model)

    @property
    def fingerprints(self) -> dict[str, str]:
        return {"weights": self._file.fingerprint} if self._file else self.server.fingerprints

    @property
    def is_quantised(self) -> bool:
        return self._file.is_quantised if self._file else self.server.bits_per_weight < 16

    def notes(self, settings: ModelSettings) -> list[str]:
        """Returns notes on what a server runs, and on how a deployment's sampling may differ from `settings`."""
        if self._file:
            unset = [name for name in ("temperature", "top_k", "top_p", "min_p") if getattr(settings, name) is None]
            return [f"llama-server and Ollama have their own defaults for {', '.join(unset)}"] if unset else []
        server = self.server
        notes = [f"the server runs {short(server.path)} under this name"] if server.path != settings.model else []
        notes += [f"the server applies the adapter {short(path)} at scale {scale:g}" for path, scale in server.adapters]
        return notes + notes_on_defaults(server.sampling_defaults, settings)

    def close(self) -> None:
        self._resources.close()

    @cached_property
    def server(self) -> Connection:
        settings = self._settings
        with ExitStack() as resources:
            if settings.api_base:
                name, address = f"the llama-server at {settings.api_base}", address_of(settings)
            else:
                name = f"llama-server with {settings.model}"
                address = resources.enter_context(closing(OwnServer(settings))).address
            client = resources.enter_context(closing(Client(name, "llama.cpp", address, settings.timeout, 1)))
            with client.connecting():
                connection = Connection(client, settings)
            self._resources = resources.pop_all()
        return connection


def _is_served(named: str, aliases: list[str], path: str, weight_bytes: int) -> bool:
    """Whether the server, which loaded `path`, runs the file or the alias that the user named."""
    if Path(named).is_file():
        ours = GgufFile(named)
        if not ours.can_hold(weight_bytes):
            return False
        if Path(path).is_file():
            return GgufFile(path).fingerprint == ours.fingerprint
        return PurePath(path).name == PurePath(named).name
    parts = PurePath(named).parts
    # An alias that looks like a file's name must not stand for another file.
    return PurePath(path).parts[-len(parts) :] == parts or (named in aliases and not named.endswith(".gguf"))


def _read_adapters(answer: Any) -> list[tuple[str, float]]:
    return [(str(adapter["path"]), float(adapter["scale"])) for adapter in answer]


def _read_props(props: Any) -> tuple[dict[str, Any], int, int]:
    if props.get("role") == "router":
        raise ValueError("it routes between models; start a server for only this model")
    if not props.get("chat_template"):
        raise ValueError("it shows no chat template")
    return props, int(props["default_generation_settings"]["n_ctx"]), max(int(props["total_slots"]), 1)


def _read_card(answer: Any) -> tuple[list[str], int, int, int]:
    """Returns the model's names, and the sizes of its vocabulary, its parameters and its weights in bytes."""
    (card,) = answer["data"]
    names, meta = [str(name) for name in (card["id"], *card.get("aliases", ()))], card["meta"]
    return names, int(meta["n_vocab"]), int(meta["n_params"]), int(meta["size"])
