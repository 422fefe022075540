"""A model on llama.cpp. If amis runs the server, it starts it only when tokens or probabilities are first needed."""

import logging
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import PurePath
from typing import Any

from oracle.targets.llama_cpp.codec import LlamaCodec
from oracle.targets.llama_cpp.engine import LlamaEngine
from oracle.targets.llama_cpp.gguf_file import gguf_fingerprint
from oracle.targets.llama_cpp.process import OwnServer, find_program
from oracle.targets.llama_cpp.sampling import notes_on_defaults
from oracle.targets.llama_cpp.server import LlamaTransport
from oracle.targets.served.client import Client, address_of
from oracle.types.errors import InputError
from oracle.types.hashing import digest
from oracle.types.settings import ModelSettings

log = logging.getLogger(__name__)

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
        if PurePath(settings.model).name not in {PurePath(name).name for name in (*names, props.get("model_path", ""))}:
            raise InputError(f"model {settings.model}: {client.name} serves only {names[0]}")
        adapters = client.ask("/lora-adapters", None, lambda found: [(each["path"], each["scale"]) for each in found])
        transport = LlamaTransport(client, context, vocabulary)
        self.codec = LlamaCodec(client, transport, props)
        self.engine = LlamaEngine(transport, self.codec)
        self.sampling_defaults = props["default_generation_settings"].get("params", {})
        self.bits_per_weight = 8 * size / max(parameters, 1)
        # A server does not expose its weights, but their size tells one quantisation from another.
        self.fingerprints = {
            "served_model": digest(parameters, size, adapters),
            "chat_template": self.codec.fingerprint,
        }


class LlamaModel:
    def __init__(self, settings: ModelSettings) -> None:
        for name, reason in _UNSUPPORTED.items():
            if getattr(settings, name) != ModelSettings.model_fields[name].default:
                raise InputError(f"{name}: engine llama.cpp {reason}")
        self._settings, self._resources = settings, ExitStack()
        self._file_fingerprint = None
        if not settings.api_base:
            find_program()
            self._file_fingerprint = gguf_fingerprint(settings.model)

    @property
    def fingerprints(self) -> dict[str, str]:
        return {"weights": self._file_fingerprint} if self._file_fingerprint else self.server.fingerprints

    def notes(self, settings: ModelSettings) -> list[str]:
        """Returns notes on how a deployment's sampling may differ from the sampling in `settings`."""
        if self._settings.api_base:
            return notes_on_defaults(self.server.sampling_defaults, settings)
        unset = [name for name in ("temperature", "top_k", "top_p", "min_p") if getattr(settings, name) is None]
        return [f"llama-server and Ollama have their own defaults for {', '.join(unset)}"] if unset else []

    def codec_for(self, settings: ModelSettings) -> LlamaCodec:
        """Returns the codec for these settings, and logs the warnings that need a running server."""
        codec = self.server.codec.with_template_options(settings.chat_template_kwargs, settings.now)
        if self.server.bits_per_weight < 16:
            log.warning(
                "model %s: on quantised weights llama.cpp's probabilities vary with the batch, and so do the bounds",
                settings.model,
            )
        for name in codec.ignored_variables():
            log.warning("model %s: its chat template seems not to use %s", settings.model, name)
        if not codec.renders_as_the_server():
            log.warning(
                "model %s: llama-server's chat endpoint builds a different prompt from the one that amis renders; "
                "if it sets template variables, such as enable_thinking, give the same in chat_template_kwargs",
                settings.model,
            )
        return codec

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
