"""One round of G-Zero."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Protocol

from gzero_jax.method.dpo import count_steps, train_solver
from gzero_jax.method.filter import Selection, select_pairs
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

    def pairs(
        self, answer: Callable[[], list[PoolRow]], select: Callable[[list[PoolRow]], Selection]
    ) -> list[Pair]: ...


def play_round(policy: TrainablePolicy, table: Table, journal: Journal) -> None:
    config = table.config

    # Phase 1: the Proposer learns to write hints that move the Solver.
    if config.grpo.run_phase1:
        journal.train(Role.PROPOSER, partial(train_proposer, policy, table), config.grpo.challenger_steps)

    # Phase 2: it fills a pool, and the rows inside the δ window become pairs.
    pool = journal.pool(lambda: build_pool(table))
    pairs = journal.pairs(lambda: add_hinted_answers(table, pool), lambda rows: select_pairs(rows, config.filter))

    # Phase 3: the Solver learns to give its hinted answers without the hint.
    exchanges = [as_exchange(pair, table.chat) for pair in pairs]
    steps = count_steps(len(pairs), config.dpo)
    journal.train(Role.SOLVER, partial(train_solver, policy, exchanges, config.dpo), steps)


def as_exchange(pair: Pair, chat: Chat) -> Exchange:
    answers = chat.answer_ids(pair.chosen, pair.chosen_ids), chat.answer_ids(pair.rejected, pair.rejected_ids)
    return Exchange(chat.prompt(pair.prompt), answers)
