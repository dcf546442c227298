"""The sampler and scorer in plain NumPy, for machines without JAX, and as a second opinion on the Flax model."""
