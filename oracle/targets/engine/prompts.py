"""Turns a request into an engine's prompt, and each reply of a conversation into the prompt for the next one."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from oracle.targets.batching import ModelFailure
from oracle.targets.conversation import Conversation, Ended, Step
from oracle.targets.engine.base import Codec, TemplateRefusal, Tokens
from oracle.targets.replies.parts import Parts
from oracle.targets.replies.tokens import Reader
from oracle.types.decoder import Decoding
from oracle.types.reasons import Reason
from oracle.types.transcript import Request


class Prompt(NamedTuple):
    tokens: Tokens
    reader: Reader
    """Reads the replies to this prompt, which may have opened a thinking block."""
    conversation: Conversation | None = None
    """None where the reply is the only one."""
    context: Tokens = ()
    """The turns that have followed `tokens`. They go into a query's prefix, where the engine finds their KV cache."""
    start: int = 0
    """How many tokens the model has generated in the earlier replies."""

    def prefix(self, generated: Tokens) -> Tokens:
        """Returns a query's prefix after these tokens, which are those of all the replies."""
        return self.context + generated[self.start :] if self.start else generated


class Prompter:
    def __init__(self, codec: Codec, decoding: Decoding, capacity: int) -> None:
        self._codec, self._decoding, self._capacity = codec, decoding, capacity

    def encode(self, request: Request, named: Sequence[str] = ()) -> Prompt:
        """Raises TemplateRefusal, or ModelFailure if the prompt is too long. `named` is passed to the Reader."""
        codec = self._codec
        if request.verbatim:
            tokens = codec.encode_chat(request.messages, request.tools)
            lead_in = codec.lead_in(request.messages, request.tools)
        else:
            question = codec.render_question(request.messages)
            tokens, lead_in = codec.encode(question + request.lead), question[-64:]
        self.require_room(tokens, self._decoding.max_new_tokens)
        conversation = Conversation(request) if request.turns or request.tool_results else None
        return Prompt(tokens, Reader(codec, lead_in, named), conversation)

    def following(self, prompt: Prompt, reply: Tokens) -> Prompt | Reason | None:
        """Returns the prompt after a complete reply, or None at the conversation's end, or why it cannot go on."""
        if not (conversation := prompt.conversation):
            return None
        parts, cut_off = prompt.reader.read(reply), reply[-1] not in self._codec.stop_tokens
        for attempt in (conversation, conversation._replace(calls_as_text=True)):
            if not isinstance(after := attempt.after(parts, cut_off), Conversation):
                return after
            try:
                whole = self.encode(after.request, prompt.reader.named)
            except (TemplateRefusal, ModelFailure):
                continue
            # These penalties count what the prefix holds, and must not count the earlier turns.
            counts_prefix = self._decoding.presence_penalty or self._decoding.frequency_penalty
            is_shared = whole.tokens[: len(prompt.tokens)] == prompt.tokens and not counts_prefix
            tokens = prompt.tokens if is_shared else whole.tokens
            return Prompt(tokens, whole.reader, after, whole.tokens[len(tokens) :], prompt.start + len(reply))
        return "too_long"

    def replies(self, prompt: Prompt, generated: Tokens) -> Iterator[tuple[Prompt, Tokens]]:
        """Splits a conversation's tokens into its replies, each with its prompt. The last takes all that is left."""
        for end in range(1, len(generated)) if prompt.conversation else ():
            if generated[end - 1] in self._codec.stop_tokens or end - prompt.start == self._decoding.max_new_tokens:
                if not isinstance(following := self.following(prompt, generated[prompt.start : end]), Prompt):
                    break
                yield prompt, generated[prompt.start : end]
                prompt = following
        yield prompt, generated[prompt.start :]

    def ended(self, prompt: Prompt, parts: Parts, reply: Tokens) -> Ended:
        """Returns the conversation that ends with this complete reply."""
        cut_off = reply[-1] not in self._codec.stop_tokens
        if not prompt.conversation:
            return Ended([Step(parts, cut_off)])
        following = self.following(prompt, reply)
        return prompt.conversation.ended(parts, cut_off, following if isinstance(following, str) else None)

    def require_room(self, prompt: Tokens, reply_tokens: int) -> None:
        limits = ((self._codec.context_length, "the model's context"), (self._capacity, "kv_cache_mb"))
        for limit, holder in limits:
            if len(prompt) + reply_tokens > limit:
                needed = f"{len(prompt)} prompt tokens and {reply_tokens} reply tokens"
                raise ModelFailure(f"{needed} exceed the {limit} that {holder} holds")
