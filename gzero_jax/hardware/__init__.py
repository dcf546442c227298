"""Accelerators by name, and the record of the machine that ran a stage. No JAX."""
