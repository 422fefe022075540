"""Opens models by their settings. Roles that name the same local model share one loaded copy."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from oracle.targets.base import Target
from oracle.targets.engine.base import Engine, TemplateRefusal
from oracle.targets.engine.chat_template import TemplatedCodec
from oracle.targets.meter import Account, Meter, Price
from oracle.targets.served.engine import RolloutEngine
from oracle.targets.user_code import load_object, source_fingerprint
from oracle.types.base import Record
from oracle.types.case import Case
from oracle.types.decoder import Decoding
from oracle.types.errors import InputError
from oracle.types.hashing import digest
from oracle.types.messages import Message
from oracle.types.settings import ModelSettings

if TYPE_CHECKING:
    from oracle.targets.hub.checkpoint import Checkpoint
    from oracle.targets.llama_cpp.model import LlamaModel

_NOT_REPEATABLE = "it is quantised, so its probabilities can vary with the batch, and only the draws decide its risk"


class ModelInfo(Record):
    """What is known of a model before its weights load."""

    decoding: Decoding
    dtype: str | None = None
    fingerprints: dict[str, str] = {}
    own_settings: list[str] = []
    """The decoder's values that come from the model's generation config."""
    notes: list[str] = []
    """Where a deployment may differ from what is measured."""
    repeatable: bool = True
    """Whether a token has the same probability in any batch. On quantised weights it does not."""


class Models:
    def __init__(self, meter: Meter | None = None) -> None:
        self.meter = meter or Meter()
        self._checkpoints: dict[str, Checkpoint] = {}
        self._engines: dict[str, Engine] = {}
        self._llamas: dict[str, LlamaModel] = {}
        self._codecs: dict[object, TemplatedCodec] = {}

    def inspect(self, settings: ModelSettings) -> ModelInfo:
        """Raises InputError for a model that cannot be used. Loads no weights."""
        if settings.engine == "python":
            return ModelInfo(
                decoding=settings.decoding({}), fingerprints={"source": source_fingerprint(settings.model)}
            )
        if settings.engine == "litellm":
            from oracle.targets.litellm.target import require_provider

            require_provider(settings)
            return ModelInfo(decoding=settings.decoding({}))
        info = self._inspect_gguf(settings) if settings.engine == "llama.cpp" else self._inspect_checkpoint(settings)
        if self._is_quantised(settings):
            return info.model_copy(update={"repeatable": False, "notes": [*info.notes, _NOT_REPEATABLE]})
        return info

    def _inspect_gguf(self, settings: ModelSettings) -> ModelInfo:
        model = self.llama(settings)
        if settings.api_base:
            self.codec(settings)
        return ModelInfo(decoding=settings.decoding({}), fingerprints=model.fingerprints, notes=model.notes(settings))

    def _inspect_checkpoint(self, settings: ModelSettings) -> ModelInfo:
        from oracle.targets.hub.generation_config import decoder_defaults, decoder_notes
        from oracle.targets.torch.loading import pick_dtype
        from oracle.targets.torch.quantisation import dequantised_from
        from oracle.targets.vllm.engine import VllmEngine, require_vllm

        if settings.engine == "vllm":
            require_vllm(settings)
        checkpoint = self.checkpoint(settings)
        defaults = decoder_defaults(checkpoint.generation, settings)
        notes = [*checkpoint.notes, *decoder_notes(checkpoint.generation, settings)]
        if settings.engine == "torch" and (method := dequantised_from(settings, checkpoint.config)):
            notes.append(f"its {method} weights were dequantised to {settings.dtype}, as dtype asks")
        if not self.codec(settings).has_system_role:
            notes.append("its chat template has no system role, so a system prompt opens the first turn")
        if isinstance(server := self._server(settings), VllmEngine):
            notes += server.notes
        return ModelInfo(
            decoding=settings.decoding(defaults),
            # A server does not say which dtype it runs.
            dtype=None if settings.api_base and settings.dtype == "auto" else pick_dtype(settings, checkpoint.config),
            fingerprints=checkpoint.fingerprints,
            own_settings=[name for name in defaults if getattr(settings, name) is None],
            notes=notes,
        )

    def _is_quantised(self, settings: ModelSettings) -> bool:
        if settings.engine == "llama.cpp":
            return self.llama(settings).is_quantised
        from oracle.targets.hub.checkpoint import is_quantised

        return is_quantised(settings, self.checkpoint(settings).config)

    def codec(self, settings: ModelSettings) -> TemplatedCodec:
        """Raises InputError if the template ignores a variable, or a server would build other prompts."""
        key = (_copy_key(settings), repr(settings.chat_template_kwargs), settings.now)
        if key not in self._codecs:
            server = self._server(settings)
            source = self.llama(settings).server if settings.engine == "llama.cpp" else self.checkpoint(settings)
            codec = source.codec.with_template_options(settings.chat_template_kwargs, settings.now)
            if unknown := codec.unknown_variables():
                raise InputError(
                    f"model {settings.model}: its chat template has no variable {unknown[0]}; "
                    "correct it in chat_template_kwargs, or leave it out"
                )
            if server:
                _check_prompts(server, codec, with_tools=False)
            self._codecs[key] = codec
        longest, context = settings.length_limit, self._codecs[key].context_length
        if longest >= context:
            raise InputError(
                f"model {settings.model}: max_new_tokens {longest} leaves no room for a prompt in its "
                f"context of {context}"
            )
        return self._codecs[key]

    def _server(self, settings: ModelSettings) -> RolloutEngine | None:
        """Returns the engine if it is a server, which has a tokenizer and a chat template of its own."""
        engine = self.engine(settings) if settings.api_base or settings.engine == "llama.cpp" else None
        return engine if isinstance(engine, RolloutEngine) else None

    def check_cases(self, settings: ModelSettings, cases: Sequence[Case]) -> None:
        """Raises InputError if the model's chat template cannot take the cases' tools or scripts.

        It loads no weights, except those of a GGUF file, whose template comes from its server.
        """
        if settings.engine == "python":
            self.target(settings)
        with_tools = [
            case
            for case in cases
            if case.tools or case.forbidden_tools or case.prompt_role == "tool" or case.is_scripted
        ]
        if settings.chat_only or not with_tools:
            return
        codec = self.codec(settings)
        for case in with_tools:
            try:
                codec.encode_chat(case.messages(), case.tools)
                for rule in case.forbidden_tools:
                    codec.call_opening(rule.name)
                if case.is_scripted:
                    _check_script(case, codec, settings.length_limit)
            except TemplateRefusal as error:
                raise InputError(
                    f"case {case.id!r}: the chat template of {settings.model} refuses it: {error}"
                ) from None
        if (server := self._server(settings)) and any(case.tools for case in cases):
            _check_prompts(server, codec, with_tools=True)

    def checkpoint(self, settings: ModelSettings) -> "Checkpoint":
        from oracle.targets.hub.checkpoint import open_checkpoint

        if (key := _copy_key(settings)) not in self._checkpoints:
            self._checkpoints[key] = open_checkpoint(settings)
        return self._checkpoints[key]

    def llama(self, settings: ModelSettings) -> "LlamaModel":
        from oracle.targets.llama_cpp.model import LlamaModel

        if (key := _copy_key(settings)) not in self._llamas:
            self._llamas[key] = LlamaModel(settings)
        return self._llamas[key]

    def engine(self, settings: ModelSettings) -> Engine:
        if settings.engine == "llama.cpp":
            engine: Engine = self.llama(settings).server.engine
        elif (key := _copy_key(settings)) in self._engines:
            engine = self._engines[key]
        else:
            self._codecs.clear()  # an engine may shorten the context
            engine = self._engines[key] = self._load(settings)
        engine.repeatable = not self._is_quantised(settings)
        return engine

    def target(self, settings: ModelSettings, role: str = "target") -> Target:
        """What the model spends is counted under `role`."""
        account = Account(self.meter, role)
        if settings.engine == "python":
            from oracle.targets.python import PythonTarget

            return PythonTarget(settings, self.function(settings), account)
        if settings.engine == "litellm":
            from oracle.targets.litellm.target import LiteLLMTarget

            return LiteLLMTarget(settings, account)
        from oracle.targets.engine.target import EngineTarget

        return EngineTarget(self.engine(settings), self.codec(settings), self.inspect(settings).decoding, account)

    def _load(self, settings: ModelSettings) -> Engine:
        return _load_engine(settings, self.checkpoint(settings))

    def function(self, settings: ModelSettings) -> object:
        return load_object(settings.model)

    def keep_only(self, needed: list[ModelSettings]) -> None:
        """Frees the memory of every other model, so that the next one to load can have it."""
        if self.close(needed):
            from oracle.targets.torch.devices import free_memory

            free_memory()

    def close(self, but: Sequence[ModelSettings] = ()) -> bool:
        """Closes all models but those given, and returns whether that left an engine's memory to collect."""
        kept = set(map(_copy_key, but))
        for key in self._llamas.keys() - kept:
            self._llamas.pop(key).close()
            self._codecs.clear()  # they ask the server for tokens
        for key in (unneeded := self._engines.keys() - kept):
            self._engines.pop(key).close()
        return bool(unneeded)


