"""Kernels prove themselves at start-up: each is compared with plain attention, and the fastest right one is taken.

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
from gzero_jax.digest import digest
from gzero_jax.engine.compilation_cache import compiling_for
from gzero_jax.engine.kernels import XLA
from gzero_jax.engine.layout import Layout
from gzero_jax.engine.peak_rates import seconds_per_call
from gzero_jax.engine.trials import Trial, packed_trial, paged_trial
from gzero_jax.errors import UserError, first_line
from gzero_jax.files import as_path, read_object, write_json
from gzero_jax.hosts import Hosts
from gzero_jax.progress import say

# On the error of any one token, over the norm of its result. Rounding to bfloat16 gives about 0.01.
_TOLERANCE = 0.1
_TRIALS = {"packed_attention": packed_trial, "paged_attention": paged_trial}


class _Verdict(NamedTuple):
    seconds: float = math.inf
    failure: str = ""


def choose_kernels(layout: Layout, config: EngineConfig, hosts: Hosts) -> Layout:
    """The layout, with kernels that are right on every host. One that a flag names is taken untried."""
    target, chosen, left_out = layout.target, {}, {}
    records = as_path(config.compilation_cache) / "kernels" if config.compilation_cache else None
    # A CPU's timings say nothing of the chip's, so under emulation the first right kernel is taken.
    judge = _Judge(target.mesh.local_devices[0], hosts, records, timed=not target.hardware.emulated)
    with compiling_for(target.hardware, [judge.device]), jax.default_device(judge.device):
        for kind, preferred in target.kernels._asdict().items():
            if preferred == XLA or getattr(config, kind) != "auto":
                continue
            trial, seconds = _TRIALS[kind](layout), dict[str, float]()
            for name in (preferred, XLA):
                if seconds and not judge.timed:
                    break
                if (verdict := judge.verdict(trial, name)).failure:
                    left_out[name] = verdict.failure
                    say(f"Note: the kernel --{kind}={name} is left out: {verdict.failure}.")
                else:
                    seconds[name] = verdict.seconds
            if not seconds:
                raise UserError(f"No kernel for --{kind} is right on this machine. Try --dtype=float32.")
            chosen[kind] = min(seconds, key=seconds.__getitem__)
    kernels = target.kernels._replace(**chosen)
    return dataclasses.replace(
        layout,
        target=dataclasses.replace(target, kernels=kernels),
        replica=dataclasses.replace(layout.replica, kernels=kernels),
        kernels_left_out=left_out,
    )


@dataclass(frozen=True)
class _Judge:
    device: jax.Device
    hosts: Hosts
    records: Path | None
    """A folder with the seconds of each kernel that was right. A failure is not kept, because its cause may pass."""
    timed: bool

    def verdict(self, trial: Trial, kernel: str) -> _Verdict:
        hosts, program = self.hosts, jax.jit(functools.partial(trial.run, kernel))
        name, *others = hosts.gather(self._fingerprint(trial, program))
        record = self.records / f"{kernel}-{name}.json" if self.records and name and set(others) <= {name} else None
        if (recalled := hosts.gather(_recall(record) if record and hosts.leads else None)[0]) is not None:
            return _Verdict(recalled)

        verdicts = [_Verdict(*each) for each in hosts.gather(self._try(trial, program))]
        for host, verdict in enumerate(verdicts):
            if verdict.failure:
                return _Verdict(failure=f"on host {host}, {verdict.failure}" if hosts.count > 1 else verdict.failure)
        seconds = max(verdict.seconds for verdict in verdicts)
        if record:
            with contextlib.suppress(UserError):  # A cache that cannot be written costs only time.
                hosts.write(write_json, record, {"seconds": seconds})
        return _Verdict(seconds)

    def _fingerprint(self, trial: Trial, program: Any) -> str:
        """The traced program covers the shapes and a kernel's Python code, and the versions cover its compiler."""
        try:
            traced = str(program.trace(*trial.inputs).jaxpr)
        except Exception:  # The trial will meet the same error, and report it.
            return ""
        return digest([traced, jax.__version__, self.device.client.platform_version, self.device.device_kind])[:32]

    def _try(self, trial: Trial, program: Any) -> _Verdict:
        inputs, expected = jax.device_put(trial.inputs), trial.expected()
        try:
            error = np.max([_worst_error(*both) for both in zip(program(*inputs), expected, strict=True)])
            if not error <= _TOLERANCE:  # Written so that NaN fails.
                return _Verdict(failure=f"it differs from plain attention by {error:.0%}")
            return _Verdict(seconds_per_call(program, *inputs) if self.timed else 0.0)
        except Exception as failure:  # Each compiler and library has errors of its own.
            return _Verdict(failure=f"it raised {type(failure).__name__} ({first_line(failure)})")


def _recall(record: Path) -> float | None:
    try:
        return float(read_object(record)["seconds"])
    except (UserError, KeyError, TypeError, ValueError):
        return None


def _worst_error(actual: jax.Array, expected: jax.Array) -> float:
    """By token, since one wrong token would vanish in an average. A result near zero is held to the usual size."""
    actual_TD, expected_TD = (np.asarray(x, np.float32).reshape(len(x), -1) for x in (actual, expected))
    sizes_T = np.linalg.norm(expected_TD, axis=1)
    return float(np.max(np.linalg.norm(actual_TD - expected_TD, axis=1) / np.maximum(sizes_T, np.median(sizes_T))))
