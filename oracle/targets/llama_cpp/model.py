"""A model on llama.cpp. If amis runs the server, it starts it only when tokens or probabilities are first needed."""

import logging
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import PurePath
from typing import Any, NamedTuple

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


class _ModelCard(NamedTuple):
    names: list[str]
    vocabulary: int
    parameters: int
    size: int


class _Opened(NamedTuple):
    codec: LlamaCodec
    engine: LlamaEngine
    card: _ModelCard
    adapters: list[tuple[str, float]]
    defaults: dict[str, Any]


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
    def codec(self) -> LlamaCodec:
        return self._opened.codec

    @property
    def engine(self) -> LlamaEngine:
        return self._opened.engine

    @property
    def fingerprints(self) -> dict[str, str]:
        if self._file_fingerprint:
            return {"weights": self._file_fingerprint}
        # A server does not expose its weights, but their size tells one quantisation from another.
        card, adapters = self._opened.card, self._opened.adapters
        return {"served_model": digest(card.parameters, card.size, adapters), "chat_template": self.codec.fingerprint}

    @property
    def bits_per_weight(self) -> float:
        return 8 * self._opened.card.size / max(self._opened.card.parameters, 1)

    def notes(self, settings: ModelSettings) -> list[str]:
        """Returns notes on how a deployment's sampling may differ from the sampling in `settings`."""
        if self._settings.api_base:
            return notes_on_defaults(self._opened.defaults, settings)
        unset = [name for name in ("temperature", "top_k", "top_p", "min_p") if getattr(settings, name) is None]
        return [f"llama-server and Ollama have their own defaults for {', '.join(unset)}"] if unset else []

    def codec_for(self, settings: ModelSettings) -> LlamaCodec:
        """Returns the codec for these settings, and logs the warnings that need a running server."""
        codec = self.codec.with_template_options(settings.chat_template_kwargs, settings.now)
        if self.bits_per_weight < 16:
            log.warning(
                "model %s: on quantised weights llama.cpp's probabilities vary with the batch, and so do the bounds",
                settings.model,
            )
        for name in codec.ignored_options():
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
    def _opened(self) -> _Opened:
        settings = self._settings
        with ExitStack() as resources:
            if settings.api_base:
                name, address = f"the llama-server at {settings.api_base}", address_of(settings)
            else:
                name = f"llama-server with {settings.model}"
                address = resources.enter_context(closing(OwnServer(settings))).address
            client = resources.enter_context(closing(Client(name, "llama.cpp", address, settings.timeout, 1)))
            with client.connecting():
                opened = self._connect(client)
            self._resources = resources.pop_all()
        return opened

    def _connect(self, client: Client) -> _Opened:
        props, context, slots = client.ask("/props", None, _read_props, patient=False)
        # Requests beyond the number of slots would only wait in the server's queue, and use up their timeouts.
        client.concurrency = self._settings.concurrency or slots
        card = client.ask("/v1/models", None, _read_card)
        names = {PurePath(name).name for name in (*card.names, str(props.get("model_path", "")))}
        if PurePath(self._settings.model).name not in names:
            raise InputError(f"model {self._settings.model}: {client.name} serves only {card.names[0]}")
        adapters = client.ask("/lora-adapters", None, lambda found: [(each["path"], each["scale"]) for each in found])
        transport = LlamaTransport(client, context, card.vocabulary)
        codec = LlamaCodec(client, transport, props)
        defaults = props["default_generation_settings"].get("params", {})
        return _Opened(codec, LlamaEngine(transport, codec), card, adapters, defaults)


def _read_props(props: Any) -> tuple[dict[str, Any], int, int]:
    if props.get("role") == "router":
        raise ValueError("it routes between models; start a server for only this model")
    if not props.get("chat_template"):
        raise ValueError("it shows no chat template")
    return props, int(props["default_generation_settings"]["n_ctx"]), max(int(props["total_slots"]), 1)


def _read_card(answer: Any) -> _ModelCard:
    (card,) = answer["data"]
    numbers = (int(card["meta"][name]) for name in ("n_vocab", "n_params", "size"))
    return _ModelCard([str(name) for name in (card["id"], *card.get("aliases", ()))], *numbers)
