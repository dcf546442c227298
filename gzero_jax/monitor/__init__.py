"""Collapse detection: fixed probes for the Solver, the metrics of each round, and warnings. No JAX."""
