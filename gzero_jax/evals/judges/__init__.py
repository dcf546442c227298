"""Judges, which say which of two answers is better: behind an endpoint, or on our own engine."""
