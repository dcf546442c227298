"""The choice of kernels at start-up: each is compared with a plain formula, and the fastest right one is taken.

Every host runs the trials on one of its devices, and all of them decide together.
"""

import contextlib
import dataclasses
import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from gzero_jax.config import EngineConfig
from gzero_jax.engine.compilation_cache import on_single_chips
from gzero_jax.engine.kernels.trials import Trial, experts_trial, packed_trial, paged_trial
from gzero_jax.engine.mesh.hardware import XLA
from gzero_jax.engine.mesh.plan import ExecutionPlan
from gzero_jax.engine.profiling import seconds_per_call
from gzero_jax.errors import UserError, first_line
from gzero_jax.io.digest import digest
from gzero_jax.io.files import as_path, read_object
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import say
from gzero_jax.io.shared_path import SharedPath

# On the error of any one token, over the norm of its result. Rounding to bfloat16 gives about 0.01.
_TOLERANCE = 0.1
_TRIALS = {"packed_attention": packed_trial, "paged_attention": paged_trial, "grouped_matmul": experts_trial}


class _TrialResult(NamedTuple):
    seconds: float = math.inf
    failure: str = ""


def choose_kernels(plan: ExecutionPlan, config: EngineConfig, hosts: Hosts) -> ExecutionPlan:
    """The plan, with kernels that are right on every host. One that a flag names has to be right too."""
    mesh_context = plan.mesh_context
    chosen = {}
    left_out = {}
    records = as_path(config.compilation_cache) / "kernels" if config.compilation_cache else None
    # A CPU's timings say nothing of the chip's, so under emulation the first right kernel is taken.
    tuner = _Tuner(mesh_context.mesh.local_devices[0], hosts, records, timed=not mesh_context.hardware.emulated)
    with on_single_chips(mesh_context.hardware), jax.default_device(tuner.device):
        for kind, make_trial in _TRIALS.items():
            if getattr(mesh_context.kernels, kind) == XLA:
                continue
            named = getattr(config, kind)
            names = mesh_context.hardware.kernels(kind, mesh_context.dtype) if named == "auto" else (named,)
            names = names[names.index(getattr(mesh_context.kernels, kind)) :]  # Those before it do not fit this model.
            trial = make_trial(plan)
            seconds = dict[str, float]()
            for name in names:
                if seconds and not tuner.timed:
                    break
                result = tuner.result(trial, name)
                if result.failure and name == named:
                    raise UserError(f"--{kind}={name} fails on this machine: {result.failure}. Leave the flag out.")
                if result.failure:
                    left_out[name] = result.failure
                    say(f"Note: the kernel --{kind}={name} is left out: {result.failure}.")
                else:
                    seconds[name] = result.seconds
            if not seconds:
                raise UserError(f"No kernel for --{kind} is right on this machine. Try --dtype=float32.")
            chosen[kind] = min(seconds, key=seconds.__getitem__)
    kernels = mesh_context.kernels._replace(**chosen)
    return dataclasses.replace(
        plan,
        mesh_context=dataclasses.replace(mesh_context, kernels=kernels),
        replica_context=dataclasses.replace(plan.replica_context, kernels=kernels),
        kernels_left_out=left_out,
    )


@dataclass(frozen=True)
class _Tuner:
    device: jax.Device
    hosts: Hosts
    records: Path | None
    """A folder with the seconds of each kernel that was right. A failure is not kept, because its cause may pass."""
    timed: bool

    def result(self, trial: Trial, kernel: str) -> _TrialResult:
        hosts = self.hosts
        program = jax.jit(functools.partial(trial.run, kernel))
        inputs = trial.inputs(kernel)
        name, *others = hosts.all_gather(self._fingerprint(program, inputs))
        record = self.records / f"{kernel}-{name}.json" if self.records and name and set(others) <= {name} else None
        cached = hosts.all_gather(_cached_seconds(record) if record and hosts.is_main else None)[0]
        if cached is not None:
            return _TrialResult(cached)

        results = [_TrialResult(*each) for each in hosts.all_gather(self._try(trial, program, inputs))]
        for host, result in enumerate(results):
            if result.failure:
                return _TrialResult(failure=f"on host {host}, {result.failure}" if hosts.count > 1 else result.failure)
        seconds = max(result.seconds for result in results)
        if record:
            with contextlib.suppress(UserError):  # A cache that cannot be written costs only time.
                SharedPath(record, hosts).write_json({"seconds": seconds})
        return _TrialResult(seconds)

    def _fingerprint(self, program: Any, inputs: tuple[Any, ...]) -> str:
        """A hash of the trial.

        Its traced program covers the shapes and the kernel's code, and versions cover the compiler.
        """
        try:
            traced = str(program.trace(*inputs).jaxpr)
        except Exception:  # The trial will meet the same error, and report it.
            return ""
        return digest([traced, jax.__version__, self.device.client.platform_version, self.device.device_kind])[:32]

    def _try(self, trial: Trial, program: Any, inputs: tuple[Any, ...]) -> _TrialResult:
        inputs = jax.device_put(inputs)
        expected = trial.expected()
        try:
            error = np.max([_worst_error(*both) for both in zip(program(*inputs), expected, strict=True)])
            if not error <= _TOLERANCE:  # Written so that NaN fails.
                return _TrialResult(failure=f"it differs from the plain formula by {error:.0%}")
            return _TrialResult(seconds_per_call(program, *inputs) if self.timed else 0.0)
        except Exception as failure:  # Each compiler and library has errors of its own.
            return _TrialResult(failure=f"it raised {type(failure).__name__} ({first_line(failure)})")


def _cached_seconds(record: Path) -> float | None:
    try:
        return float(read_object(record)["seconds"])
    except (UserError, KeyError, TypeError, ValueError):
        return None


def _worst_error(actual: jax.Array, expected: jax.Array) -> float:
    """The largest relative error of any token.

    A result near zero is compared with the usual size instead of its own.
    """
    actual_TD, expected_TD = (np.asarray(x, np.float32).reshape(len(x), -1) for x in (actual, expected))
    sizes_T = np.linalg.norm(expected_TD, axis=1)
    return float(np.max(np.linalg.norm(actual_TD - expected_TD, axis=1) / np.maximum(sizes_T, np.median(sizes_T))))
