"""Fixtures for all tests. JAX never looks for a TPU, and has eight CPU devices here and one in child processes."""

import fcntl
import gc
import math
import os
import pickle
import signal
from pathlib import Path
from unittest import mock

os.environ.update(JAX_PLATFORMS=os.environ.get("JAX_PLATFORMS") or "cpu", JAX_NUM_CPU_DEVICES="1")
# On tiny models, the threads of torch, NumPy and the tokenizers only wait for each other.
os.environ.update(OMP_NUM_THREADS="1", RAYON_NUM_THREADS="1")
# Most tests spend longer compiling their programs than running them.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
# libtpu only compiles here. Without these it would ask the cloud's metadata server which slice this is.
os.environ.update(
    TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="v5litepod-4", TPU_WORKER_HOSTNAMES="localhost", TPU_WORKER_ID="0"
)

import jax
import pytest

from gzero_jax.engine import program
from gzero_jax.engine.compilation_cache import keep_compiled_programs
from gzero_jax.engine.mesh.hardware import release_freed_memory
from tests import tiny
from tests.commands import cli
from tests.fake_policy import faking_the_engine
from tests.judges import server  # noqa: F401  (a fixture)

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

jax.config.update("jax_num_cpu_devices", 8)
gc.set_threshold(100_000)  # Tracing makes many objects, and each collection would walk all of torch and transformers.


def pytest_collection_finish():
    gc.freeze()  # The libraries' objects stay, and each call from Python collects garbage.


@pytest.fixture(scope="module", autouse=True)
def _bounded_memory():
    """Drops compiled programs between files, and never within one, whose tests share theirs."""
    with mock.patch.object(program, "_MOST_KEPT", math.inf):
        yield
    program.drop_programs_if_many()
    gc.collect()
    release_freed_memory()


@pytest.fixture(autouse=True)
def _optimised_programs(request):
    """Compiles as users do, in the tests that run their programs for long."""
    wanted = any(request.node.get_closest_marker(name) for name in ("optimised", "install"))
    with mock.patch.dict(os.environ, JAX_DISABLE_MOST_OPTIMIZATIONS=str(int(not wanted))):
        jax.config.update("jax_disable_most_optimizations", not wanted)
        yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """A folder that all workers of one pytest run see."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session")
def build_once(shared_folder):
    """Calls `build(folder)` in whichever worker first needs its result, and hands that to the others."""

    def result_of(name, build):
        kept = shared_folder / f"{name}.pickle"
        with (shared_folder / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not kept.exists():
                kept.write_bytes(pickle.dumps(build(shared_folder / name)))
        return pickle.loads(kept.read_bytes())

    return result_of


@pytest.fixture(scope="session", autouse=True)
def _private_compilation_cache(shared_folder):
    """Most of the tests' time is compilation, so all workers of one pytest run share what they compile."""
    os.environ["G_ZERO_CACHE"] = str(shared_folder / "compiled")
    keep_compiled_programs(os.environ["G_ZERO_CACHE"])


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_reaches_children():
    """A script's background job ignores SIGINT, and so would every process that a test interrupts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def reference_data():
    """Public test data that is too large, or not ours, to keep in the repository."""
    folder = Path(os.environ.get("G_ZERO_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")
    if not folder.is_dir():
        pytest.skip("the reference data is absent; point G_ZERO_TEST_DATA at it")
    return folder


@pytest.fixture(scope="session")
def faults(reference_data):
    """Small inputs on which other tools have gone wrong, with the right results."""
    if not (folder := reference_data.parent / "faults").is_dir():
        pytest.skip("there is no folder `faults` beside the reference data")
    return folder


@pytest.fixture(scope="session")
def random_model(build_once):
    """The folder of a tiny random Qwen3."""
    return build_once("random_model", lambda folder: tiny.save_model(folder, "qwen3"))


@pytest.fixture(scope="session")
def talker(build_once):
    """The folder of a tiny model that mostly writes valid proposals for `request.txt`, and answers them."""
    return build_once("talker", tiny.save_talker)


@pytest.fixture(scope="session")
def real_model():
    return REAL_MODEL


@pytest.fixture(scope="session")
def random_adapter(random_model, build_once):
    """The folder of a PEFT adapter for `random_model`."""
    return build_once("random_adapter", lambda folder: tiny.save_random_lora(random_model, folder))


@pytest.fixture(scope="session")
def random_of(build_once):
    """Gives the folders of a family's tiny random model, and of a PEFT adapter for it."""

    def build(folder, family):
        model = tiny.save_model(folder / "model", family)
        return model, tiny.save_random_lora(model, folder / "adapter")

    return lambda family: build_once(f"random_{family}", lambda folder: build(folder, family))


@pytest.fixture(scope="session")
def build_run(talker, build_once):
    """Gives a finished run's folder, and what the command printed. Tests only read it."""

    def build(folder, *flags):
        outcome = cli.run(talker, folder, *flags)
        assert outcome.status == 0, outcome.err
        return folder, outcome

    return lambda name, *flags: build_once(name, lambda folder: build(folder, *flags))


@pytest.fixture(scope="session")
def two_rounds(build_run):
    return build_run("two_rounds", "--num_rounds=2")


@pytest.fixture(scope="session")
def two_fake_rounds(build_run):
    with faking_the_engine():
        return build_run("two_fake_rounds", "--num_rounds=2")


@pytest.fixture
def fake_engine():
    with faking_the_engine():
        yield
