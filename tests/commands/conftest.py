import pytest

from tests.commands import cli


@pytest.fixture(scope="session")
def two_rounds(talker, tmp_path_factory):
    """A finished run's folder, and what the command printed. Tests only read it."""
    folder = tmp_path_factory.mktemp("runs") / "two"
    outcome = cli.run(talker, folder, "--num_rounds=2")
    assert outcome.status == 0, outcome.err
    return folder, outcome
