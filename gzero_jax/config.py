"""Every flag, grouped by the part of the program that reads it."""

import dataclasses
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from gzero_jax.accelerators import accelerator_named
from gzero_jax.errors import UserError
from gzero_jax.files import as_path
from gzero_jax.flags.declare import check_ranges, flag

RENDERERS = ("auto", "qwen3", "qwen3_instruct", "qwen3_disable_thinking", "llama3", "llama3_instruct", "role_colon")
EVAL_TASKS = ("aime24", "aime25", "ifeval", "alpaca")
FAMILIES = ("writing", "explanation", "advice", "code", "maths", "other")
JUDGE_KEY_VARIABLES = ("G_ZERO_JUDGE_KEY", "OPENAI_API_KEY")


def parse_window(text: str, flag_name: str) -> tuple[float, float]:
    match = re.fullmatch(r"(\d{1,3}(?:\.\d{1,6})?)-(\d{1,3}(?:\.\d{1,6})?)", text, re.ASCII)
    if not match or not float(match[1]) <= float(match[2]) <= 100:
        raise UserError(f"{flag_name}: a window is two percentiles, the lower first, as in 0-50; not {text!r}.")
    return float(match[1]), float(match[2])


def parse_family_windows(entries: Iterable[str], flag_name: str) -> dict[str, tuple[float, float]]:
    windows = {}
    for family, _, window in (entry.partition(":") for entry in entries):
        if family not in FAMILIES:
            raise UserError(
                f"{flag_name}: write family:window, as in code:0-25, for {', '.join(FAMILIES)}; not {family!r}."
            )
        windows[family] = parse_window(window, flag_name)
    return windows


@dataclass(frozen=True)
class ModelConfig:
    """Model"""

    model_name: str = flag(
        "Qwen/Qwen3-8B-Base", "A Hugging Face hub id, or a folder (local or gs://) with safetensors weights."
    )
    adapter: str = flag("", "A PEFT LoRA folder that the Solver starts from.")
    renderer_name: str = flag("auto", "The chat format; auto reads it off the tokenizer.", choices=RENDERERS)
    max_prompt_tokens: int = flag(2048, "The longest prompt, with its hint and chat format.", at_least=1)
    seed: int = flag(0, "Every random choice derives from this.", at_least=0)


@dataclass(frozen=True)
class EngineConfig:
    """Engine"""

    backend: str = flag("jax", "numpy samples and scores without JAX, and cannot train.", choices=("jax", "numpy"))
    dtype: str = flag(
        "auto",
        "Precision of the base weights; auto is bfloat16 where the hardware multiplies it natively.",
        choices=("auto", "float32", "bfloat16"),
    )
    mesh: str = flag("", "Devices on each axis, as in data=1,fsdp=2,tensor=4. Chosen for you when empty.")
    decode_slots: int = flag(0, "Sequences decoded at once, over all devices. Chosen for you when 0.", at_least=0)
    cache_tokens: int = flag(0, "Tokens that the KV cache holds, over all devices. Chosen for you when 0.", at_least=0)
    micro_batch_tokens: int = flag(
        0, "Length of the shortest packed row in scoring and training. Chosen for you when 0.", at_least=0
    )
    packed_attention: str = flag(
        "auto",
        "The kernel for prefill, scoring and training; auto takes the fastest that proves right at start-up.",
        choices=("auto", "xla", "splash", "cudnn"),
    )
    paged_attention: str = flag(
        "auto", "The kernel for decoding, chosen likewise.", choices=("auto", "xla", "mosaic", "triton")
    )
    emulate: str = flag("", "On the CPU, take the code path of this accelerator, such as v5litepod-8 or h100-1.")
    compilation_cache: str = flag(
        "~/.cache/gzero-jax",
        "Folder (local or gs://) that keeps compiled programs; empty for none. Default: $G_ZERO_CACHE if set.",
    )
    profile: bool = flag(False, "Write JAX traces of each stage's first steps to <storage_path>/<tag>/profile.")

    def __post_init__(self) -> None:
        if self.emulate:
            accelerator_named(self.emulate)
            if self.backend == "numpy":
                raise UserError("--emulate runs an accelerator's JAX programs. Leave out --backend=numpy.")


