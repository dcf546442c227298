"""Runs gzero-jax on a Cloud TPU slice, from creating it to deleting it: `python -m launch_tpu --help`."""
