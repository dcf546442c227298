"""How far do near-ties in a router move δ in bfloat16? Compares it with float32 on the same tokens.

    python -m benchmarks.routing [--flag=value ...]

The weights, the questions and the hints are random. The dense model's MLP is as wide as a token's experts together.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.families import SHAPES
from gzero_jax.config import Config
from gzero_jax.engine.policy import JaxPolicy
from gzero_jax.engine.start import plan_execution, start_policy
from gzero_jax.flags.parse import parse
from gzero_jax.io.progress import Progress
from gzero_jax.policy import Request, RngKey, Role, SequenceGroup, StopRule, TokenLimits, sample_all
from gzero_jax.pretrained.model import PretrainedModel

ANSWERS, QUESTION_TOKENS, HINT_TOKENS, ANSWER_TOKENS, VOCAB = 64, 32, 16, 96, 4096
NARROW = {"hidden_size": 256, "moe_intermediate_size": 96, "num_attention_heads": 4, "vocab_size": VOCAB}
MODELS = {"8 of 128 experts": {}, "dense": {"model_type": "qwen3", "intermediate_size": 8 * 96}}


def load(shape: dict[str, Any], config: Config) -> JaxPolicy:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPES["moe"].to_dict() | NARROW | shape))
        model = PretrainedModel.open(folder).or_random_weights()
    longest = QUESTION_TOKENS + HINT_TOKENS + ANSWER_TOKENS
    limits = TokenLimits(sampled=longest, scored=longest, group=longest)
    plan = plan_execution(config.engine, config.lora, model.architecture, limits)
    return start_policy(model, plan, StopRule(frozenset()), Progress(), {})


def errors(shape: dict[str, Any], config: Config) -> dict[str, np.ndarray]:
    """Each answer's δ less its value in float32, for each way to take it."""
    hinted = np.random.default_rng(0).integers(VOCAB, size=(ANSWERS, QUESTION_TOKENS + HINT_TOKENS))
    questions = hinted[:, :QUESTION_TOKENS]
    coarse, exact = (load(shape, config.with_flags(dtype=dtype)) for dtype in ("bfloat16", "float32"))
    requests = [
        Request(Role.SOLVER, tuple(question), ANSWER_TOKENS, 0.7, RngKey(0, 0, "", item))
        for item, question in enumerate(questions.tolist())
    ]
    samples = sample_all(coarse, requests)

    def scored(policy: JaxPolicy, prompts: np.ndarray, for_delta: bool) -> np.ndarray:
        groups = [SequenceGroup(tuple(p), (s.token_ids,)) for p, s in zip(prompts.tolist(), samples, strict=True)]
        return np.array(policy.score(Role.SOLVER, groups, for_delta))[:, 0]

    rounded_hinted = scored(coarse, hinted, False)
    ways = {
        "one half from the sampler": np.array([sample.logprobs for sample in samples]) - rounded_hinted,
        "both halves scored": scored(coarse, questions, False) - rounded_hinted,
        "both halves scored for delta": scored(coarse, questions, True) - scored(coarse, hinted, True),
    }
    expected = scored(exact, questions, False) - scored(exact, hinted, False)
    return {way: (deltas - expected).mean(axis=1) for way, deltas in ways.items()}


if __name__ == "__main__":
    config, _ = parse([f"--decode_slots={ANSWERS}", "--draft_tokens=0", *sys.argv[1:]])
    for name, shape in MODELS.items():
        for way, each in errors(shape, config).items():
            print(f"{name}, {way}: RMS error {np.sqrt(np.mean(each**2)):.1e}, largest {np.abs(each).max():.1e}")
