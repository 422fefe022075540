"""Writes a Llama checkpoint with a byte-level tokenizer as a float32 GGUF file.

python -m tests.support.llama_gguf MODEL FILE.gguf
"""

import json
import sys

import gguf
import torch
import transformers


def write_gguf(model_name, path):
    """Returns the path as a string, ready to be a `model` setting."""
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    _add_tokenizer(writer, transformers.AutoTokenizer.from_pretrained(model_name))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates the two halves of a head against each other, and llama.cpp neighbouring pairs.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def _add_tokenizer(writer, tokenizer):
    kinds = [gguf.TokenType.NORMAL] * len(tokenizer)
    for token, entry in tokenizer.added_tokens_decoder.items():
        kinds[token] = gguf.TokenType.CONTROL if entry.special else gguf.TokenType.USER_DEFINED
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    writer.add_token_types(kinds)
    # The format takes no empty list, so a tokenizer without merges gets one that never applies.
    writer.add_token_merges([" ".join(pair) for pair in merges] or ["<s> <s>"])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)


if __name__ == "__main__":
    write_gguf(*sys.argv[1:])
