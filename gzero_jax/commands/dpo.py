"""`dpo`: Phase 3 alone."""

from gzero_jax.commands import Result
from gzero_jax.commands.paths import input_rows
from gzero_jax.commands.workbench import Workbench, digest, limits_for
from gzero_jax.config import Config
from gzero_jax.files import Row
from gzero_jax.method.dpo import count_steps, pairs_needed, train_solver
from gzero_jax.policy import Exchange, Role
from gzero_jax.progress import say
from gzero_jax.runs.folder import RunFolder
from gzero_jax.runs.summary import describe_round, summarise_rounds


def execute(config: Config) -> Result:
    rows = list(input_rows(config))
    texts = [(row.text("prompt"), row.text("chosen"), row.text("rejected")) for row in rows]
    folder = RunFolder.open(config)
    bench = Workbench(config, folder)
    pairs = [_exchange(bench, row) for row in rows][: pairs_needed(config.dpo)]
    if len(pairs) < len(rows):
        say(f"Note: --dpo_max_steps={config.dpo.dpo_max_steps} reads the first {len(pairs)} of {len(rows)} pairs.")

    policy, journal = bench.begin_run(folder, limits_for(pairs), {"command": "dpo", "--input": digest(texts)})
    journal.train(Role.SOLVER, train_solver(policy, pairs, config.dpo), count_steps(len(pairs), config.dpo))
    rounds = summarise_rounds(folder)
    return Result(
        {"run_folder": str(folder.path), "rounds": rounds}, f"{describe_round(rounds[0])}\nThe run is in {folder.path}"
    )


def _exchange(bench: Workbench, row: Row) -> Exchange:
    prompt = bench.prompt(row, row.text("prompt"))
    answers = (
        bench.answer(row, key, prompt, row.token_ids(f"{key}_ids") if row.has(f"{key}_ids") else None)
        for key in ("chosen", "rejected")
    )
    return Exchange(prompt, tuple(answers))
