"""The run folder: what a run keeps, and how it goes on from there. No JAX."""
