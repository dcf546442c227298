"""One Flax decoder for Llama, Qwen2 and Qwen3, with LoRA and attention.

Arrays say their shape: B batch, T tokens, D hidden size, F intermediate size, V vocabulary, K key-value heads,
G query heads per key-value head, H features per head, S decode slots, P tokens in a page.
"""
