"""`dpo`: Phase 3 alone."""

from gzero_jax.commands import Result
from gzero_jax.config import Config
from gzero_jax.io.digest import digest
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import say
from gzero_jax.io.rows import Row
from gzero_jax.method.dpo import DpoTrainer, pairs_needed
from gzero_jax.policy import SequenceGroup
from gzero_jax.runs.folder import RunFolder
from gzero_jax.runs.stages import DPO
from gzero_jax.runs.summary import describe_round, summarise_rounds
from gzero_jax.session.inputs import encode_answer, encode_prompt, input_rows
from gzero_jax.session.limits import limits_for
from gzero_jax.session.model import ModelSource, open_model
from gzero_jax.session.training import open_training, plan_training
from gzero_jax.text.pairs import PAIR_KEYS, with_plain_answers


def execute(config: Config, hosts: Hosts) -> Result:
    rows = list(map(with_plain_answers, input_rows(config.input, PAIR_KEYS)))
    texts = [(row.fields["prompt"], row.text("chosen"), row.text("rejected")) for row in rows]
    folder = RunFolder.for_training(config, hosts)
    model = open_model(config, folder.pinned_commit(), trains=True)
    pairs = [_encode_pair(model, row) for row in rows][: pairs_needed(config.dpo)]
    if len(pairs) < len(rows):
        say(f"Note: --dpo_max_steps={config.dpo.dpo_max_steps} reads the first {len(pairs)} of {len(rows)} pairs.")

    plan = plan_training(model, limits_for(pairs), hosts)
    with open_training(model, folder, plan, {"command": "dpo", "--input": digest(texts)}, rounds=1) as session:
        runner = session.runner
        runner.run_rounds(1, lambda _: runner.train(DPO.name, DpoTrainer(runner.policy, pairs, config.dpo)))
        rounds = summarise_rounds(folder)
    text = f"{describe_round(rounds[0])}\nThe run is in {folder.path}"
    return Result({"run_folder": str(folder.path), "rounds": rounds}, text)


def _encode_pair(model: ModelSource, row: Row) -> SequenceGroup:
    prompt = encode_prompt(model, row, row.fields["prompt"])
    answers = []
    for key in ("chosen", "rejected"):
        sampled = row.token_ids(f"{key}_ids") if row.has(f"{key}_ids") else None
        answers.append(encode_answer(model.chat, row, key, prompt, sampled))
    return SequenceGroup(prompt, tuple(answers))
