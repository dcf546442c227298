"""What tells one model's weights from another's. `test_hub.py` and `pods/test_bucket.py` have the other sources."""

import os
import shutil
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from gzero_jax.config import Config
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.session.model import open_model
from tests import tiny
from tests.commands import cli


@pytest.fixture(scope="module")
def _wide_model(tmp_path_factory):
    """Its embedding takes 10 MB, which is far more than a few probes would read."""
    return tiny.save_model(tmp_path_factory.mktemp("wide"), "llama", vocab_size=40_000, tie_word_embeddings=True)


@pytest.fixture
def folder(_wide_model, tmp_path):
    return shutil.copytree(_wide_model, tmp_path / "model")


@pytest.fixture
def reads(tmp_path, monkeypatch):
    """Counts whole reads, where even a small file that was just written is remembered."""
    from gzero_jax.io import checksums

    monkeypatch.setattr(checksums, "_REMEMBERED_IN", str(tmp_path / "checksums"))
    monkeypatch.setattr(checksums, "_SMALLEST_REMEMBERED", 0)
    monkeypatch.setattr(checksums, "_TICK_SECONDS", 0)
    monkeypatch.setattr(checksums, "_crc32c", counted := mock.Mock(wraps=checksums._crc32c, __name__="crc32c"))
    return counted


def flip_a_bit(path, from_the_end):
    """In place, and with the time of modification set back."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-from_the_end, os.SEEK_END)
        (byte,) = file.read(1)
        file.seek(-from_the_end, os.SEEK_END)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def digests(folder):
    return tuple(PretrainedModel.open(str(folder)).digests.items())


def test_any_bit_of_the_weights_changes_the_identity_and_the_folder_does_not(folder, _wide_model):
    seen = {digests(folder)}
    assert digests(_wide_model) in seen
    for place in np.random.default_rng(0).integers(1, 10_000_000, 20).tolist():
        flip_a_bit(folder / "model.safetensors", place)
        seen.add(digests(folder))
    assert len(seen) == 21


def test_any_number_of_an_adapter_changes_the_identity(random_model, tmp_path):
    adapter = tiny.save_random_lora(random_model, tmp_path / "adapter")
    config, seen = Config().with_flags(model_name=str(random_model), adapter=str(adapter)), set()
    for place in range(4, 20_000, 4_000):
        flip_a_bit(adapter / "adapter_model.safetensors", place)
        seen.add(open_model(config).identity["set of weights in --adapter"])
    assert len(seen) == 5


def test_weights_are_read_once_until_they_change(folder, reads):
    first = digests(folder)
    assert (digests(folder), reads.call_count) == (first, 1)
    flip_a_bit(folder / "model.safetensors", 5_000_000)
    assert first != digests(folder) == digests(folder) and reads.call_count == 2


def test_weights_that_may_still_change_within_a_tick_are_not_remembered(folder, reads):
    with mock.patch("gzero_jax.io.checksums._TICK_SECONDS", 3600):
        digests(folder)
    digests(folder)
    assert reads.call_count == 2


def test_a_memory_that_is_damaged_or_cannot_be_written_costs_only_time(folder, reads, tmp_path):
    first = digests(folder)
    (record,) = (tmp_path / "checksums").iterdir()
    record.write_text('{"state": [')
    assert digests(folder) == first
    shutil.rmtree(record.parent)
    record.parent.touch()
    assert digests(folder) == first and reads.call_count == 3


@pytest.mark.integration
def test_an_evaluation_is_sampled_again_once_two_rows_of_the_embedding_change(folder, tmp_path):
    tests = cli.write_rows(tmp_path / "tests.jsonl", [{"prompt": "Two and two?", "answer": "4"}])
    flags = f"--model_name={folder}", f"--eval_tasks={tests}", "--eval_max_tokens=2", f"--output={tmp_path / 'out'}"

    def samples():
        outcome = cli.gzero("eval", "--backend=numpy", f"--eval_cache={tmp_path / 'cache'}", *flags)
        assert outcome.status == 0, outcome.err
        return cli.contents(tmp_path / "cache", "*.jsonl")

    tensors = load_file(folder / "model.safetensors")
    save_file(tensors, folder / "model.safetensors")
    assert len(samples()) == len(samples()) == 1
    tensors["model.embed_tokens.weight"][400:402] *= 50
    save_file(tensors, folder / "model.safetensors")
    assert len(samples()) == 2
