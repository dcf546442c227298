import pytest

from gzero_jax.errors import UserError
from gzero_jax.flags.parse import parse

# Each flag of the reference: its default, then another value as typed and as read.
REFERENCE_FLAGS = {
    "tag": ("g_zero_demo", "a/b", "a/b"),
    "storage_path": ("runs", "my runs", "my runs"),
    "model_name": ("Qwen/Qwen3-8B-Base", "org/model", "org/model"),
    "renderer_name": ("auto", "llama3_instruct", "llama3_instruct"),
    "lora_rank": (32, "8", 8),
    "num_rounds": (1, "3", 3),
    "run_phase1": (True, "false", False),
    "challenger_steps": (6, "0", 0),
    "challenger_lr": (4e-5, "1e-4", 1e-4),
    "challenger_batch_size": (8, "1", 1),
    "challenger_group_size": (16, "2", 2),
    "challenger_max_tokens": (8192, "64", 64),
    "solver_max_tokens": (8192, "64", 64),
    "solver_sample_temperature": (0.7, "0", 0),
    "delta_clip_min": (-5, "-2.5", -2.5),
    "hint_length_target_chars": (200, "50", 50),
    "hint_length_penalty_lambda": (0.03, "0", 0),
    "bleu_distance_threshold": (0.5, "1", 1),
    "num_questions": (2000, "500", 500),
    "pct_low": (0, "20", 20),
    "pct_high": (50, "100", 100),
    "chosen_min_chars": (100, "0", 0),
    "chosen_max_chars": (10000, "100", 100),
    "chosen_rejected_ratio_max": (2.5, "1.5", 1.5),
    "chosen_repetition_zlib_threshold": (0.15, "0.2", 0.2),
    "chosen_prompt_prefix_overlap": (30, "10", 10),
    "chosen_role_marker_prefixes": (("Assistant:", "AI:", "Bot:", "User:", "Human:"), "Q:, A:", ("Q:", "A:")),
    "dpo_beta": (2.0, "0.1", 0.1),
    "dpo_lr": (1e-5, "5e-6", 5e-6),
    "dpo_batch_size": (8, "4", 4),
    "dpo_max_steps": (50, "0", 0),
    "dpo_num_epochs": (1, "2", 2),
    "eval_tasks": (("aime24", "aime25", "ifeval", "alpaca"), "", ()),
    "eval_max_tokens": (16384, "64", 64),
    "eval_concurrency": (32, "4", 4),
    "aime_temperature": (0.7, "0.6", 0.6),
    "alpaca_judge_model": ("", "judge", "judge"),  # The reference's default is no longer served.
    "base_url": ("", "hosted", "hosted"),
    "alpaca_judge_renderer": ("", "qwen3", "qwen3"),
}


def read(*arguments):
    config, words = parse(arguments)
    assert not words
    return config.flags()


@pytest.mark.parametrize("name", REFERENCE_FLAGS)
def test_a_flag_of_the_reference_has_its_default_and_takes_both_spellings(name):
    default, typed, value = REFERENCE_FLAGS[name]
    assert read()[name] == default
    assert read(f"--{name}={typed}") == read(f"--{name}", typed) == read() | {name: value}


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("--run_phase1 False", False),
        ("--run_phase1 0", False),
        ("--norun_phase1", False),
        ("--norun_phase1 --run_phase1", True),
        ("--run_phase1 false --run_phase1 true", True),
    ],
)
def test_a_boolean_takes_the_spellings_of_absl_and_of_the_reference(line, value):
    assert read(*line.split())["run_phase1"] is value


def test_a_command_may_follow_a_bare_boolean():
    config, words = parse(["--json", "filter", "--seed", "3"])
    assert (config.io.json, config.model.seed, words) == (True, 3, ["filter"])


def test_a_later_flag_wins_and_only_the_last_value_is_checked():
    flags = read("--lora_rank=0", "--eval_tasks=aime24", "--lora_rank=4", "--eval_tasks=ifeval")
    assert (flags["lora_rank"], flags["eval_tasks"]) == (4, ("ifeval",))


@pytest.mark.parametrize(
    ("variable", "name"), [("G_ZERO_STORAGE", "storage_path"), ("G_ZERO_CACHE", "compilation_cache")]
)
def test_the_environment_sets_a_default_that_a_flag_overrides(monkeypatch, variable, name):
    monkeypatch.setenv(variable, "there")
    assert (read()[name], read(f"--{name}=here")[name]) == ("there", "here")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--lora_rank=0", "--lora_rank must be at least 1, not '0'"),
        ("--dpo_beta=0", "--dpo_beta must be above 0"),
        ("--pct_high=100.5", "--pct_high must be at least 0 and at most 100"),
        ("--pct_low=60", "--pct_low=60 must not be above --pct_high=50"),
        ("--chosen_max_chars=99", "--chosen_min_chars=100 must not be above --chosen_max_chars=99"),
        ("--challenger_group_size=1", "--challenger_group_size must be at least 2"),
        ("--seed=-1", "--seed must be at least 0"),
        ("--dpo_lr=nan", "--dpo_lr must be a finite number"),
        ("--delta_clip_min=-inf", "--delta_clip_min must be a finite number"),
        ("--backend=torch", "--backend must be one of jax, numpy"),
        ("--eval_tasks=ifeval,mmlu", "--eval_tasks must be one of"),
        ("--lora_rank=1.5", "--lora_rank=1.5"),
        ("--run_phase1=maybe", "--run_phase1=maybe"),
        ("--lora_rank", "--lora_rank"),
        ("--tag=", "--tag must name a folder inside"),
        ("--tag=../other", "--tag must name a folder inside"),
        ("--tag=/other", "--tag must name a folder inside"),
        ("--storage_path=s3://bucket", "--storage_path must be a local folder or start with gs://"),
        ("--tag=gs://bucket/other", "--tag must name a folder inside"),
        ("--process_id=1", "go together"),
        ("--coordinator_address=host", "host:port"),
        ("--judge_url=https://user:key@host/v1", "--judge_url must look like"),
        ("--num_round=2", r"no flag --num_round\. Did you mean --num_rounds\?"),
        ("--dpo-lr=2", r"Did you mean --dpo_lr\?"),
        ("--xyzzy", "no flag --xyzzy.*--help"),
    ],
)
def test_a_mistake_names_its_flag(argument, message):
    with pytest.raises(UserError, match=message):
        parse([argument])
