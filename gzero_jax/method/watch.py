"""A round's vital signs: how the Solver answers the probes, and what the Proposer asks."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gzero_jax.method.diversity import cluster_shares, highest_bleu, ngrams
from gzero_jax.method.play import Table, fits
from gzero_jax.method.probes import PROBES
from gzero_jax.policy import Exchange, Key, Request, Role, Sample, sample_all

# Clustering is quadratic, and the pool's order is random.
_QUESTIONS_COMPARED = 128

Figures = dict[str, float]


@dataclass(frozen=True)
class Probing:
    answers: list[str]
    """At the Solver's own temperature, which is what the filter will see."""
    draws: list[Sample]
    """At temperature 1, so that their mean log-probabilities estimate entropy and KL."""


def probe_requests(table: Table) -> list[Request]:
    """No key holds the round, so all rounds draw the same random numbers, and differ by less chance."""
    config, chat = table.config, table.chat
    prompts = [chat.prompt(text) for text in PROBES[: config.watch.watch_prompts] if fits(text, chat, config)]
    return [
        Request(
            Role.SOLVER,
            prompt,
            min(config.answers.solver_max_tokens, chat.context - len(prompt)),
            temperature,
            Key(config.model.seed, 0, f"watch/{kind}", item),
        )
        for kind, temperature in (("answer", config.answers.solver_sample_temperature), ("draw", 1.0))
        for item, prompt in enumerate(prompts)
    ]


def probe_solver(table: Table) -> tuple[Probing, Figures]:
    requests = probe_requests(table)
    samples, count = sample_all(table.policy, requests), len(requests) // 2
    now = Probing([table.chat.answer_text(sample.token_ids) for sample in samples[:count]], samples[count:])
    figures = {
        "answer_chars": float(statistics.median(map(len, now.answers))),
        "entropy": -float(np.concatenate([draw.logprobs for draw in now.draws]).mean(dtype=np.float64)),
        "repetition": statistics.fmean(map(repeated_share, now.answers)),
    }
    return now, figures


def divergence(table: Table, then: Probing) -> float:
    """KL(then ‖ now) per token, on the earlier Solver's own draws. So no earlier adapter has to be kept."""
    requests = probe_requests(table)[len(then.answers) :]
    exchanges = [Exchange(each.prompt, (draw.token_ids,)) for each, draw in zip(requests, then.draws, strict=True)]
    now = np.concatenate([logprobs for (logprobs,) in table.policy.score(Role.SOLVER, exchanges)])
    log_ratios = now.astype(np.float64) - np.concatenate([draw.logprobs for draw in then.draws])
    return float(np.mean(np.expm1(log_ratios) - log_ratios))  # Unbiased, and never negative.


def repeated_share(text: str) -> float:
    """Of its 4-grams, those that it has used before."""
    grams = ngrams(text)[-1]
    return 1 - len(grams) / grams.total() if grams else 0.0


def proposer_figures(questions: Sequence[str], earlier: Sequence[str], threshold: float) -> Figures:
    if not (questions := questions[:_QUESTIONS_COMPARED]):
        return {}
    clusters = sum(1 / (share * len(questions)) for share in cluster_shares(questions, threshold))
    overlap = {"overlap": statistics.fmean(highest_bleu(questions, earlier))} if earlier else {}
    return {"diversity": clusters / len(questions)} | overlap
