"""Benchmarks: their data, their graders, a judge, and what a difference between two scores means. No JAX."""
