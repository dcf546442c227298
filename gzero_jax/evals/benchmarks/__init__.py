"""The benchmarks. Each name in `config.BENCHMARKS` has a module here, whose `BENCHMARK` is its record."""

import importlib

from gzero_jax.evals.task import Benchmark


def benchmark_named(name: str) -> Benchmark:
    return importlib.import_module(f"{__name__}.{name}").BENCHMARK
