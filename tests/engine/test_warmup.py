"""Few programs, compiled before the work starts."""

import dataclasses
import tempfile
import threading
import time
import types

import jax
import pytest

from gzero_jax.config import Config
from gzero_jax.engine import ahead_of_time, profiling, warmup
from gzero_jax.engine.mesh.emulation import emulated_hardware
from gzero_jax.engine.mesh.plan import ExecutionPlan
from gzero_jax.hardware.accelerators import Slice
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.session.fit import plan_for
from gzero_jax.session.limits import run_limits
from tests import shapes

QWEN3_8B = Architecture.from_config(shapes.MODELS["qwen3_8b_base"])


def shapes_of(plan):
    return plan.batch_sizes, plan.pages, plan.pages_per_sequence, plan.pack_shapes, plan.saved_lengths


@pytest.mark.integration
def test_the_papers_recipe_has_ten_large_programs():
    config = Config()
    hardware = dataclasses.replace(emulated_hardware("v5litepod-8"), emulated=False)
    limits = run_limits(config, QWEN3_8B.context_length)
    plan = ExecutionPlan.for_devices(config.engine, config.lora, QWEN3_8B, limits, jax.devices(), hardware)
    counts = {name: len(each) for name, each in ahead_of_time.programs(plan).items() if name != "adam"}
    assert counts == {"prefill": 1, "decode": 3, "score": 3, "train": 3}


def test_other_limits_mostly_lead_to_the_same_programs():
    changes = {
        "max_prompt_tokens": 1500,
        "solver_max_tokens": 8000,
        "challenger_max_tokens": 999,
        "eval_max_tokens": 20000,
    }
    usual, other = (
        plan_for(Config().with_flags(**flags), QWEN3_8B, Slice.named("v5litepod-8")) for flags in ({}, changes)
    )
    assert usual.limits != other.limits and shapes_of(usual) == shapes_of(other)


class Compiler:
    """Stands in for XLA, and notes how many programs it had at once."""

    def __init__(self, marker_folder):
        self.running, self.most, self.markers = 0, 0, 0
        self._folder, self._lock = marker_folder, threading.Lock()

    def __call__(self, signature):
        with self._lock:
            self.running += 1
            self.most = max(self.most, self.running)
        time.sleep(0.05)
        self.markers = len(list(self._folder.iterdir()))
        with self._lock:
            self.running -= 1


@pytest.fixture
def compiler(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(warmup.os, "cpu_count", lambda: 4)
    monkeypatch.setattr(warmup, "_compile", stand_in := Compiler(tmp_path))
    return stand_in


def programs(count):
    return [types.SimpleNamespace(mesh_context=types.SimpleNamespace(hardware=emulated_hardware("v6e-1")))] * count


def test_programs_compile_side_by_side(compiler, tmp_path):
    with warmup.compiling_meanwhile(programs(4)):
        pass
    assert compiler.most > 1
    assert compiler.markers == 1 and not list(tmp_path.iterdir())


def test_after_a_crash_they_compile_one_at_a_time_and_then_side_by_side_again(compiler, tmp_path, capsys):
    with warmup.compiling_meanwhile(programs(1)):
        (marker,) = tmp_path.iterdir()
    marker.touch()  # As a process that died in there leaves it.
    for expected in (1, 3):
        with warmup.compiling_meanwhile(programs(3)):
            pass
        assert compiler.most == expected
    assert capsys.readouterr().err.count("one program at a time") == 1


def test_a_compilers_error_reaches_the_command(compiler, monkeypatch, tmp_path):
    monkeypatch.setattr(warmup, "_compile", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError), warmup.compiling_meanwhile(programs(1)):
        pass
    assert not list(tmp_path.iterdir())


def test_the_clock_counts_nested_and_concurrent_compilations_once(monkeypatch):
    monkeypatch.setattr(profiling, "_spans", [])
    for span in [(1, 2), (0, 3), (10, 14), (12, 15), (9, 16), (20, 21)]:
        profiling._add_span("/jax/core/compile/any", *span)
    assert profiling.compile_seconds() == 3 + 7 + 1
