"""`calibrate`: δ against the quality that a judge, or people, see."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gzero_jax.analysis.calibration.draw import CRITERIA, DrawnPair, Labels, draw_pairs, judged_labels
from gzero_jax.analysis.calibration.relation import describe_calibration, relate
from gzero_jax.analysis.calibration.sheet import read_labels, render_sheet
from gzero_jax.commands import Result
from gzero_jax.commands.evaluating import prepare_judge
from gzero_jax.commands.paths import input_rows
from gzero_jax.commands.workbench import Workbench
from gzero_jax.config import Config
from gzero_jax.digest import digest
from gzero_jax.errors import UserError
from gzero_jax.evals.judging import Court
from gzero_jax.files import as_path, check_writable, exists, write_json, write_rows, write_text
from gzero_jax.hosts import Hosts
from gzero_jax.method.play import Table, fits
from gzero_jax.method.proposals import Proposal
from gzero_jax.method.records import PoolRow
from gzero_jax.policy import sample_all
from gzero_jax.pretrained.model import Pretrained
from gzero_jax.progress import counted, say
from gzero_jax.rows import read_rows
from gzero_jax.runs.folder import RunFolder, Stage
from gzero_jax.runs.lease import lease


@dataclass(frozen=True)
class _Source:
    """A pool, where its calibration is kept, and the flags of the Solver that answered it."""

    pool: Sequence[PoolRow]
    folder: Path
    config: Config
    run: RunFolder | None = None
    round: int = 1


def execute(config: Config, hosts: Hosts) -> Result:
    flags, has_judge = config.calibration, bool(config.judge.judge_url or config.judge.judge_model)
    if flags.sheet and flags.labels:
        raise UserError("--sheet writes a sheet, and --labels reads one back. Give one of them.")
    if not (flags.sheet or flags.labels or has_judge):
        raise UserError("Name a judge in --judge_url or --judge_model, or write a --sheet for people to fill in.")
    source = _from_file(config) if config.source.input else _from_run(config, hosts)
    folder = as_path(config.sink.output) if config.sink.output else source.folder
    check_writable(folder / "summary.json")
    with lease(folder, hosts):
        kept = hosts.read(_read_kept, folder)
        if flags.labels:
            labels, labelled_by = read_labels(as_path(flags.labels), kept), f"from {flags.labels}"
        elif flags.sheet:
            return _write_sheet(as_path(flags.sheet), source, kept, folder, hosts)
        else:
            labels, labelled_by = _ask_judge(source, kept, folder, hosts)
        summary = {"labelled_by": labelled_by, "criteria": relate(kept, labels, flags.delta_bins)}
        hosts.write(write_json, folder / "summary.json", summary)
    return Result(summary | {"output": str(folder)}, f"{describe_calibration(summary)}\n\nIt is kept in {folder}")


def _from_file(config: Config) -> _Source:
    pool = list(map(PoolRow.from_row, input_rows(config, PoolRow.keys())))
    name = digest([(row.question, row.a_hard, row.a_assisted) for row in pool])[:12]
    return _Source(pool, as_path(config.storage.storage_path) / "calibrations" / name, config)


def _from_run(config: Config, hosts: Hosts) -> _Source:
    run = RunFolder.existing(config, hosts)
    finished = [number for number in run.rounds() if run.finished(Stage(number, "pool"))]
    if (number := config.choice.round or max(finished, default=1)) not in finished:
        raise UserError(f"Round {number} of {run.path} has no finished pool. Go on with the run, or give --input.")
    if not (pool := list(map(PoolRow.from_row, read_rows(run.pool(number))))):
        raise UserError(f"The pool of round {number} is empty. Name another --round.")
    solver = dataclasses.replace(run.config, answers=run.recorded_config().answers)
    return _Source(pool, run.calibration(number), solver, run, number)


def _read_kept(folder: Path) -> dict[str, DrawnPair]:
    try:
        rows = read_rows(path) if exists(path := folder / "pairs.jsonl") else ()
        return {row.text("id"): DrawnPair(**row.fields) for row in rows}
    except TypeError:
        raise UserError(f"{path} was not written by calibrate. Name another --output.") from None


def _draw(source: _Source, kept: dict[str, DrawnPair], folder: Path, hosts: Hosts) -> list[DrawnPair]:
    """Adds the draw to `kept`. Earlier draws stay, because their sheets may still come back."""
    flags = source.config.calibration
    drawn = draw_pairs(source.pool, flags.delta_bins, flags.pairs_per_bin, source.config.model.seed)
    drawn = {index: kept.get(pair.id, pair) for index, pair in drawn.items()}
    if lacking := [index for index, pair in drawn.items() if pair.a_assisted is None]:
        for index, answer in _hinted_answers(source, lacking, folder, hosts).items():
            drawn[index] = dataclasses.replace(drawn[index], a_assisted=answer)
    kept |= {pair.id: pair for pair in drawn.values()}
    hosts.write(write_rows, folder / "pairs.jsonl", map(vars, kept.values()))
    return list(drawn.values())


def _hinted_answers(source: _Source, rows: Sequence[int], folder: Path, hosts: Hosts) -> Mapping[int, str]:
    """By the Solver as that round began, with the random numbers that the run would have used."""
    config, run = source.config, source.run
    if not run and "model_name" not in config.given:
        raise UserError(
            f"{counted(len(rows), 'drawn row')} of the pool lack a hinted answer. Name the pool's run in --tag "
            "instead of --input, or its Solver in --model_name."
        )
    bench = Workbench(config, hosts, run)
    if run:
        run.check_inputs(bench.identity())
    proposals = {index: Proposal(source.pool[index].question, source.pool[index].hint) for index in rows}
    if not all(fits(each.hinted_question, bench.chat, config) for each in proposals.values()):
        limit = config.model.max_prompt_tokens
        raise UserError(f"A question with its hint is longer than --max_prompt_tokens={limit}. Raise the flag.")
    adapter = run.checkpoint(Stage(source.round - 1, "solver")) if run and source.round > 1 else None
    unfinished = folder / "unfinished" / digest(bench.identity())[:12]
    with bench.answering("calibrate", config.answers.solver_max_tokens, unfinished, adapter) as policy:
        table = Table(policy, bench.chat, config, (), source.round)
        requests = (
            table.ask_solver(each, "pool/a_assisted", index, with_hint=True) for index, each in proposals.items()
        )
        samples = sample_all(policy, requests)
    return {index: bench.chat.answer_text(sample.token_ids) for index, sample in zip(rows, samples, strict=True)}


def _write_sheet(path: Path, source: _Source, kept: dict[str, DrawnPair], folder: Path, hosts: Hosts) -> Result:
    check_writable(path)
    if hosts.read(exists, path):
        raise UserError(
            f"--sheet={path} is there already, and may hold labels. Name a new file, or read it with --labels."
        )
    pairs = _draw(source, kept, folder, hosts)
    hosts.write(write_text, path, render_sheet(pairs))
    return Result(
        {"sheet": str(path), "pairs": len(pairs), "output": str(folder)},
        f"Wrote {counted(len(pairs), 'pair')} to {path}. Under {', '.join(CRITERIA)}, write which answer is better: "
        f"A, B or tie.\nThen give it back in --labels. The key to it is in {folder}",
    )


def _ask_judge(source: _Source, kept: dict[str, DrawnPair], folder: Path, hosts: Hosts) -> tuple[Labels, str]:
    config = source.config
    name = config.judge.judge_model or config.judge.alpaca_judge_model
    if _is_the_solver(name, source):
        raise UserError(f"The judge {name} is the Solver's own model, and would favour its habits. Name another.")
    judge = prepare_judge(config, hosts)
    assert judge
    pairs = _draw(source, kept, folder, hosts)
    labels = judged_labels(pairs, Court(judge, folder / "judge_replies.jsonl", hosts))
    if not any(labels.values()):
        raise UserError(
            f"None of the judge's verdicts could be read; see {folder / 'judge_replies.jsonl'}. Name another."
        )
    if unreadable := sum(len(pairs) - len(by_pair) for by_pair in labels.values()):
        say(f"Note: {counted(unreadable, 'comparison')} could not be read in both orders, and are left out.")
    return labels, f"model-labelled, by {name}"


def _is_the_solver(judge: str, source: _Source) -> bool:
    config = source.config
    if source.run and config.judge.judge_model:
        return Pretrained.open(judge).revision == source.run.manifest()["model"]["revision"]
    return (source.run is not None or "model_name" in config.given) and judge == config.model.model_name
