"""Fixtures for all tests. JAX gets eight CPU devices, and never looks for a TPU."""

import os
import signal
from pathlib import Path

os.environ.update(JAX_PLATFORMS=os.environ.get("JAX_PLATFORMS") or "cpu", JAX_NUM_CPU_DEVICES="8")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # On tiny models, torch's threads only wait for each other.
# libtpu only compiles here. Without these it would ask the cloud's metadata server which slice this is.
os.environ.update(
    TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="v5litepod-4", TPU_WORKER_HOSTNAMES="localhost", TPU_WORKER_ID="0"
)

import pytest

from gzero_jax.engine.compilation_cache import keep_compiled_programs
from tests import tiny
from tests.commands import cli
from tests.judges import server  # noqa: F401  (a fixture)

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session", autouse=True)
def _private_compilation_cache(tmp_path_factory):
    """Most of the tests' time is compilation, so all workers of one pytest run share what they compile."""
    own = tmp_path_factory.getbasetemp()
    os.environ["G_ZERO_CACHE"] = cache = str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "compiled")
    keep_compiled_programs(cache)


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
def random_model(tmp_path_factory):
    """The folder of a tiny random Qwen3."""
    return tiny.save_model(tmp_path_factory.mktemp("random"), "qwen3")


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """The folder of a tiny model that mostly writes valid proposals for `request.txt`, and answers them."""
    return tiny.save_talker(tmp_path_factory.mktemp("talker"))


@pytest.fixture(scope="session")
def real_model():
    return REAL_MODEL


@pytest.fixture(scope="session")
def random_adapter(random_model, tmp_path_factory):
    """The folder of a PEFT adapter for `random_model`."""
    folder = tmp_path_factory.mktemp("adapter")
    tiny.with_random_lora(tiny.load_torch(random_model)).save_pretrained(folder, save_embedding_layers=False)
    return folder


@pytest.fixture(scope="session")
def two_rounds(talker, tmp_path_factory):
    """A finished run's folder, and what the command printed. Tests only read it."""
    folder = tmp_path_factory.mktemp("runs") / "two"
    outcome = cli.run(talker, folder, "--num_rounds=2")
    assert outcome.status == 0, outcome.err
    return folder, outcome
