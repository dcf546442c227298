"""G-Zero, readable beside the paper. It reaches a model only through `gzero_jax.policy`. No JAX."""
