"""A workload, priced on many machines."""