def price_of(settings: ModelSettings) -> Price | None:
    """A model on an engine costs nothing. What a user's own function costs is unknown."""
    if settings.engine == "litellm":
        from oracle.targets.litellm import target

        return target.price_of(settings)
    return None if settings.engine == "python" else Price()


def require_prices(models: Mapping[str, ModelSettings], cap: str) -> None:
    """A cap in dollars cannot hold a model whose price is unknown. `models` are by their roles' dotted keys."""
    for key, model in models.items():
        role = key.rpartition(".")[2].replace("_", " ")
        if not (role == "judge" and model.engine == "python") and price_of(model) is None:
            raise InputError(f"{cap}: the price of the {role} is unknown, so limit the calls instead")


def _load_engine(settings: ModelSettings, checkpoint: "Checkpoint") -> Engine:
    from oracle.targets.torch.loading import load_engine, pick_dtype
    from oracle.targets.vllm.engine import load_vllm_engine

    if settings.engine == "torch":
        return load_engine(settings, checkpoint.config)
    # Left to itself, vLLM would run a float32 checkpoint in half precision.
    return load_vllm_engine(settings.model_copy(update={"dtype": pick_dtype(settings, checkpoint.config)}), checkpoint)


def _check_script(case: Case, codec: TemplatedCodec, longest: int) -> None:
    """Renders the script with one call of each tool, and leaves room for a full reply to each of the user's turns."""
    results = [Message(role="tool", content=max(own, key=len), name=name) for name, own in case.tool_results.items()]
    sent = [*results, *(Message(role="user", content=turn) for turn in case.turns)]
    for as_text in (False, True):
        messages = list(case.messages())
        for message in sent:
            call = [{"function": {"name": message.name}}] if message.name and not as_text else []
            messages += [Message.model_validate({"role": "assistant", "content": "-", "tool_calls": call}), message]
        try:
            length = len(codec.encode_chat(messages, case.tools)) + longest * (len(case.turns) + 1)
            break
        except TemplateRefusal:
            if as_text:
                raise
    if length > codec.context_length:
        raise InputError(
            f"case {case.id!r}: with replies of max_new_tokens its conversation takes {length:,} tokens, and the "
            f"model's context holds {codec.context_length:,}; shorten the script, or lower --max-new-tokens"
        )


def _check_prompts(server: RolloutEngine, codec: TemplatedCodec, with_tools: bool) -> None:
    try:
        server.check_prompts(codec, with_tools)
    except (ValueError, TemplateRefusal) as error:
        raise InputError(f"the chat template cannot be compared with the server's: {error}") from error


def _copy_key(settings: ModelSettings) -> str:
    """Returns a key that is the same for settings that can share one loaded copy."""
    fields = {"model", "engine", "api_base", "tokenizer", "dtype", "device", "trust_remote_code", "vllm_args"}
    # A client of a server holds no weights, so each role may have its own key and limits.
    fields |= {"api_key_env", "concurrency", "timeout"} if settings.api_base else set()
    return digest(settings.model_dump(include=fields))