@dataclass(frozen=True)
class StorageConfig:
    """Run folder"""

    storage_path: str = flag("runs", "The folder (local or gs://) that holds runs. Default: $G_ZERO_STORAGE if set.")
    tag: str = flag("g_zero_demo", "This run's folder inside the storage path; may contain /.")

    def __post_init__(self) -> None:
        tag = PurePath(self.tag)
        if not tag.parts or tag.is_absolute() or ".." in tag.parts or "://" in self.tag or not self.tag.isprintable():
            raise UserError(f"--tag must name a folder inside --storage_path, such as my_run; {self.tag!r} does not.")
        if "://" in self.storage_path and not self.storage_path.startswith("gs://"):
            raise UserError(f"--storage_path must be a local folder or start with gs://, not {self.storage_path!r}.")

    @property
    def folder(self) -> Path:
        return as_path(self.storage_path) / self.tag


@dataclass(frozen=True)
class ResumeConfig:
    """Resuming"""

    redo: bool = flag(False, "Let changed flags discard finished training, or a finished pool.")
    deterministic: bool = flag(
        False, "Sample in fixed units, so that a resumed run equals an unbroken one bit for bit."
    )
    save_seconds: float = flag(20.0, "How often an unfinished stage saves its work.", at_least=0)


@dataclass(frozen=True)
class BudgetConfig:
    """Budget"""

    max_hours: float = flag(0.0, "Save and stop once the run has used this long, over all starts; 0 never.", at_least=0)
    max_cost: float = flag(0.0, "The same, in US dollars.", at_least=0)


@dataclass(frozen=True)
class PricesConfig:
    """Prices"""

    prices: str = flag("", "A TOML file whose values replace the shipped prices, specifications and assumptions.")
    price_per_hour: float = flag(
        0.0, "US dollars for all of the machine that runs, or ran. At 0, its chips' listed price.", at_least=0
    )


@dataclass(frozen=True)
class CostConfig:
    """Estimates"""

    from_flags: bool = flag(False, "Price the flags, even if their run has a ledger.")
    pilot: str = flag(
        "", "Another run or a check, by tag or folder, whose ledger calibrates the estimate for its hardware."
    )


@dataclass(frozen=True)
class ReportConfig:
    """Report"""

    compare: tuple[str, ...] = flag((), "Other runs to show beside this one: tags, or folders.")


@dataclass(frozen=True)
class HostsConfig:
    """Many hosts (found by themselves on a TPU slice)"""

    num_processes: int = flag(
        0, "Processes that run this command. Alone, it asks Slurm or MPI for the rest.", at_least=0
    )
    process_id: int = flag(-1, "This process's rank, from 0.", at_least=-1)
    coordinator_address: str = flag("", "host:port of process 0.")

    def __post_init__(self) -> None:
        address, told = self.coordinator_address, self.process_id >= 0
        if address and not re.fullmatch(r".+:\d{1,5}", address):
            raise UserError(f"--coordinator_address must look like host:port, not {address!r}.")
        if (address or told) and not (self.num_processes == 1 or (address and self.num_processes)):
            raise UserError("--coordinator_address, --num_processes and --process_id go together.")
        if self.process_id >= self.num_processes:
            raise UserError(f"--process_id={self.process_id} must be below --num_processes={self.num_processes}.")


@dataclass(frozen=True)
class PlanConfig:
    """Planning"""

    accelerator: str = flag(
        "", "A TPU slice, such as v4-32, v5litepod-16 or v5p-8. cost also takes GPUs, as in h100-8."
    )
    estimate: bool = flag(False, "Estimate the memory at once, instead of compiling.")


@dataclass(frozen=True)
class RoundsConfig:
    """Rounds"""

    num_rounds: int = flag(1, "Rounds to run. Raise it to extend a finished run.", at_least=1)


@dataclass(frozen=True)
class LoraConfig:
    """LoRA"""

    lora_rank: int = flag(32, "Rank of a fresh adapter.", at_least=1)
    lora_alpha: float = flag(32.0, "A fresh adapter's update is scaled by alpha / rank.", above=0)


