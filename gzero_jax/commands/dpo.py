"""`dpo`: Phase 3 alone."""

import functools

from gzero_jax.commands import Result
from gzero_jax.commands.limits import limits_for
from gzero_jax.commands.paths import input_rows
from gzero_jax.commands.workbench import Workbench
from gzero_jax.config import Config
from gzero_jax.digest import digest
from gzero_jax.hosts import Hosts
from gzero_jax.method.dpo import count_steps, pairs_needed, train_solver
from gzero_jax.policy import Exchange, Role
from gzero_jax.progress import say
from gzero_jax.rows import Row
from gzero_jax.runs.folder import RunFolder
from gzero_jax.runs.summary import describe_round, summarise_rounds
from gzero_jax.text.pairs import PAIR_KEYS, with_plain_answers


def execute(config: Config, hosts: Hosts) -> Result:
    rows = list(map(with_plain_answers, input_rows(config, PAIR_KEYS)))
    texts = [(row.fields["prompt"], row.text("chosen"), row.text("rejected")) for row in rows]
    folder = RunFolder.open(config, hosts)
    bench = Workbench(config, hosts, folder, trains=True)
    pairs = [_exchange(bench, row) for row in rows][: pairs_needed(config.dpo)]
    if len(pairs) < len(rows):
        say(f"Note: --dpo_max_steps={config.dpo.dpo_max_steps} reads the first {len(pairs)} of {len(rows)} pairs.")

    inputs = {"command": "dpo", "--input": digest(texts)}
    with bench.running(folder, bench.layout(limits_for(pairs)), inputs) as journal:
        train = functools.partial(train_solver, journal.policy, pairs, config.dpo)
        journal.play(1, lambda _: journal.train(Role.SOLVER, train, count_steps(len(pairs), config.dpo)))
        rounds = summarise_rounds(folder)
    return Result(
        {"run_folder": str(folder.path), "rounds": rounds}, f"{describe_round(rounds[0])}\nThe run is in {folder.path}"
    )


def _exchange(bench: Workbench, row: Row) -> Exchange:
    prompt = bench.prompt(row, row.fields["prompt"])
    answers = (
        bench.answer(row, key, prompt, row.token_ids(f"{key}_ids") if row.has(f"{key}_ids") else None)
        for key in ("chosen", "rejected")
    )
    return Exchange(prompt, tuple(answers))
