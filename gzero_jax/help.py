"""What `--help` prints: for each command, two examples and the flags that most people need."""

from typing import NamedTuple

from gzero_jax.commands import COMMANDS
from gzero_jax.config import Config
from gzero_jax.config.learning import with_defaults_for
from gzero_jax.flags.describe import as_help, as_short_help

_MODEL = "--model_name=HuggingFaceTB/SmolLM2-360M-Instruct"
_LARGE = "--model_name=Qwen/Qwen3-8B-Base"


class _Page(NamedTuple):
    examples: tuple[str, str]
    flags: str


_PAGES = {
    "learn": _Page(
        (
            f"{_MODEL} --documents=notes/ --tag=notes",
            f"{_MODEL} --hint_file=style.md --questions=tickets.txt --tag=style",
        ),
        "model_name documents hint_file questions eval_tasks eval_match tag storage_path max_hours redo",
    ),
    "run": _Page(
        ("--flagfile=configs/quickstart.flags", "--flagfile=configs/qwen3_8b_base.flags --tag=paper --max_cost=20"),
        "model_name num_rounds num_questions questions eval_tasks tag storage_path seeds max_hours max_cost redo",
    ),
    "sample": _Page(
        (
            f"{_MODEL} --input=prompts.jsonl --output=answers.jsonl",
            "--model_name=runs/notes --input=prompts.jsonl --output=answers.jsonl --solver_sample_temperature=0",
        ),
        "model_name adapter input output solver_max_tokens solver_sample_temperature system_prompt seed",
    ),
    "score": _Page(
        (
            f"{_MODEL} --input=triples.jsonl --output=scored.jsonl",
            "--model_name=runs/notes --input=triples.jsonl --output=scored.jsonl",
        ),
        "model_name adapter input output dtype",
    ),
    "chat": _Page(
        (_MODEL, "--model_name=runs/notes --show_base"),
        "model_name adapter show_base system_prompt solver_max_tokens solver_sample_temperature",
    ),
    "status": _Page(("--tag=notes", "--storage_path=gs://BUCKET/runs --tag=paper --json"), "tag storage_path json"),
    "filter": _Page(
        (
            "--input=raw_pool.jsonl --output=pairs.jsonl",
            "--input=raw_pool.jsonl --output=pairs.jsonl --pct_low=50 --pct_high=100",
        ),
        "input output pct_low pct_high chosen_min_chars chosen_max_chars plugin",
    ),
    "dpo": _Page(
        (f"{_MODEL} --input=pairs.jsonl --tag=pairs", f"{_MODEL} --input=pairs.jsonl --tag=faster --dpo_lr=1e-4"),
        "model_name adapter input tag storage_path dpo_lr dpo_beta dpo_batch_size dpo_num_epochs",
    ),
    "eval": _Page(
        ("--tag=notes --eval_tasks=my_test.jsonl", f"{_MODEL} --eval_tasks=ifeval --eval_max_tokens=512"),
        "tag model_name eval_tasks eval_match eval_max_tokens eval_limit responses judge_url round",
    ),
    "export": _Page(
        ("--tag=notes --output=adapter", "--tag=notes --output=model --merge"),
        "tag storage_path output merge merge_dtype round",
    ),
    "check": _Page((_MODEL, f"{_LARGE} --quantize=int8"), "model_name dtype quantize mesh emulate"),
    "plan": _Page(
        (f"{_LARGE} --accelerator=v5litepod-16", "--flagfile=configs/qwen3_8b_base.flags --accelerator=h100-1"),
        "model_name accelerator estimate num_rounds eval_tasks quantize mesh",
    ),
    "cost": _Page(
        ("--flagfile=configs/qwen3_8b_base.flags", "--tag=notes"),
        "model_name tag from_flags accelerator num_rounds eval_tasks price_per_hour",
    ),
    "report": _Page(("--tag=notes", "--tag=notes --compare=placebo"), "tag storage_path compare output"),
    "compare": _Page(
        ("--tag=notes --compare=placebo", "--tag=paper --compare=placebo --round=1"), "tag compare storage_path round"
    ),
    "sweep": _Page(
        (
            "--flagfile=configs/quickstart.flags --tag=windows --sweep_windows=0-50,50-100",
            "--flagfile=configs/quickstart.flags --tag=placebo --sweep_controls=no_hint --sweep_seeds=0,1,2",
        ),
        "model_name tag sweep_windows sweep_pool_sizes sweep_seeds sweep_controls eval_tasks",
    ),
    "calibrate": _Page(
        ("--tag=paper --sheet=sheet.csv", "--tag=paper --labels=sheet.csv"),
        "tag input sheet labels judge_url judge_model pairs_per_bin",
    ),
}


def overview() -> str:
    commands = "\n".join(f"  {name:<11}{command.summary}" for name, command in COMMANDS.items())
    return (
        f"{_usage('[COMMAND]')}\n\nCommands:\n{commands}\n\n`gzero COMMAND --help` has examples and flags. To start:\n"
        f"  gzero learn {_PAGES['learn'].examples[0]}"
    )


def help_for(name: str, is_full: bool) -> str:
    command, page = COMMANDS[name], _PAGES[name]
    examples = "\n".join(f"  gzero {name} {each}" for each in page.examples)
    head = f"{_usage(name)}\n\n{command.summary}\n\nExamples:\n{examples}\n"
    defaults = _defaults_of(name)
    if is_full:
        return head + as_help(command.flags, defaults)
    flags = as_short_help(page.flags.split(), defaults)
    return f"{head}\nFlags:\n{flags}\n\n`gzero {name} --helpfull` lists every flag."


def _usage(name: str) -> str:
    return f"Usage: gzero {name} [--flagfile=FILE] [--flag=value ...]"


def _defaults_of(name: str) -> Config:
    """Those of `learn` are shown as they are for documents."""
    if name != "learn":
        return Config()
    return with_defaults_for(name, Config().with_flags(documents="any")).with_flags(
        documents="", documents_as_hints=False
    )
