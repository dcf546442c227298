"""Scoring and training on packed sequences."""
