"""Sampling with continuous batching and a paged KV cache."""
