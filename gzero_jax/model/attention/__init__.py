"""Attention on one device: over packed sequences and over a paged KV cache, in XLA and as fused kernels."""
