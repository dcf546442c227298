"""The sizes of real models, for tests that need no weights."""

import json

_KEYS = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
_SIZES = {
    "qwen3_8b_base": ("qwen3", 32768, 36, 4096, 12288, 32, 8, 151936),
    "qwen3_32b": ("qwen3", 40960, 64, 5120, 25600, 64, 8, 151936),
    "qwen2_5_7b": ("qwen2", 32768, 28, 3584, 18944, 28, 4, 152064),
    "smollm2_135m": ("llama", 8192, 30, 576, 1536, 9, 3, 49152),
    "llama3_1_8b_instruct": ("llama", 131072, 32, 4096, 14336, 32, 8, 128256),
    "llama3_1_70b_instruct": ("llama", 131072, 80, 8192, 28672, 64, 8, 128256),
}
MODELS = {
    name: {"model_type": family, "max_position_embeddings": context, **dict(zip(_KEYS.split(), sizes, strict=True))}
    for name, (family, context, *sizes) in _SIZES.items()
}


def save_config(folder, name, **changes):
    (folder / "config.json").write_text(json.dumps(MODELS[name] | {"eos_token_id": 1} | changes))
    return folder
