"""What `gzero check` does on a machine: a little of each kind of work, timed, and then compared with NumPy."""
