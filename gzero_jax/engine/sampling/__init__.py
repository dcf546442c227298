"""Sampling with continuous batching and a paged KV cache. It is most of a round's work."""
