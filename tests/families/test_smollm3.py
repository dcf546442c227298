"""SmolLM3-3B as it is published. The weights are 6 GB, and transformers takes 13 GB of memory for them."""

import numpy as np
import pytest
import torch

from gzero_jax.policy import Role, SequenceGroup, sample_all
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.text.chat import Chat
from gzero_jax.text.templates import with_thinking
from gzero_jax.text.turns import as_turns
from tests import engines, tiny

MODEL = "HuggingFaceTB/SmolLM3-3B"
ASKED = [{"role": "user", "content": "Why do tides come twice a day?"}]
pytestmark = [pytest.mark.slow, pytest.mark.integration]


def open_chat(thinks):
    model = PretrainedModel.open(MODEL)
    return Chat(model, "auto", template="" if thinks else with_thinking(Chat(model, "auto").own_template, False))


@pytest.mark.parametrize("thinks", [True, False])
def test_prompts_are_those_of_its_template_with_the_system_turn_that_says_whether_to_think(thinks):
    chat = open_chat(thinks)
    earlier = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]
    for messages in (ASKED, [{"role": "system", "content": "Be kind."}, *earlier, *ASKED]):
        expected = chat.tokenizer.backend.apply_chat_template(
            messages, add_generation_prompt=True, enable_thinking=thinks, return_dict=False
        )
        assert list(chat.render(as_turns(messages))) == expected


@pytest.mark.optimised
def test_its_weights_match_transformers():
    chat = open_chat(thinks=False)
    prompt = chat.render(as_turns(ASKED))
    answer = chat.answer_ids(" ".join(f"At hour {hour}, the Moon pulls the sea — 潮 rises." for hour in range(10)))
    with torch.no_grad():
        logprobs = tiny.load_torch(MODEL)(torch.tensor([[*prompt, *answer]])).logits[0, len(prompt) - 1 : -1]
        logprobs = logprobs.log_softmax(-1).numpy()
    policy = engines.load(MODEL, longest=256, draft_tokens=0)
    ((scored,),) = policy.score(Role.SOLVER, [SequenceGroup(prompt, (answer,))])
    error = np.abs(scored - logprobs[np.arange(len(answer)), answer]).max()
    print(f"largest error {error:.1e} over {len(answer)} tokens")
    assert error < 1e-4
    (sample,) = sample_all(policy, [engines.request(prompt, 1, temperature=0)])
    assert sample.token_ids == (logprobs[0].argmax(),)
