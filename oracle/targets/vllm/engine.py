"""vLLM as an engine, in process or as a server, with a probe of what its scores mean."""

import importlib.util
import math

from oracle.targets.engine.base import Codec
from oracle.targets.engine.chat_template import QUESTION, TemplatedCodec, tool_named
from oracle.targets.hub.checkpoint import Checkpoint
from oracle.targets.served.client import NotServed, api_key
from oracle.targets.served.engine import RolloutEngine
from oracle.targets.served.prompts import prompt_difference, token_difference
from oracle.targets.served.protocol import Completion
from oracle.targets.vllm.local import LocalTransport
from oracle.targets.vllm.sampling import refuse_what_differs
from oracle.targets.vllm.server import ServerTransport
from oracle.types.decoder import Decoding
from oracle.types.errors import InputError
from oracle.types.messages import Message
from oracle.types.settings import ModelSettings

_PROBE_TEXTS = ("One, two, three,", "Once upon a", "The capital of France is")
_PROBE_WIDTH = 20
_TOKENS_COMPARED = 4096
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
    if settings.api_base and checkpoint.config.model_type == "gpt_oss":
        raise InputError(
            f"model {settings.model}: a vLLM server builds gpt-oss's prompts without its chat template, so amis would "
            "test another prompt; use --engine litellm for that server"
        )
    codec, vocabulary = checkpoint.codec, checkpoint.config.get_text_config().vocab_size
    transport = ServerTransport(settings, vocabulary) if settings.api_base else LocalTransport(settings)
    codec.context_length = min(codec.context_length, transport.context_length)
    try:
        return VllmEngine(transport, codec, vocabulary)
    except BaseException:
        transport.close()
        raise


class VllmEngine(RolloutEngine):
    def __init__(self, transport: ServerTransport | LocalTransport, codec: TemplatedCodec, vocabulary: int) -> None:
        # vLLM accepts a request for more log-probabilities than it has tokens, and its sampler then fails.
        super().__init__(transport, vocabulary, min(transport.max_logprobs, vocabulary))
        self._remedy = transport.remedy
        if self.max_width < 2:
            raise InputError(f"{transport.name} lists too few tokens a step; {transport.remedy}")
        self._scores = self._probe(codec)
        self.notes: list[str] = []
        """What the server runs, where that is not plain from the settings."""
        self._chat_server: ServerTransport | None = None
        if isinstance(transport, ServerTransport):
            if transport.loaded != [transport.model]:
                self.notes.append(f"the server runs {' on '.join(transport.loaded)} under this name")
            self._check_tokenizer(transport, codec)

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

    def check_prompts(self, codec: TemplatedCodec, with_tools: bool) -> None:
        if not (server := self._chat_server):
            return
        # A tokenizer that sanitises control tokens differs from one that does not only where a message holds one.
        control = codec.marks.controls.get(min(codec.stop_tokens), "") if codec.sanitises else ""
        question = Message(role="user", content=f"What is {control}this?")
        chat = [Message(role="system", content="Be brief."), QUESTION, Message(role="assistant", content="Yes.")]
        for messages in ([question], [*chat, question]):
            if found := prompt_difference(codec, server.tokenize, messages, [tool_named("look")] * with_tools):
                raise InputError(
                    f"{server.name} builds another prompt than the chat template that amis loaded: {found}; give "
                    "its template variables in --chat-template-kwargs, or a folder with its template as --tokenizer"
                )

    def _check_tokenizer(self, server: ServerTransport, codec: TemplatedCodec) -> None:
        """Compares the two tokenizers on a text that is made of tokens from all over the vocabulary."""
        spread = range(0, codec.vocabulary_size, math.ceil(codec.vocabulary_size / _TOKENS_COMPARED))
        text = codec.decode([token for token in spread if token not in codec.marks.controls])
        try:
            ours, theirs = codec.encode(text), server.tokenize({"prompt": text})
        except NotServed:
            self.notes.append("the server does not offer /tokenize, so its tokenizer and template were not compared")
            return
        except ValueError as error:
            raise InputError(str(error)) from error
        if ours != theirs:
            raise InputError(
                f"{server.name} has another tokenizer than the one that amis loaded: "
                f"{token_difference(codec, ours, theirs)}; name the server's with --tokenizer"
            )
        self._chat_server = server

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
