"""Calls from Python that follow each other, and what they leave on the devices."""

import gc

import jax
import pandas as pd
import pytest
from jax.extend.backend import get_backend

import gzero_jax
from gzero_jax.engine import program
from gzero_jax.engine.policy import JaxPolicy
from gzero_jax.engine.sampling.replica import Replica
from tests.commands import cli

TURN = {"role": "user", "content": "Describe tea?"}


@pytest.mark.parametrize(
    "wrong", ["Why?", b"Why?", TURN, {"prompt": "Why?"}, pd.DataFrame({"prompt": ["Why?"]}), [TURN]]
)
def test_what_is_not_a_list_of_prompts_is_not_taken_apart(wrong, talker):
    with pytest.raises(gzero_jax.UserError, match="takes a list of prompts"):
        gzero_jax.load(talker, backend="numpy").sample(wrong, max_tokens=1)


def test_one_triple_is_not_taken_apart(talker):
    with pytest.raises(gzero_jax.UserError, match="takes a list of triples"):
        gzero_jax.load(talker, backend="numpy").score({"question": "Why?", "hint": "Say.", "a_hard": "So."})


@pytest.fixture
def flags(talker, tmp_path):
    (file := tmp_path / "run.flags").write_text("\n".join(cli.run_flags(talker, tmp_path / "run")))
    with cli.on_one_device():
        yield {"flagfile": file}


@pytest.fixture
def new_bytes():
    """Gives the bytes that have come onto the devices during the test. Only the product collects garbage meanwhile."""
    gc.collect()
    gc.disable()
    before = jax.live_arrays()
    yield lambda: sum(each.nbytes for each in jax.live_arrays()) - sum(each.nbytes for each in before)
    gc.enable()


@pytest.mark.integration
def test_a_run_takes_a_loaded_models_memory_and_gives_all_of_it_back(talker, flags, new_bytes):
    model = gzero_jax.load(talker, **flags)
    reply = model.chat("Describe tea?")
    weights = new_bytes()
    gzero_jax.run(**flags)
    assert new_bytes() < weights / 100 and model.chat("Describe tea?") == reply


@pytest.mark.integration
@pytest.mark.parametrize(("owner", "method"), [(Replica, "advance"), (JaxPolicy, "update")])
def test_the_exception_of_an_interrupted_run_keeps_no_memory(owner, method, flags, new_bytes, monkeypatch):
    held = []

    def interrupt(*arguments):
        held.append(new_bytes())
        raise KeyboardInterrupt

    monkeypatch.setattr(owner, method, interrupt)
    with pytest.raises(KeyboardInterrupt) as kept:
        gzero_jax.run(**flags)
    assert kept.value and new_bytes() < held[0] / 100


@pytest.mark.integration
def test_the_programs_of_earlier_sizes_do_not_pile_up(talker, flags, monkeypatch):
    def programs_after(slots):
        gzero_jax.load(talker, decode_slots=slots, **flags).chat("Describe tea?", max_tokens=2)
        gc.collect()
        return len(get_backend().live_executables())

    monkeypatch.setattr(program, "_MOST_KEPT", -1)
    assert programs_after(2) == programs_after(3) > 0


@pytest.mark.slow
@pytest.mark.parametrize(("emulate", "copies"), [("", 2), ("v5litepod-1", 1)])
def test_models_take_turns_on_an_accelerator(emulate, copies, talker, flags, new_bytes):
    first, second = (gzero_jax.load(talker, emulate=emulate, **flags) for _ in range(2))
    reply = first.chat("Describe tea?", max_tokens=2)
    weights = new_bytes()
    assert second.chat("Describe tea?", max_tokens=2) == reply == first.chat("Describe tea?", max_tokens=2)
    assert new_bytes() == pytest.approx(copies * weights, rel=0.1)
