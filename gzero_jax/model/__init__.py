"""One Flax decoder for Llama, Qwen2 and Qwen3, with LoRA and attention.

Arrays say their shape: R rows, T tokens in a row, D width, F MLP width, V vocabulary, K key-value heads,
G query heads per key-value head, H features per head, S decode slots, P tokens in a page.
"""
