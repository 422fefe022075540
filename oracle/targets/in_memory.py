"""Targets that the caller holds as Python objects: a function, or a loaded transformers model."""

import copy
from itertools import chain
from typing import TYPE_CHECKING, Any

from oracle.targets.engine.base import Engine
from oracle.targets.models import ModelInfo, Models
from oracle.types.errors import InputError
from oracle.types.settings import ModelSettings

if TYPE_CHECKING:
    from oracle.targets.hub.checkpoint import Checkpoint


class WithFunction(Models):
    def __init__(self, function: object) -> None:
        super().__init__()
        self.keys = {"model": f"<{getattr(function, '__name__', 'function')}>", "engine": "python"}
        """The settings that stand for it."""
        self._function = function

    def inspect(self, settings: ModelSettings) -> ModelInfo:
        is_own = settings.model == self.keys["model"]
        return ModelInfo(decoding=settings.decoding({})) if is_own else super().inspect(settings)

    def function(self, settings: ModelSettings) -> object:
        return self._function if settings.model == self.keys["model"] else super().function(settings)


class WithLoadedModel(Models):
    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__()
        if not hasattr(tokenizer, "apply_chat_template"):
            raise InputError("a loaded model needs its tokenizer: Oracle(model, tokenizer=tokenizer)")
        if not tokenizer.chat_template:
            raise InputError("the tokenizer has no chat template")
        if not model.can_generate() or model.config.is_encoder_decoder:
            raise InputError(f"the model is a {type(model).__name__}, not a decoder that writes text")
        self.keys = {
            "model": f"<{type(model).__name__}>",
            "engine": "torch",
            "dtype": str(model.dtype).removeprefix("torch."),
            "device": "cpu" if model.device.type == "cpu" else "auto",
        }
        """The settings that stand for it."""
        self._model, self._tokenizer = model, tokenizer
        self._own: Checkpoint | None = None

    def checkpoint(self, settings: ModelSettings) -> "Checkpoint":
        from oracle.targets.hub.checkpoint import checkpoint_of

        if settings.model != self.keys["model"]:
            return super().checkpoint(settings)
        generation = self._model.generation_config.to_diff_dict()
        self._own = self._own or checkpoint_of(settings.model, self._model.config, self._tokenizer, generation)
        return self._own

    def _load(self, settings: ModelSettings) -> Engine:
        """The engine changes layers and settings, so it gets a copy of the model that shares only the tensors."""
        from oracle.targets.torch.loading import engine_for

        if settings.model != self.keys["model"]:
            return super()._load(settings)
        tensors = {id(tensor): tensor for tensor in chain(self._model.parameters(), self._model.buffers())}
        twin = copy.deepcopy(self._model, tensors).eval()
        return engine_for(twin, settings, twin.config)
