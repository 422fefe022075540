"""vLLM as an engine, in process or as a server, with a probe of what its scores mean."""

import importlib.util
import math

from oracle.targets.engine.base import Codec
from oracle.targets.hub.checkpoint import Checkpoint
from oracle.targets.served.client import api_key
from oracle.targets.served.engine import RolloutEngine
from oracle.targets.served.protocol import Completion
from oracle.targets.vllm.local import LocalTransport
from oracle.targets.vllm.sampling import refuse_what_differs
from oracle.targets.vllm.server import ServerTransport
from oracle.types.decoder import Decoding
from oracle.types.errors import InputError
from oracle.types.settings import ModelSettings

_PROBE_TEXTS = ("One, two, three,", "Once upon a", "The capital of France is")
_PROBE_WIDTH = 20
# These are the kinds of score that vLLM can return under the name of log-probabilities.
_PROCESSED, _RAW, _LOGITS = "processed log-probabilities", "raw log-probabilities", "logits"


def require_vllm(settings: ModelSettings) -> None:
    """Raises InputError early if vLLM is not installed, or if the server's key is not set."""
    if settings.api_base:
        api_key(settings)
    elif importlib.util.find_spec("vllm") is None:
        raise InputError(
            'engine vllm needs the vllm extra (pip install ".[vllm]"), or api_base to use a server that is running'
        )


def load_vllm_engine(settings: ModelSettings, checkpoint: Checkpoint) -> "VllmEngine":
    require_vllm(settings)
    codec, vocabulary = checkpoint.codec, checkpoint.config.get_text_config().vocab_size
    transport = ServerTransport(settings, vocabulary) if settings.api_base else LocalTransport(settings)
    codec.context_length = min(codec.context_length, transport.context_length)
    try:
        return VllmEngine(transport, codec, vocabulary)
    except BaseException:
        transport.close()
        raise


class VllmEngine(RolloutEngine):
    def __init__(self, transport: ServerTransport | LocalTransport, codec: Codec, vocabulary: int) -> None:
        # vLLM accepts a request for more log-probabilities than it has tokens, and its sampler then fails.
        super().__init__(transport, codec.stop_tokens, vocabulary, min(transport.max_logprobs, vocabulary))
        self._remedy = transport.remedy
        if self.max_width < 2:
            raise InputError(f"{transport.name} lists too few tokens a step; {transport.remedy}")
        self._scores = self._probe(codec)

    def check(self, decoding: Decoding) -> None:
        refuse_what_differs(decoding)
        if decoding.temperature == 0:
            return
        neutral = decoding == Decoding(max_new_tokens=decoding.max_new_tokens, order=decoding.order)
        if self._scores == _LOGITS or (self._scores == _RAW and not neutral):
            raise InputError(
                f"{self._transport.name} returns {self._scores}, which are not this decoder's probabilities; "
                f"{self._remedy}"
            )

    def _probe(self, codec: Codec) -> str:
        """Detects the kind of scores. At top-k 1, processed ones are -inf for the rest; log-probabilities sum to 1."""
        listed = min(_PROBE_WIDTH, self.max_width)
        # Top-k alone would keep tokens that tie.
        requests = [Completion(codec.encode(text), Decoding(top_k=1, top_p=0.01), listed) for text in _PROBE_TEXTS]
        try:
            steps = [step for (step,) in self._transport.complete(requests)]
        except ValueError as error:
            raise InputError(str(error)) from error
        if any(-math.inf in step.scores.values() for step in steps):
            return _PROCESSED if all(abs(step.mass - 1) < 1e-3 for step in steps) else _LOGITS
        return _RAW if all(1e-3 < step.mass < 1 + 1e-3 for step in steps) else _LOGITS
