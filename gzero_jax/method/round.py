"""One round of G-Zero."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Protocol

from gzero_jax.method.dpo import count_steps, train_solver
from gzero_jax.method.filter import Selection, select_pairs, with_length_floor
from gzero_jax.method.grpo import Metrics, train_proposer
from gzero_jax.method.play import Table
from gzero_jax.method.pool import add_hinted_answers, build_pool
from gzero_jax.method.records import Pair, PoolRow
from gzero_jax.policy import Exchange, Resume, Role, TrainablePolicy
from gzero_jax.text.chat import Chat


class Journal(Protocol):
    """Keeps a round's stages. Each method does the work that it is handed, or recalls what that gave before."""

    def train(self, role: Role, train: Callable[[Resume], Iterator[Metrics]], count: int) -> None: ...

    def pool(self, build: Callable[[], list[PoolRow]]) -> list[PoolRow]: ...

    def read_pool(self, number: int) -> list[PoolRow]: ...

    def pairs(
        self, answer: Callable[[], list[PoolRow]], select: Callable[[list[PoolRow]], Selection]
    ) -> list[Pair]: ...


def play_round(policy: TrainablePolicy, table: Table, journal: Journal) -> None:
    teach_solver(policy, table, journal, fill_pool(policy, table, journal))


def fill_pool(policy: TrainablePolicy, table: Table, journal: Journal) -> list[PoolRow]:
    config = table.config.grpo

    # Phase 1: the Proposer learns to write hints that move the Solver.
    if config.run_phase1:
        rounds = range(1, table.round) if config.novelty_penalty else ()
        earlier = [row.question for number in rounds for row in journal.read_pool(number)]
        journal.train(Role.PROPOSER, partial(train_proposer, policy, table, earlier=earlier), config.challenger_steps)

    # Phase 2: it fills a pool.
    return journal.pool(lambda: build_pool(table))


def teach_solver(policy: TrainablePolicy, table: Table, journal: Journal, pool: list[PoolRow]) -> None:
    config = table.config
    if config.filter.length_floor_percentile:  # In round 1, the Solver is still the base model.
        config = replace(config, filter=with_length_floor(config.filter, (row.a_hard for row in journal.read_pool(1))))
        table = replace(table, config=config)

    # The rows inside the δ window become pairs.
    pairs = journal.pairs(lambda: add_hinted_answers(table, pool), lambda rows: select_pairs(rows, config.filter))

    # Phase 3: the Solver learns to give its hinted answers without the hint.
    exchanges = [as_exchange(pair, table.chat) for pair in pairs]
    steps = count_steps(len(pairs), config.dpo)
    journal.train(Role.SOLVER, partial(train_solver, policy, exchanges, config.dpo), steps)


def as_exchange(pair: Pair, chat: Chat) -> Exchange:
    answers = chat.answer_ids(pair.chosen, pair.chosen_ids), chat.answer_ids(pair.rejected, pair.rejected_ids)
    return Exchange(chat.prompt(pair.prompt), answers)
