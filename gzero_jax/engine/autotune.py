"""Kernels prove themselves at start-up: each is compared with plain attention, and the fastest right one is taken.

A trial runs on one device, with that device's share of the model's heads. All hosts run it, and decide together.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gzero_jax.config import EngineConfig
from gzero_jax.digest import digest
from gzero_jax.engine import kernels
from gzero_jax.engine.compilation_cache import compiling_for
from gzero_jax.engine.hardware import Hardware
from gzero_jax.engine.kernels import XLA, Kernels
from gzero_jax.engine.layout import Layout
from gzero_jax.engine.packing import pack
from gzero_jax.engine.peak_rates import seconds_per_call
from gzero_jax.engine.scheduler import PAGE
from gzero_jax.errors import UserError, first_line
from gzero_jax.files import as_path, read_object, write_json
from gzero_jax.hosts import Hosts
from gzero_jax.model.paged_attention import Cache
from gzero_jax.model.plain_attention import plain_packed_attention, plain_paged_attention
from gzero_jax.policy import Exchange
from gzero_jax.progress import say

# On the error of any one token, over the norm of a usual token's result. bfloat16 gives 0.01 to 0.03.
_TOLERANCE = 0.1
_MOST_SLOTS, _MOST_PAGES = 32, 16


class _Trial(NamedTuple):
    inputs: tuple[Any, ...]
    run: Callable[..., tuple[Array, ...]]
    """(attention, *inputs) -> its results, each with tokens on the first axis."""
    kernel: Callable[..., Array]
    plain: Callable[..., Array]


class _Verdict(NamedTuple):
    seconds: float = math.inf
    failure: str = ""


def choose_kernels(layout: Layout, config: EngineConfig, hosts: Hosts) -> Layout:
    """The layout, with kernels that are right on every host. One that a flag names is taken untried."""
    target, chosen, left_out = layout.target, {}, {}
    records = as_path(config.compilation_cache) / "kernels" if config.compilation_cache else None
    device = target.mesh.local_devices[0]
    with compiling_for(target.hardware, [device]), jax.default_device(device):
        for kind, preferred in target.kernels._asdict().items():
            if preferred == XLA or getattr(config, kind) != "auto":
                continue
            trial = _packed_trial(layout) if kind == "packed_attention" else _paged_trial(layout)
            verdicts: dict[str, _Verdict] = {}
            for name in (preferred, XLA):
                verdicts[name] = verdict = _judge(trial, name, target.hardware, device, records, hosts)
                if verdict.failure:
                    left_out[name] = verdict.failure
                    say(f"Note: the {name} kernel for {kind.replace('_', ' ')} is left out: {verdict.failure}.")
                elif target.hardware.emulated:
                    break  # A CPU's timings say nothing of the chip's.
            if all(verdict.failure for verdict in verdicts.values()):
                raise UserError(f"No {kind.replace('_', ' ')} is right on this machine. Try --dtype=float32.")
            chosen[kind] = min(verdicts, key=lambda name: verdicts[name].seconds)
    final: Kernels = target.kernels._replace(**chosen)
    return dataclasses.replace(
        layout,
        target=dataclasses.replace(target, kernels=final),
        replica=dataclasses.replace(layout.replica, kernels=final),
        kernels_left_out=left_out,
    )


def _judge(
    trial: _Trial, name: str, hardware: Hardware, device: jax.Device, records: Path | None, hosts: Hosts
) -> _Verdict:
    """Recalls that a kernel was right, or tries it. A failure is not kept, because its cause may pass."""
    program = jax.jit(functools.partial(trial.run, functools.partial(trial.kernel, name, hardware)))
    names = hosts.gather(_record_name(name, program, trial, device))
    record = records / names[0] if records and names[0] and len(set(names)) == 1 else None
    if (recalled := hosts.gather(_recall(record) if record and hosts.leads else None)[0]) is not None:
        return _Verdict(recalled)

    verdicts = [_Verdict(*each) for each in hosts.gather(_try(trial, program, timed=not hardware.emulated))]
    for host, verdict in enumerate(verdicts):
        if verdict.failure:
            return _Verdict(failure=f"on host {host}, " * (hosts.count > 1) + verdict.failure)
    seconds = max(verdict.seconds for verdict in verdicts)
    if record:
        with contextlib.suppress(UserError):  # A cache that cannot be written costs only time.
            hosts.write(write_json, record, {"seconds": seconds})
    return _Verdict(seconds)


def _record_name(kernel: str, program: Any, trial: _Trial, device: jax.Device) -> str:
    """The traced program covers the shapes and all of a kernel's Python code, and the versions cover its compiler."""
    try:
        traced = str(program.trace(*trial.inputs).jaxpr)
    except Exception:  # The trial will meet the same error, and report it.
        return ""
    return f"{kernel}-{digest([traced, jax.__version__, device.client.platform_version, device.device_kind])[:32]}.json"


