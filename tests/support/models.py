"""Real transformers checkpoints with random weights, small enough to build in a test."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

CHAT_TEMPLATE = (
    "{% for turn in messages %}<s>{{ turn.role }}\n{{ turn.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def tiny_tokenizer(alphabet=None, chat_template=CHAT_TEMPLATE):
    """One token a byte, or one a letter of `alphabet`; other letters then read as `<s>`."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet()) if alphabet is None else list(alphabet)
    vocabulary = {token: index for index, token in enumerate(["</s>", "<s>", *letters])}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="<s>"))
    backend.decoder = decoders.Fuse()
    if alphabet is None:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=chat_template
    )


def save_tiny_model(folder, family="llama", *, alphabet=None, seed=0, tokenizer=None, generation=None, **overrides):
    """Returns the folder as a string, ready to be a `model` setting."""
    tokenizer = tokenizer or tiny_tokenizer(alphabet)
    shape = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 4096,
        # Wide weights make attention matter and the distributions uneven.
        "initializer_range": 0.3,
        "eos_token_id": 0,
        "bos_token_id": 1,
        "pad_token_id": None,
    }
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **shape | overrides)
    )
    model.generation_config.update(**generation or {})
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_tiny_adapter(folder, base, *, seed=0, **overrides):
    """A real peft LoRA adapter that changes `base`. Returns its folder as a string, and the model with it on."""
    import peft

    torch.manual_seed(seed)
    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**options | overrides)).eval()
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return str(folder), adapted


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def edit_weights(path, change):
    """`change` takes the file's tensors by name, and returns the new ones."""
    save_file(change({key: value.clone() for key, value in load_file(path).items()}), path, {"format": "pt"})
