"""Models and adapters as Hugging Face stores them. Both backends read them through here. No JAX."""