def _recall(record: Path) -> float | None:
    try:
        return float(read_object(record)["seconds"])
    except (UserError, KeyError, TypeError, ValueError):
        return None


def _try(trial: _Trial, program: Callable[..., tuple[Array, ...]], timed: bool) -> _Verdict:
    inputs = jax.device_put(trial.inputs)
    expected = jax.device_get(jax.jit(functools.partial(trial.run, trial.plain))(*inputs))
    try:
        error = np.max([_worst_error(*both) for both in zip(jax.device_get(program(*inputs)), expected, strict=True)])
        if not error <= _TOLERANCE:  # Written so that NaN fails.
            return _Verdict(failure=f"it differs from plain attention by {error:.0%}")
        return _Verdict(seconds_per_call(program, *inputs) if timed else 0.0)
    except Exception as failure:  # Each compiler and library has errors of its own.
        return _Verdict(failure=f"it raised {type(failure).__name__} ({first_line(failure)})")


def _worst_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """By token, since one wrong token would vanish in an average."""
    actual, expected = (x.astype(np.float32).reshape(len(x), -1) for x in (actual, expected))
    sizes = np.linalg.norm(expected, axis=1)
    return float(np.max(np.linalg.norm(actual - expected, axis=1) / np.maximum(sizes, np.median(sizes))))


def _packed_trial(layout: Layout) -> _Trial:
    """A row of several blocks: prompts with a common beginning, several answers to each, and padding."""
    hardware = layout.target.hardware
    tokens = (2 if hardware.emulated else 4) * hardware.attention_block
    unit = (0,) * (tokens // 16 - 1)
    exchanges = [
        Exchange((*unit, *unit, 1, 1), (5 * unit, 3 * unit)),
        Exchange((*unit, 2, 2), (unit, (0,))),
        Exchange((3, 3), (3 * unit,)),
    ]
    (batch,) = pack(exchanges, 1, [tokens])
    kv_heads, group, head_dim = layout.footprint.heads_per_device
    q, k, v, cotangent = _normal(
        (tokens, kv_heads, group, head_dim), *2 * [(tokens, kv_heads, head_dim)], (tokens, kv_heads, group, head_dim)
    )

    def with_gradients(
        attend: Callable[..., Array], qkv: tuple[Array, ...], reach: Array, dy: Array
    ) -> tuple[Array, ...]:
        mixed, pull_back = jax.vjp(lambda *qkv: attend(*qkv, reach), *qkv)
        return mixed, *pull_back(dy)

    qkv = tuple(x.astype(jnp.bfloat16) for x in (_as_queries(q), k, v))
    return _Trial(
        (qkv, batch.rows.reach_RT[0], cotangent), with_gradients, kernels.attend_packed, plain_packed_attention
    )


def _paged_trial(layout: Layout) -> _Trial:
    """Slots that are idle, at a page's edge and several blocks long, on pages in no order, of which two share one."""
    hardware, random = layout.target.hardware, np.random.default_rng(0)
    slots = 8 if hardware.emulated else min(max(8, layout.batch_sizes[-1]), _MOST_SLOTS)
    used = min(layout.pages_per_sequence, _MOST_PAGES)
    lengths = random.integers(PAGE, used * PAGE, slots, np.int32)
    lengths[2:8] = 0, 1, 0, PAGE, PAGE + 1, used * PAGE
    pages, shared = np.zeros((slots, layout.pages_per_sequence), np.int32), np.zeros(slots, np.int32)
    pages[:, :used] = random.permutation(slots * used).reshape(slots, used)
    pages[1, 0], shared[:2] = pages[0, 0], 1

    kv_heads, group, head_dim = layout.footprint.heads_per_device
    q, *stores = _normal((slots, kv_heads, group, head_dim), *2 * [(kv_heads, slots * used, PAGE, head_dim)])
    cache = Cache(*(kernels.pad_heads(hardware, store.astype(jnp.bfloat16)) for store in stores))

    def plain(q: Array, cache: Cache, pages: Array, lengths: Array, _: Array) -> Array:
        return plain_paged_attention(q, Cache(*(store[..., :head_dim] for store in cache)), pages[:, :used], lengths)

    inputs = _as_queries(q), cache, pages, lengths, shared
    return _Trial(inputs, lambda attend, *inputs: (attend(*inputs),), kernels.attend_paged, plain)


def _normal(*shapes: tuple[int, ...]) -> list[Any]:
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def _as_queries(normal: np.ndarray) -> np.ndarray:
    """Scaled so that a few keys take most of the weight, and a wrong one shows."""
    return 2 * normal / math.sqrt(normal.shape[-1])
