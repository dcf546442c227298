"""Notes on flags that were typed and have no effect. Flag files get none, since one file serves every command."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from gzero_jax.config import BENCHMARKS, HINT_FLAGS, Config
from gzero_jax.errors import UserError
from gzero_jax.io.files import as_path, exists
from gzero_jax.io.progress import say

_NAME_ITS_FOLDER = "to use a run's Solver, give the run's folder in --model_name"
_FOR_NUMPY_TOO = {"backend", "dtype", "quantize"}
_NO_ROWS = "it makes its own rows. `gzero dpo` trains on a file of pairs, and `gzero filter` reads a pool"
# What people most likely want, when they give one of these flags to a command that has no use for it.
_ADVICE = {
    **{(name, flag): _NAME_ITS_FOLDER for name in ("sample", "score", "chat") for flag in ("tag", "storage_path")},
    **{(name, "input"): _NO_ROWS for name in ("learn", "run", "sweep")},
    **{(name, "output"): "a run is written to --storage_path and --tag" for name in ("learn", "run", "dpo", "sweep")},
    **{(name, "lora_targets"): "it counts every matrix, which is the most there can be" for name in ("plan", "cost")},
    ("eval", "input"): "your own test goes in --eval_tasks, and answers to grade in --responses",
    ("export", "dtype"): "a merged model's precision is --merge_dtype",
    ("score", "seed"): "scoring draws no random numbers",
}


def note_unread(config: Config, names: Iterable[str], reason: str) -> None:
    """Notes each typed flag among `names`, which are those of flags or of groups."""
    for name in config.flags(*names):
        if name in config.typed:
            say(f"Note: --{name} is not read, because {reason}.")


def note_unread_by(command: str, config: Config, read_by: Mapping[str, Collection[str]]) -> None:
    """Notes the typed flags that a command never reads, or that its other flags leave idle. Two are refused."""
    hosted = config.flags("hosted")
    for flag, value in hosted.items():
        if value or flag in config.typed:
            say(f"Note: --{flag} belongs to the authors' hosted code, and is ignored.")
    if (
        command in ("learn", "run")
        and any(config.flags("sweep").values())
        and config.typed.isdisjoint(config.flags("sweep"))
    ):
        say(f"Note: these flags describe a sweep, and `{command}` plays only one run. `gzero sweep` plays them all.")
    idle = {flag: reason for flags, reason in _idle_flags(command, config) for flag in flags}
    for flag in sorted(config.typed - hosted.keys()):
        places_traces = config.engine.profile and flag in ("storage_path", "tag")
        if (command, flag) in _ADVICE and not places_traces:
            advice = f"`{command}` does not read --{flag}: {_ADVICE[command, flag]}."
            if flag == "input" or (flag == "tag" and _passes_over_a_run(config)):
                raise UserError(advice)  # The result would be of other rows, or another model, than the user meant.
            say(f"Note: {advice}")
        elif flag not in read_by[command]:
            readers = ", ".join(other for other, flags in read_by.items() if flag in flags)
            say(f"Note: `{command}` does not read --{flag}. It is for {readers}.")
        elif flag in idle:
            note_unread(config, [flag], idle[flag])


def _passes_over_a_run(config: Config) -> bool:
    """Whether `--tag` names a run, while the model's flags name nothing that was trained."""
    is_trained = config.model.adapter or exists(as_path(config.model.model_name) / "run.json")
    return not is_trained and exists(config.run.folder / "run.json")


def _idle_flags(command: str, config: Config) -> Iterator[tuple[Collection[str], str]]:
    """The flags that other flags take out of play, with the reason."""
    tasks = set(config.eval.eval_tasks)
    if command != "calibrate" and tasks.isdisjoint(BENCHMARKS):
        yield ("aime_samples", "aime_temperature", "eval_data"), "--eval_tasks names no benchmark"
    if command == "calibrate" or tasks.issubset(BENCHMARKS):
        yield ("judge_rubric",), "it is only for your own files in --eval_tasks"
    if command != "calibrate" and not tasks:
        yield config.flags("eval", "judge").keys() - {"eval_tasks"}, "--eval_tasks is empty"
    if not config.judge.judge_url:
        yield ("alpaca_judge_model", "eval_concurrency", "judge_timeout"), "there is no --judge_url"
    if config.calibration.sheet or config.calibration.labels:
        yield config.flags("judge"), "people fill in the sheet"
    if not config.grpo.run_phase1:
        yield config.flags("grpo").keys() - {"run_phase1", "bleu_distance_threshold"}, "--run_phase1 is false"
    if command != "dpo":
        unused = "dpo" if config.rounds.objective == "distill" else "distill"
        yield config.flags(unused), f"--objective is {config.rounds.objective}"
    if config.rounds.objective == "distill" and not config.rollouts.documents_as_hints:
        yield ("reading_share", "replay_weight"), "the hints are not passages of --documents"
    if not any(config.flags(*HINT_FLAGS).values()):
        yield ("check_teacher",), "there is neither --hint_file nor --documents_as_hints"
    if command == "sweep" and config.sweep.sweep_windows:
        yield ("pct_low", "pct_high", "family_windows"), "--sweep_windows gives the windows"
    if command == "sweep" and config.sweep.sweep_controls:
        yield ("control",), "--sweep_controls gives the controls"
    if command == "dpo" and config.model.adapter:
        yield ("lora_alpha", "lora_targets", "lora_layer_share"), "the Solver keeps those of --adapter"
    if config.engine.backend == "numpy":
        yield config.flags("engine", "lora_rank").keys() - _FOR_NUMPY_TOO, "--backend=numpy has no use for it"
