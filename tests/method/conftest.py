import pytest

from gzero_jax.config import Config
from gzero_jax.fallback.policy import NumpyPolicy
from gzero_jax.method.play import Table
from gzero_jax.pretrained.model import Pretrained
from gzero_jax.progress import Progress
from gzero_jax.text.chat import Chat
from tests import tiny


@pytest.fixture(scope="session")
def make_table(talker):
    """Makes a table on the NumPy backend. `wrap` may put a stand-in around its policy."""
    model = Pretrained.open(str(talker))
    chat = Chat(model, "auto")

    def make(wrap=lambda policy: policy, **flags):
        small = {"challenger_max_tokens": 40, "solver_max_tokens": 24, "chosen_min_chars": 20}
        policy = wrap(NumpyPolicy(model, None, chat.stop_rule, Progress()))
        return Table(policy, chat, Config().with_flags(**small | flags), chat.prompt(tiny.REQUEST), round=1)

    return make
