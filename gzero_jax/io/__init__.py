"""Input and output: files, rows, messages between hosts, and progress. No JAX."""
