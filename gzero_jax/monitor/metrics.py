"""The metrics that show a collapse: how the Solver answers the probes, and what the Proposer asks."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from gzero_jax.method.context import RoundContext
from gzero_jax.method.proposer.diversity import cluster_shares, highest_bleu, ngrams, repeated_share
from gzero_jax.method.trainer import Metrics
from gzero_jax.policy import Policy, Request, RngKey, Role, Sample, SequenceGroup, sample_all
from gzero_jax.text.chat import Chat

# Clustering is quadratic, and the pool's order is random.
_QUESTIONS_COMPARED = 128
# An answer recites if over this share of its 4-grams is in the guide or the documents.
_RECITED_SHARE = 0.5


@dataclass(frozen=True)
class ProbeSamples:
    """A Solver's two answers to each probe."""

    answers: list[str]
    """Texts sampled at the Solver's own temperature, which is what the filter will see."""
    draws: list[Sample]
    """Samples at temperature 1, whose mean log-probabilities estimate entropy and KL."""


def probe_requests(context: RoundContext, texts: Sequence[str]) -> list[Request]:
    """The requests for `answers`, then those for `draws`."""
    kinds = ("watch/answer", context.rollouts.solver_sample_temperature), ("watch/draw", 1.0)
    return [request for kind in kinds for request in fixed_requests(context, texts, *kind)]


def fixed_requests(context: RoundContext, texts: Sequence[str], stage: str, temperature: float) -> list[Request]:
    """All rounds get the same random numbers, to cut the noise."""
    return [
        Request(
            Role.SOLVER,
            prompt,
            min(context.rollouts.probe_max_tokens, context.chat.context_length - len(prompt)),
            temperature,
            RngKey(context.seed, 0, stage, item),
        )
        for item, prompt in enumerate(map(context.chat.prompt, texts))
    ]


def probe_solver(policy: Policy, chat: Chat, requests: Sequence[Request]) -> ProbeSamples:
    samples = sample_all(policy, requests)
    count = len(requests) // 2
    return ProbeSamples([chat.answer_text(sample.token_ids) for sample in samples[:count]], samples[count:])


def solver_metrics(samples: ProbeSamples) -> Metrics:
    entropy = -float(np.concatenate([draw.logprobs for draw in samples.draws]).mean(dtype=np.float64))
    return answer_metrics(samples.answers) | {"entropy": entropy}


def answer_metrics(answers: Sequence[str]) -> Metrics:
    return {
        "answer_chars": float(statistics.median(map(len, answers))),
        "repetition": statistics.fmean(map(repeated_share, answers)),
    }


def length_ratio(answers: Sequence[str], base_lengths: Iterable[float]) -> float:
    """Each answer's length over that of the base's answer to the same prompt, as a median.

    Prompts call for such different lengths that one answer can move the median length of a few by a quarter.
    """
    return statistics.median(max(1, len(now)) / max(1, then) for now, then in zip(answers, base_lengths, strict=False))


def learning_metrics(samples: ProbeSamples, chat: Chat, hints: Sequence[str]) -> Metrics:
    """How learning a text can go wrong: answers no longer end, or they recite it whatever is asked."""
    answers = [*samples.answers, *(chat.answer_text(draw.token_ids) for draw in samples.draws)]
    return {
        "ended": statistics.fmean(draw.finish_reason == "stop" for draw in samples.draws),
        "recited": count_recited(answers, hints) / len(answers),
    }


def count_recited(answers: Sequence[str], texts: Sequence[str]) -> int:
    own = [ngrams(answer)[-1].keys() for answer in answers]
    wanted = set[str]().union(*own)
    in_texts = set[str]().union(*(wanted.intersection(ngrams(text)[-1]) for text in texts))
    return sum(len(grams & in_texts) > _RECITED_SHARE * len(grams) for grams in own)


def kl_divergence(policy: Policy, requests: Sequence[Request], earlier: ProbeSamples) -> float:
    """KL(earlier ‖ now) per token. It is taken on the earlier Solver's own draws, so its adapter need not be kept."""
    prompts = [request.prompt for request in requests[len(earlier.answers) :]]
    groups = [SequenceGroup(prompt, (draw.token_ids,)) for prompt, draw in zip(prompts, earlier.draws, strict=True)]
    now = np.concatenate([logprobs for (logprobs,) in policy.score(Role.SOLVER, groups)])
    log_ratios = now.astype(np.float64) - np.concatenate([draw.logprobs for draw in earlier.draws])
    return float(np.mean(np.expm1(log_ratios) - log_ratios))  # Unbiased, and never negative.


def proposer_metrics(questions: Sequence[str], earlier: Sequence[str], threshold: float) -> Metrics:
    questions = questions[:_QUESTIONS_COMPARED]
    if not questions:
        return {}
    clusters = sum(1 / (share * len(questions)) for share in cluster_shares(questions, threshold))
    overlap = {"overlap": statistics.fmean(highest_bleu(questions, earlier))} if earlier else {}
    return {"diversity": clusters / len(questions)} | overlap
