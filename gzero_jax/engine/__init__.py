"""`TrainablePolicy` in JAX: compiled, sharded programs, and the host code that feeds them."""
