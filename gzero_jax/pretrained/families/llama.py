"""Llama, and SmolLM2, which is built as it is."""

from gzero_jax.pretrained.families.family import Family, Series

_LLAMA_3 = Series(
    (128256,),
    "-Instruct",
    {
        "meta-llama/Llama-3.1-8B": (32, 4096, 14336, 32, 8, False),
        "meta-llama/Llama-3.2-3B": (28, 3072, 8192, 24, 8, True),
        "meta-llama/Llama-3.2-1B": (16, 2048, 8192, 32, 8, True),
    },
)
_SMOLLM_2 = Series(
    (49152,),
    "-Instruct",
    {
        "HuggingFaceTB/SmolLM2-360M": (32, 960, 2560, 15, 5, True),
        "HuggingFaceTB/SmolLM2-135M": (30, 576, 1536, 9, 3, True),
    },
)

LLAMA = Family("llama", ("LlamaForCausalLM",), (_LLAMA_3, _SMOLLM_2), reads_mlp_bias=True)