@dataclass(frozen=True)
class AnswerConfig:
    """The Solver's answers"""

    solver_max_tokens: int = flag(8192, "The longest answer.", at_least=1)
    solver_sample_temperature: float = flag(0.7, "Sampling temperature; 0 is greedy.", at_least=0)


@dataclass(frozen=True)
class ProposalConfig:
    """Proposals"""

    challenger_max_tokens: int = flag(8192, "The longest proposal.", at_least=1)
    challenger_prompt_file: str = flag(
        "", "Replaces the Proposer's request: a text file, or a .json list of {role, content} turns."
    )


@dataclass(frozen=True)
class GrpoConfig:
    """Phase 1: GRPO on the Proposer"""

    run_phase1: bool = flag(True, "Train the Proposer. If false, the base model proposes.")
    challenger_steps: int = flag(6, "GRPO steps in a round.", at_least=0)
    challenger_lr: float = flag(4e-5, "Adam's rate.", at_least=0)
    challenger_batch_size: int = flag(8, "Groups in a step.", at_least=1)
    challenger_group_size: int = flag(16, "Proposals in a group.", at_least=2)
    delta_clip_min: float = flag(-5.0, "The lowest δ that a reward counts.")
    hint_length_target_chars: int = flag(200, "Hint length past which the reward falls.", at_least=0)
    hint_length_penalty_lambda: float = flag(0.03, "Reward lost per 100 characters past that length.", at_least=0)
    bleu_distance_threshold: float = flag(0.5, "Clusters merge while 1 - BLEU is below this.", at_least=0, at_most=1)
    shortness_penalty: float = flag(
        0.0, "Reward lost per unit of log(unhinted / hinted answer length), where that is positive.", at_least=0
    )
    novelty_penalty: float = flag(
        0.0, "Reward lost per unit of BLEU with earlier rounds' nearest question.", at_least=0
    )
    copying_penalty: float = flag(
        0.0, "Reward lost per share of the hinted answer's 4-grams that the hint has.", at_least=0
    )


@dataclass(frozen=True)
class PoolConfig:
    """Phase 2: the pool"""

    num_questions: int = flag(2000, "Proposals sampled for the pool.", at_least=1)
    full_pool: bool = flag(False, "Sample a hinted answer for every row, not only for those that DPO will read.")


@dataclass(frozen=True)
class FilterConfig:
    """Phase 2: the filter"""

    pct_low: float = flag(0.0, "Lower percentile of the δ window.", at_least=0, at_most=100)
    pct_high: float = flag(50.0, "Upper percentile of the δ window.", at_least=0, at_most=100)
    chosen_min_chars: int = flag(100, "Drop a shorter chosen answer.", at_least=0)
    chosen_max_chars: int = flag(10000, "Drop a longer chosen answer.", at_least=1)
    chosen_rejected_ratio_max: float = flag(2.5, "Drop a pair with a higher chosen / rejected length ratio.", above=0)
    chosen_repetition_zlib_threshold: float = flag(
        0.15, "Drop a chosen answer that zlib shrinks below this share.", at_least=0, at_most=1
    )
    chosen_prompt_prefix_overlap: int = flag(
        30, "Drop a chosen answer that starts with this many characters of the question; 0 never does.", at_least=0
    )
    chosen_role_marker_prefixes: tuple[str, ...] = flag(
        ("Assistant:", "AI:", "Bot:", "User:", "Human:"), "Drop a chosen answer that starts with one of these."
    )
    length_floor_percentile: float = flag(
        0.0,
        "This percentile of the base model's answer lengths replaces --chosen_min_chars; 0 never.",
        at_least=0,
        at_most=100,
    )
    per_family: bool = flag(False, "Take the δ window's percentiles within each task family.")
    family_windows: tuple[str, ...] = flag((), "Families with a window of their own, as in code:0-25,maths:50-100.")
    max_maths_share: float = flag(1.0, "The most that maths may be of the pairs.", at_least=0, at_most=1)

    def __post_init__(self) -> None:
        parse_family_windows(self.family_windows, "--family_windows")
        for low, high in (("pct_low", "pct_high"), ("chosen_min_chars", "chosen_max_chars")):
            if getattr(self, low) > getattr(self, high):
                raise UserError(f"--{low}={getattr(self, low):g} must not be above --{high}={getattr(self, high):g}.")


