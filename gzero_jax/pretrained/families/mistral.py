"""Mistral: a Llama without biases. Those that have no sliding window are implemented."""

from gzero_jax.pretrained.families.family import Family

MISTRAL = Family(
    "mistral",
    ("MistralForCausalLM",),
    defaults={"num_key_value_heads": 8},
    reads_attention_bias=False,
    has_window=lambda config: config.get("sliding_window", 4096) is not None,
    reads_max_window_layers=False,
)
