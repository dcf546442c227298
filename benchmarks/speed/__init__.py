"""gzero-jax and its peers by turns, on the same machine, weights, prompts and lengths."""