@dataclass(frozen=True)
class DpoConfig:
    """Phase 3: DPO on the Solver"""

    dpo_beta: float = flag(2.0, "Scale of the length-normalised margin.", above=0)
    dpo_lr: float = flag(1e-5, "Adam's first rate; it falls linearly.", at_least=0)
    dpo_batch_size: int = flag(8, "Pairs in a step.", at_least=1)
    dpo_max_steps: int = flag(50, "The most steps in a round; 0 lifts the cap.", at_least=0)
    dpo_num_epochs: int = flag(1, "The most passes over the pairs.", at_least=1)
    dpo_nll_weight: float = flag(
        0.0, "Weight of the chosen answer's mean negative log-likelihood in the loss.", at_least=0
    )
    dpo_weight_decay: float = flag(0.0, "Each step shrinks LoRA's B by exp(-rate * this).", at_least=0)
    dpo_freeze_a: bool = flag(False, "Train only LoRA's B, so that later rounds take no larger steps than the first.")


@dataclass(frozen=True)
class WatchConfig:
    """The watch"""

    watch_prompts: int = flag(
        32, "Fixed prompts that the Solver is probed on after each round.", at_least=0, at_most=32
    )
    stop_on_warning: bool = flag(False, "End the run after a round with a warning.")


@dataclass(frozen=True)
class SweepConfig:
    """Sweep"""

    sweep_windows: tuple[str, ...] = flag((), "δ windows, each with any families' own, as in 0-50,50-100+code:0-25.")
    sweep_pool_sizes: tuple[str, ...] = flag((), "Counts of proposals, up to --num_questions.")
    sweep_seeds: tuple[str, ...] = flag((), "Seeds for the order of the pool and the Solver's first adapter.")

    def __post_init__(self) -> None:
        for common, *by_family in (window.split("+") for window in self.sweep_windows):
            parse_window(common, "--sweep_windows")
            parse_family_windows(by_family, "--sweep_windows")
        for name, lowest in (("sweep_pool_sizes", 1), ("sweep_seeds", 0)):
            for number in getattr(self, name):
                if not re.fullmatch(r"[0-9]{1,18}", number) or int(number) < lowest:
                    raise UserError(f"--{name} must be whole numbers from {lowest} up, not {number!r}.")


@dataclass(frozen=True)
class CalibrationConfig:
    """Calibration"""

    delta_bins: int = flag(3, "Bins of δ, each with the same share of the pool.", at_least=1, at_most=100)
    pairs_per_bin: int = flag(100, "Pairs drawn from each.", at_least=1)
    sheet: str = flag("", "In place of a judge: the blind CSV sheet to write, for people to fill in.")
    labels: str = flag("", "A sheet that has been filled in.")


@dataclass(frozen=True)
class EvalConfig:
    """Evaluation"""

    eval_tasks: tuple[str, ...] = flag(
        EVAL_TASKS, "Benchmarks, and your own files of {prompt, answer}; empty for none."
    )
    eval_data: str = flag("", "A file or folder with the benchmarks' data, in place of the hub.")
    eval_limit: int = flag(0, "Take a fixed subset of this many problems from each task; 0 takes all.", at_least=0)
    eval_max_tokens: int = flag(16384, "The longest answer; AlpacaEval stops at 8,192.", at_least=1)
    aime_samples: int = flag(32, "Answers to each AIME problem.", at_least=1)
    aime_temperature: float = flag(0.7, "Sampling temperature on AIME.", at_least=0)

    def __post_init__(self) -> None:
        for task in self.eval_tasks:
            if task not in EVAL_TASKS and not PurePath(task).suffix:
                raise UserError(f"--eval_tasks must be one of {', '.join(EVAL_TASKS)}, or a file; not {task!r}.")


