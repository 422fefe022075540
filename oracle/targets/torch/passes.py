"""The tuned path's two forward passes: the model's own, and a leaner one for layers that are built like Llama's."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import rms_norm, silu

from oracle.targets.torch.attention.base import TreePass
from oracle.targets.torch.attention.kernels import Scoring
from oracle.targets.torch.packing import PackedPart

Forward = Callable[[Any, Tensor, Tensor, TreePass], Tensor]
"""Takes a model, and each row's token and position. It returns the logits, of which a prefill needs none."""

LEAN_FAMILIES = {"llama", "mistral", "ministral", "qwen2", "qwen3"}


def own_forward(model: Any, tokens: Tensor, positions: Tensor, tree_pass: TreePass) -> Tensor:
    output = model(
        input_ids=tokens[None],
        position_ids=positions[None],
        # 0 keeps them all. Given a count, Gemma 4 would leave the other rows out of its last layers.
        logits_to_keep=positions.new_zeros(1) if tree_pass.is_prefill else 0,
        use_cache=False,
        tree_pass=tree_pass,
    )
    logits: Tensor = output.logits[0]
    return logits


def can_be_lean(model: Any) -> bool:
    """Whether the lean pass applies. It never does to remote code, which may differ from the family that it names."""
    text = model.config.get_text_config()
    is_standard = text.model_type in LEAN_FAMILIES and text.hidden_act == "silu"
    return is_standard and not any(type(part).__module__.startswith("transformers_modules") for part in model.modules())


def lean_forward(model: Any, tokens: Tensor, positions: Tensor, tree_pass: TreePass) -> Tensor:
    """A pass with half the operations, mostly in place. A prefill ends at the last attention."""
    decoder = model.get_decoder()
    hidden = decoder.embed_tokens(tokens)
    cos, sin = (wave[0, :, None] for wave in decoder.rotary_emb(hidden, positions[None]))
    half_sin, _ = sin.chunk(2, -1)
    for index, layer in enumerate(decoder.layers):
        attention, mlp, normed = layer.self_attn, layer.mlp, _norm(layer.input_layernorm, hidden)
        query, key, value = (
            each.unflatten(1, (-1, attention.head_dim))
            for each in _project(normed, attention.q_proj, attention.k_proj, attention.v_proj)
        )
        if hasattr(attention, "q_norm"):
            query, key = _norm(attention.q_norm, query), _norm(attention.k_norm, key)
        scoring = Scoring(attention.scaling, tree_pass.layers[index].window, cap=None, sinks=None)
        mixed = tree_pass.attend(index, _rotate(query, cos, half_sin), _rotate(key, cos, half_sin), value, scoring)
        if index == len(decoder.layers) - 1 and tree_pass.is_prefill:
            return mixed
        hidden += attention.o_proj(mixed.flatten(1))
        gate, up = _project(_norm(layer.post_attention_layernorm, hidden), mlp.gate_proj, mlp.up_proj)
        # A fused layer's gate has gaps in memory, so there a compact copy is faster than working in place.
        hidden += mlp.down_proj(silu(gate, inplace=gate.is_contiguous()).mul_(up))
    logits: Tensor = model.get_output_embeddings()(_norm(decoder.norm, hidden))
    return logits


def _project(rows: Tensor, *layers: Any) -> Sequence[Tensor]:
    return layers[0].all_parts(rows) if isinstance(layers[0], PackedPart) else [layer(rows) for layer in layers]


def _norm(layer: Any, rows: Tensor) -> Tensor:
    return rms_norm(rows, layer.weight.shape, layer.weight, layer.variance_epsilon)


def _rotate(heads: Tensor, cos: Tensor, half_sin: Tensor) -> Tensor:
    rotated = heads * cos
    (first, second), (new_first, new_second) = heads.chunk(2, -1), rotated.chunk(2, -1)
    new_first.addcmul_(second, half_sin, value=-1)
    new_second.addcmul_(first, half_sin)
    return rotated
