"""One round written plainly on transformers and PEFT. It shares only the method's pure functions with us."""

from collections.abc import Iterable, Sequence
from typing import Any

import peft
import torch

from benchmarks.speed import on_torch
from benchmarks.speed.workloads import Workload
from gzero_jax.method.objectives.dpo import encode_pairs
from gzero_jax.method.pool.filter import select_pairs
from gzero_jax.method.proposals import DEFAULT_REQUEST, Proposal, parse_proposal
from gzero_jax.method.proposer import reward
from gzero_jax.method.proposer.diversity import cluster_shares
from gzero_jax.method.records import PoolEntry
from gzero_jax.policy import SequenceGroup, Tokens

_SCORE_BATCH = 4
_TRAIN_BATCH = 2


class PlainRound:
    def __init__(self, work: Workload, dtype: str, batch: int) -> None:
        self.config = work.round_config()
        self.chat = work.chat
        self.batch = batch
        self.request = self.chat.render(DEFAULT_REQUEST)
        self.model: Any = peft.get_peft_model(on_torch.load(work, dtype), on_torch.lora_config(work), "proposer")
        self.model.add_adapter("solver", on_torch.lora_config(work))

    def generate(self, adapter: str, prompts: Sequence[Tokens], limit: int, temperature: float) -> list[Tokens]:
        self.model.set_adapter(adapter)
        stops = sorted(self.chat.stop_rule.token_ids)
        return on_torch.generate(self.model, prompts, [limit] * len(prompts), temperature, stops, self.batch)

    def propose(self, count: int) -> tuple[list[Tokens], list[Proposal | None]]:
        samples = self.generate("proposer", [self.request] * count, self.config.rollouts.challenger_max_tokens, 1.0)
        return samples, [parse_proposal(self.chat.answer_text(sample)) for sample in samples]

    def answer(self, messages: Iterable[str]) -> list[Tokens]:
        prompts = list(map(self.chat.prompt, messages))
        config = self.config.rollouts
        return self.generate("solver", prompts, config.solver_max_tokens, config.solver_sample_temperature)

    def measure(self, proposals: Sequence[Proposal]) -> tuple[list[Tokens], list[float]]:
        answers = self.answer(proposal.question for proposal in proposals)
        groups = [
            SequenceGroup(self.chat.prompt(message), (answer,))
            for proposal, answer in zip(proposals, answers, strict=True)
            for message in (proposal.question, proposal.hinted_question)
        ]
        means = on_torch.mean_logprobs(self.model, groups, _SCORE_BATCH)
        return answers, [plain - hinted for plain, hinted in zip(means[::2], means[1::2], strict=True)]

    def adam(self, adapter: str, rate: float) -> torch.optim.Optimizer:
        self.model.set_adapter(adapter)
        return torch.optim.Adam([p for p in self.model.parameters() if p.requires_grad], rate, betas=(0.9, 0.95))

    def grpo(self) -> None:
        config = self.config.grpo
        optimizer = self.adam("proposer", config.challenger_lr)
        for _ in range(config.challenger_steps):
            samples, proposals = self.propose(config.challenger_batch_size * config.challenger_group_size)
            deltas = iter(self.measure(list(filter(None, proposals)))[1])
            shares = cluster_shares([p.question if p else None for p in proposals], config.bleu_distance_threshold)
            rewards = [
                reward.valid_reward(next(deltas), p.hint, share, config) if p else reward.invalid_reward(share)
                for p, share in zip(proposals, shares, strict=True)
            ]
            advantages = reward.compute_advantages(rewards, config.challenger_group_size)
            self.model.set_adapter("proposer")
            for indices in on_torch.sorted_batches(list(map(len, samples)), _TRAIN_BATCH):
                scores = on_torch.answer_logprobs(
                    self.model, [SequenceGroup(self.request, (samples[i],)) for i in indices]
                )
                terms = (-(s - s.detach()).exp().sum() * advantages[i] for s, i in zip(scores, indices, strict=True))
                torch.stack(list(terms)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    def pairs(self) -> list[SequenceGroup]:
        proposals = list(filter(None, self.propose(self.config.pool.num_questions)[1]))
        hard, deltas = self.measure(proposals)
        assisted = self.answer(proposal.hinted_question for proposal in proposals)
        text = self.chat.answer_text
        pool = [
            PoolEntry(p.question, p.hint, text(a), text(b), None, None, delta, a, b)
            for p, a, b, delta in zip(proposals, hard, assisted, deltas, strict=True)
        ]
        return encode_pairs(select_pairs(pool, self.config.filter).pairs, self.chat)

    def dpo(self, pairs: list[SequenceGroup]) -> None:
        self.model.set_adapter("solver")
        on_torch.train_with_dpo(self.model, pairs, self.config.dpo, batch=1)


def whole_round(work: Workload, dtype: str, batch: int) -> on_torch.Figures:
    def play() -> None:
        torch.manual_seed(0)
        plain = PlainRound(work, dtype, batch)
        plain.grpo()
        plain.dpo(plain.pairs())

    return on_torch.timed(play)