@dataclass(frozen=True)
class JudgeConfig:
    """The judge"""

    judge_url: str = flag("", "An OpenAI-compatible endpoint. Its key is $G_ZERO_JUDGE_KEY, or else $OPENAI_API_KEY.")
    alpaca_judge_model: str = flag("Qwen/Qwen3-235B-A22B-Instruct-2507", "The model to ask that endpoint for.")
    eval_concurrency: int = flag(32, "Calls to it at once.", at_least=1)
    judge_timeout: float = flag(120.0, "Seconds to wait for one of its replies.", above=0)
    judge_model: str = flag("", "In place of an endpoint: a hub id or folder, run on this engine.")

    def __post_init__(self) -> None:
        if self.judge_url and self.judge_model:
            raise UserError("Set --judge_url or --judge_model, not both. An endpoint's model is --alpaca_judge_model.")
        if self.judge_url and not re.fullmatch(r"https?://[^/@?#\s]+(/[^?#\s]*)?", self.judge_url):
            raise UserError("--judge_url must look like https://host/v1. Keep its key in $G_ZERO_JUDGE_KEY.")


@dataclass(frozen=True)
class GradingConfig:
    """Grading without a model"""

    responses: str = flag("", "Rows of {prompt, response} to grade.")


@dataclass(frozen=True)
class ChoiceConfig:
    """Which round"""

    round: int = flag(
        0, "A finished round of the run; 0 is the last, or the last good one of a run that stopped itself.", at_least=0
    )


@dataclass(frozen=True)
class ExportConfig:
    """Export"""

    merge: bool = flag(False, "Write a whole model instead of an adapter. In float32, unless --dtype=bfloat16.")


@dataclass(frozen=True)
class HostedConfig:
    """Flags of the hosted reference (accepted and ignored)"""

    base_url: str = flag("", "The hosted service's address.")
    alpaca_judge_renderer: str = flag("", "The hosted judge's chat format.")


@dataclass(frozen=True)
class InputConfig:
    """Input"""

    input: str = flag("", "The rows to read: JSON Lines, a JSON array, CSV or TSV.")


@dataclass(frozen=True)
class OutputConfig:
    """Output"""

    output: str = flag(
        "", "The JSON Lines file to write; for eval, export and calibrate a folder, and for report the page."
    )


@dataclass(frozen=True)
class PrintConfig:
    """Printing"""

    json: bool = flag(False, "Print the result as one JSON object.")


@dataclass(frozen=True)
class Config:
    model: ModelConfig = ModelConfig()
    engine: EngineConfig = EngineConfig()
    hosts: HostsConfig = HostsConfig()
    plan: PlanConfig = PlanConfig()
    storage: StorageConfig = StorageConfig()
    resume: ResumeConfig = ResumeConfig()
    budget: BudgetConfig = BudgetConfig()
    prices: PricesConfig = PricesConfig()
    cost: CostConfig = CostConfig()
    report: ReportConfig = ReportConfig()
    rounds: RoundsConfig = RoundsConfig()
    lora: LoraConfig = LoraConfig()
    answers: AnswerConfig = AnswerConfig()
    proposals: ProposalConfig = ProposalConfig()
    grpo: GrpoConfig = GrpoConfig()
    pool: PoolConfig = PoolConfig()
    filter: FilterConfig = FilterConfig()
    dpo: DpoConfig = DpoConfig()
    watch: WatchConfig = WatchConfig()
    sweep: SweepConfig = SweepConfig()
    calibration: CalibrationConfig = CalibrationConfig()
    eval: EvalConfig = EvalConfig()
    judge: JudgeConfig = JudgeConfig()
    grading: GradingConfig = GradingConfig()
    choice: ChoiceConfig = ChoiceConfig()
    export: ExportConfig = ExportConfig()
    hosted: HostedConfig = HostedConfig()
    source: InputConfig = InputConfig()
    sink: OutputConfig = OutputConfig()
    printing: PrintConfig = PrintConfig()
    given: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)
    """The flags that the user named, even at their default."""

    def __post_init__(self) -> None:
        for group in self.groups().values():
            check_ranges(group)

    def groups(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.compare}

    def flags(self) -> dict[str, Any]:
        return {name: value for group in self.groups().values() for name, value in vars(group).items()}

    def with_flags(self, **values: Any) -> "Config":
        """A copy with some flags changed, each named as on the command line."""
        groups = {
            name: dataclasses.replace(group, **{key: values.pop(key) for key in vars(group) if key in values})
            for name, group in self.groups().items()
        }
        if values:
            raise TypeError(f"no such flags: {', '.join(values)}")
        return dataclasses.replace(self, **groups)
