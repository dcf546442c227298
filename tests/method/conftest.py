from dataclasses import dataclass

import pytest

from gzero_jax.config import Config
from gzero_jax.fallback.policy import NumpyPolicy
from gzero_jax.io.progress import Progress
from gzero_jax.method.context import RoundContext
from gzero_jax.method.material import Material, Source
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.text.chat import Chat
from tests.dialogues import REQUEST


@dataclass(frozen=True)
class ContextWithFlags(RoundContext):
    config: Config = Config()


@pytest.fixture(scope="session")
def make_context(talker):
    """Makes a round's context on the NumPy backend. `wrap` may put a stand-in around its policy."""
    model = PretrainedModel.open(str(talker))
    chat = Chat(model, "auto")

    request = Material([Source(chat.prompt(REQUEST))])

    def make(wrap=lambda policy: policy, material=request, **flags):
        small = {"challenger_max_tokens": 40, "solver_max_tokens": 24, "chosen_min_chars": 20}
        policy = wrap(NumpyPolicy(model, None, chat.stop_rule, Progress()))
        config = Config().with_flags(**small | flags)
        limited = Chat(model, "auto", max_prompt_tokens=config.model.max_prompt_tokens)
        return ContextWithFlags(policy, limited, config.rollouts, material, config.model.seed, round=1, config=config)

    return make
