"""Work that the devices cannot hold."""

import dataclasses
import re

import jax
import pytest

from gzero_jax.engine import policy
from gzero_jax.engine.mesh.hardware import Hardware
from gzero_jax.engine.sampling import decoding
from gzero_jax.engine.training import scoring
from gzero_jax.hardware.accelerators import GIB
from tests.commands import cli

pytestmark = pytest.mark.integration


@pytest.fixture
def with_memory(monkeypatch):
    """Makes the device a GPU without bfloat16, whose programs a CPU can run."""

    def give(memory):
        hardware = dataclasses.replace(Hardware.of_gpu("small GPU", int(memory), False), emulated=True)
        monkeypatch.setattr(Hardware, "of", lambda _: hardware)

    return give


def test_a_run_that_cannot_fit_is_refused_before_weights_load_and_the_advice_gets_it_there(
    talker, tmp_path, with_memory, monkeypatch
):
    def loads(*_):
        raise SystemExit("loading")

    monkeypatch.setattr(policy, "load_decoder", loads)
    monkeypatch.setattr("gzero_jax.engine.start.early_programs", lambda *_: [])
    with_memory(0.35 * GIB)
    refused = cli.run(talker, tmp_path, "--micro_batch_tokens=65536")
    assert refused.status == 2 and "does not fit" in refused.err and "Loading" not in refused.err
    assert re.search(r"leave out .*--micro_batch_tokens", refused.err)
    with pytest.raises(SystemExit, match="loading"):
        cli.run(talker, tmp_path)


@pytest.mark.parametrize(
    ("owner", "name", "flag"),
    [
        (policy, "load_decoder", "--quantize=int8"),
        (decoding, "prefill", "--cache_tokens=2048"),
        (scoring, "score", "--micro_batch_tokens=128"),
    ],
)
def test_running_out_of_memory_names_a_flag_that_helps_that_work(owner, name, flag, talker, tmp_path, monkeypatch):
    def runs_out(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 123 bytes.")

    monkeypatch.setattr("gzero_jax.engine.start.early_programs", lambda *_: [])
    monkeypatch.setattr(owner, name, runs_out)
    outcome = cli.run(talker, tmp_path, "--cache_tokens=4096", "--micro_batch_tokens=256")
    assert outcome.is_refusal("Out of memory", flag)
