"""`calibrate`: δ against the quality that a judge, or people, see."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from gzero_jax.analysis.calibration.draw import (
    CRITERIA,
    DrawnPair,
    Labels,
    draw_pairs,
    judged_labels,
    read_labels,
    render_sheet,
)
from gzero_jax.analysis.calibration.relation import describe_calibration, relate
from gzero_jax.commands import Result
from gzero_jax.config import ANSWER_FLAGS, HINT_FLAGS, Config
from gzero_jax.errors import UserError
from gzero_jax.evals.judges.cached import CachedJudge
from gzero_jax.flags.unread import note_unread
from gzero_jax.io.digest import digest, digest_of_list
from gzero_jax.io.files import as_path
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import counted, say
from gzero_jax.io.shared_path import SharedPath
from gzero_jax.method.context import RoundContext
from gzero_jax.method.material import Material
from gzero_jax.method.pool.build import hinted_request
from gzero_jax.method.records import NO_DELTA, PoolEntry
from gzero_jax.policy import sample_all
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.runs.folder import RunFolder
from gzero_jax.runs.lock import lock_folder
from gzero_jax.runs.opening import existing_run
from gzero_jax.runs.stages import POOL
from gzero_jax.session.data.rows import input_rows
from gzero_jax.session.evaluation import prepare_judge
from gzero_jax.session.inference import resumable_solver
from gzero_jax.session.model import open_model


@dataclass(frozen=True)
class _Source:
    """A pool, the folder that keeps its calibration, and the flags of the Solver that answered it."""

    pool: Sequence[PoolEntry]
    folder: SharedPath
    config: Config
    run: RunFolder | None = None
    round: int = 1


def execute(config: Config, hosts: Hosts) -> Result:
    flags = config.calibration
    if flags.sheet and flags.labels:
        raise UserError("--sheet writes a sheet, and --labels reads one back. Give one of them.")
    if not (flags.sheet or flags.labels or config.judge.is_set):
        raise UserError("Name a judge in --judge_url or --judge_model, or write a --sheet for people to fill in.")
    source = _from_file(config, hosts) if config.io.input else _from_run(config, hosts)
    if config.io.output:
        source = dataclasses.replace(source, folder=SharedPath(as_path(config.io.output), hosts))
    folder = source.folder
    (folder / "summary.json").check_writable()
    with lock_folder(folder):
        kept = _read_kept(folder / "pairs.jsonl")
        if flags.sheet:
            return _write_sheet(SharedPath(as_path(flags.sheet), hosts), source, kept)
        if flags.labels:
            labels = read_labels(as_path(flags.labels), kept)
            about = {"labelled_by": f"from {flags.labels}"}
        else:
            labels, about = _ask_judge(source, kept)
        summary = {**about, "criteria": relate(kept, labels, flags.delta_bins)}
        (folder / "summary.json").write_json(summary)
    return Result(summary | {"output": str(folder)}, f"{describe_calibration(summary)}\n\nIt is kept in {folder}")


def _from_file(config: Config, hosts: Hosts) -> _Source:
    note_unread(config, ("tag", "round"), "the pool is --input")
    pool = [PoolEntry.from_row(row).without_tokens() for row in input_rows(config.io, PoolEntry.keys())]
    name = digest_of_list((entry.question, entry.a_hard, entry.a_assisted) for entry in pool)[:12]
    return _Source(pool, SharedPath(as_path(config.run.storage_path) / "calibrations" / name, hosts), config)


def _from_run(config: Config, hosts: Hosts) -> _Source:
    run = existing_run(config, hosts)
    note_unread(
        config,
        ("renderer_name", "system_prompt", "max_prompt_tokens", "seed", *ANSWER_FLAGS),
        "a run's pool is answered with its own",
    )
    finished = run.rounds_with(POOL)
    number = config.io.round or max(finished, default=1)
    if number not in finished:
        raise UserError(f"Round {number} of {run.path} has no finished pool. Go on with the run, or give --input.")
    pool = [entry.without_tokens() for entry in run.stream_pool(number)]
    if not pool:
        raise UserError(f"The pool of round {number} is empty. Name another --round.")
    if pool[0].delta is None:
        raise UserError(f"The pool of round {number} {NO_DELTA}")
    solver = run.config.with_flags(**run.recorded_config().flags(*ANSWER_FLAGS, *HINT_FLAGS, "documents"))
    return _Source(pool, run.calibration(number), solver, run, number)


def _read_kept(file: SharedPath) -> dict[str, DrawnPair]:
    try:
        return {row.text("id"): DrawnPair(**row.fields) for row in file.read_rows()}
    except TypeError:
        raise UserError(f"{file} was not written by calibrate. Name another --output.") from None


def _draw(source: _Source, kept: dict[str, DrawnPair]) -> list[DrawnPair]:
    """Draws pairs, and adds them to `kept`. Earlier draws stay, because their sheets may still come back."""
    flags = source.config.calibration
    drawn = draw_pairs(source.pool, flags.delta_bins, flags.pairs_per_bin, source.config.model.seed)
    drawn = {index: kept.get(pair.id, pair) for index, pair in drawn.items()}
    if lacking := [index for index, pair in drawn.items() if pair.a_assisted is None]:
        for index, answer in zip(lacking, _hinted_answers(source, lacking), strict=True):
            drawn[index] = dataclasses.replace(drawn[index], a_assisted=answer)
    kept |= {pair.id: pair for pair in drawn.values()}
    (source.folder / "pairs.jsonl").write_rows(map(vars, kept.values()))
    return list(drawn.values())


def _hinted_answers(source: _Source, indices: Sequence[int]) -> list[str]:
    """Samples them from the Solver as that round began, with the random numbers that the run would have used."""
    config, run = source.config, source.run
    if not run and "model_name" not in config.given:
        raise UserError(
            f"{counted(len(indices), 'drawn row')} of the pool lack a hinted answer. Name the pool's run in --tag "
            "instead of --input, or its Solver in --model_name."
        )
    model = open_model(config, run)
    if run:
        run.check_inputs(model.identity)
    limit = config.model.max_prompt_tokens
    # It only writes prompts, which takes no policy.
    context = RoundContext(cast(Any, None), model.chat, config.rollouts, Material(()), config.model.seed, source.round)
    if not all(context.fits(source.pool[index].proposal) for index in indices):
        raise UserError(f"A question with its hint is longer than --max_prompt_tokens={limit}. Raise the flag.")
    unfinished = source.folder / "unfinished" / digest(model.weights if run else model.identity_as_computed)[:12]
    solver = model.after_round(run, source.round - 1) if run else model
    with resumable_solver(solver, "calibrate", config.rollouts.solver_max_tokens, unfinished) as policy:
        samples = sample_all(policy, (hinted_request(context, source.pool, index) for index in indices))
    return [model.chat.answer_text(sample.token_ids) for sample in samples]


def _write_sheet(sheet: SharedPath, source: _Source, kept: dict[str, DrawnPair]) -> Result:
    sheet.check_writable()
    if sheet.exists():
        raise UserError(
            f"--sheet={sheet} is there already, and may hold labels. Name a new file, or read it with --labels."
        )
    pairs = _draw(source, kept)
    sheet.write_text(render_sheet(pairs))
    return Result(
        {"sheet": str(sheet), "pairs": len(pairs), "output": str(source.folder)},
        f"Wrote {counted(len(pairs), 'pair')} to {sheet}. Under {', '.join(CRITERIA)}, write which answer is better: "
        f"A, B or tie.\nThen give it back in --labels. The key to it is in {source.folder}",
    )


def _ask_judge(source: _Source, kept: dict[str, DrawnPair]) -> tuple[Labels, dict[str, str]]:
    config = source.config
    judge = prepare_judge(config, source.folder.hosts)
    assert judge
    name = config.judge.judge_model or judge.name.rpartition(" at ")[0]
    if _is_the_solver(name, source):
        raise UserError(f"The judge {name} is the Solver's own model, and would favour its habits. Name another.")
    cached = CachedJudge(judge, source.folder)
    pairs = _draw(source, kept)
    labels = judged_labels(pairs, cached)
    if not any(labels.values()):
        raise UserError(f"None of the judge's verdicts could be read; see {cached.file}. Name another.")
    if unreadable := sum(len(pairs) - len(by_pair) for by_pair in labels.values()):
        say(f"Note: {counted(unreadable, 'comparison')} could not be read in both orders, and are left out.")
    return labels, {"labelled_by": f"model-labelled, by {name}", "judge_reading": judge.reading}


def _is_the_solver(judge: str, source: _Source) -> bool:
    config = source.config
    if source.run and config.judge.judge_model:
        return PretrainedModel.open(judge).revision == source.run.manifest()["model"]["revision"]
    return (source.run is not None or "model_name" in config.given) and judge == config.model.model_name
