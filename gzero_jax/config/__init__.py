"""Every flag, grouped by the part of the program that reads it."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from gzero_jax.config.declare import check_ranges, flag
from gzero_jax.errors import UserError
from gzero_jax.hardware.accelerators import accelerator_named
from gzero_jax.io.files import as_path

RENDERERS = (
    "auto",
    "qwen3",
    "qwen3_instruct",
    "qwen3_disable_thinking",
    "qwen3_5",
    "qwen3_5_disable_thinking",
    "llama3",
    "llama3_instruct",
    "role_colon",
)
PAPER_BENCHMARKS = ("aime24", "aime25", "ifeval", "alpaca")
BENCHMARKS = (*PAPER_BENCHMARKS,)
"""Every benchmark. Each has a module of its name in `evals/benchmarks/`."""
ANSWER_FLAGS = ("solver_max_tokens", "solver_sample_temperature")
HINT_FLAGS = ("hint_file", "documents_as_hints")
ROLLOUT_FLAGS = (
    "challenger_max_tokens",
    "challenger_prompt_file",
    "questions",
    "documents",
    *HINT_FLAGS,
    *ANSWER_FLAGS,
)
VALIDATION_FLAGS = ("keep_if_no_worse", "validation_tasks")
ROUND_FLAGS = ("lora", *ROLLOUT_FLAGS, "grpo", "pool", "filter", "objective", "dpo", "distill", *VALIDATION_FLAGS)
"""The flags that describe a round, by name or by group."""
LORA_TARGETS = (
    *("q_proj", "k_proj", "v_proj", "o_proj"),
    *("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"),
    *("gate_proj", "up_proj", "down_proj", "lm_head"),
)
CONTROLS = ("none", "mismatched_hint", "no_hint", "shuffled_labels")
FAMILIES = ("writing", "explanation", "advice", "code", "maths", "other")
CHECK_MODEL = "Qwen/Qwen3-0.6B-Base"
"""The model that `check` takes if none is named: a quick download, with the same heads as the paper's."""
_INT32 = 2**31 - 1
"""The most for a flag that sizes an array or a list of work."""
_MOST_SEEDS = 100
_PROBE_TOKENS = 256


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


def _check_whole_numbers(flag_name: str, numbers: Iterable[str], lowest: int) -> None:
    for number in numbers:
        if not re.fullmatch(r"[0-9]{1,18}", number) or int(number) < lowest:
            raise UserError(f"--{flag_name} must be whole numbers from {lowest} up, not {number!r}.")


def _check_seeds(flag_name: str, seeds: Sequence[str]) -> None:
    if len(seeds) > _MOST_SEEDS:
        raise UserError(f"--{flag_name} takes at most {_MOST_SEEDS} seeds, not {len(seeds):,}. Each is a whole run.")
    _check_whole_numbers(flag_name, seeds, lowest=0)


@dataclass(frozen=True)
class ModelConfig:
    """Model"""

    model_name: str = flag(
        "Qwen/Qwen3-8B-Base",
        "The base model: a hub id, or a folder (local or gs://) of safetensors. sample, score and chat take a run too.",
    )
    adapter: str = flag("", "A PEFT LoRA folder that the Solver starts from.")
    renderer_name: str = flag(
        "auto", "The chat format. auto is the chat template of the adapter, or else of the model.", choices=RENDERERS
    )
    system_prompt: str = flag("", "The Solver's system prompt, wherever a row brings none of its own.")
    max_prompt_tokens: int = flag(2048, "The most tokens in a prompt, with its hint and chat format.", at_least=1)
    seed: int = flag(0, "The seed from which every random choice derives.", at_least=0)


@dataclass(frozen=True)
class EngineConfig:
    """Engine"""

    backend: str = flag(
        "jax",
        "The library that computes. numpy samples and scores without JAX, and cannot train.",
        choices=("jax", "numpy"),
    )
    dtype: str = flag(
        "auto",
        "The precision of the base weights. auto is bfloat16 where the hardware multiplies it natively.",
        choices=("auto", "float32", "bfloat16"),
    )
    quantize: str = flag(
        "none",
        "int8 keeps the layers' matrices in 8 bits, for sampling, scoring and training alike. It changes the results.",
        choices=("none", "int8"),
    )
    mesh: str = flag(
        "", "The devices on each axis of the mesh, as in data=1,fsdp=2,tensor=4. Chosen for you when empty."
    )
    decode_slots: int = flag(
        0,
        "How many sequences are decoded at once, over all devices. Chosen for you when 0.",
        at_least=0,
        largest_count=_INT32,
    )
    cache_tokens: int = flag(
        0, "How many tokens the KV cache holds, over all devices. Chosen for you when 0.", at_least=0
    )
    draft_tokens: int = flag(
        15,
        "The most draft tokens that a decode step checks for a sequence. They change no sample. 0 turns them off.",
        at_least=0,
        at_most=127,
    )
    micro_batch_tokens: int = flag(
        0,
        "The length of the shortest packed sequence in scoring and training. Chosen for you when 0.",
        at_least=0,
        largest_count=_INT32,
    )
    packed_attention: str = flag(
        "auto",
        "The attention kernel for prefill, scoring and training. auto takes the fastest that proves right at start-up.",
        choices=("auto", "xla", "splash", "cudnn"),
    )
    paged_attention: str = flag(
        "auto",
        "The attention kernel for decoding. auto takes the fastest that proves right at start-up.",
        choices=("auto", "xla", "mosaic", "ragged", "triton"),
    )
    grouped_matmul: str = flag(
        "auto",
        "The kernel for a mixture's experts. auto takes the fastest that proves right at start-up.",
        choices=("auto", "xla", "megablox", "triton"),
    )
    emulate: str = flag("", "On the CPU, take the code path of this accelerator, such as v5litepod-8 or h100-1.")
    compilation_cache: str = flag(
        "~/.cache/gzero-jax",
        "The folder (local or gs://) that keeps compiled programs; empty for none. Default: $G_ZERO_CACHE if set.",
    )
    profile: bool = flag(False, "Write JAX traces of each stage's first steps to <storage_path>/<tag>/profile.")

    def __post_init__(self) -> None:
        if self.emulate:
            accelerator_named(self.emulate)
            if self.backend == "numpy":
                raise UserError("--emulate runs an accelerator's JAX programs. Leave out --backend=numpy.")


@dataclass(frozen=True)
class HostsConfig:
    """Many hosts (found by themselves on a TPU slice)"""

    num_processes: int = flag(
        0,
        "How many processes run this command. Without --process_id, their ranks come from Slurm or MPI.",
        at_least=0,
        largest_count=_INT32,
    )
    process_id: int = flag(-1, "This process's rank among --num_processes, from 0.", at_least=-1)
    coordinator_address: str = flag("", "The host:port at which process 0 waits for the others.")

    def __post_init__(self) -> None:
        address = self.coordinator_address
        told = self.process_id >= 0
        if address and not re.fullmatch(r".+:\d{1,5}", address):
            raise UserError(f"--coordinator_address must look like host:port, not {address!r}.")
        if (address or told) and not (self.num_processes == 1 or (address and self.num_processes)):
            raise UserError("--coordinator_address, --num_processes and --process_id go together.")
        if self.process_id >= self.num_processes:
            raise UserError(f"--process_id={self.process_id} must be below --num_processes={self.num_processes}.")


@dataclass(frozen=True)
class RunConfig:
    """The run: its folder, resuming and its budget"""

    storage_path: str = flag(
        "runs", "The folder (local or gs://) that holds runs. $G_ZERO_STORAGE replaces its default."
    )
    tag: str = flag("g_zero_demo", "The run's name, which is its folder inside --storage_path. It may contain /.")
    redo: bool = flag(False, "Allow changed flags to discard training or a pool, finished or not.")
    deterministic: bool = flag(
        False, "Sample in fixed chunks, so that a resumed run equals an unbroken one bit for bit. It is slower."
    )
    save_seconds: float = flag(20.0, "The seconds between two saves of an unfinished stage.", at_least=0)
    max_hours: float = flag(
        0.0,
        "Save and stop once the run has used this many hours, over all of its starts. 0 means no limit.",
        at_least=0,
    )
    max_cost: float = flag(
        0.0, "Save and stop once the run has cost this many US dollars. 0 means no limit.", at_least=0
    )
    wandb_project: str = flag("", "The project to log metrics and pairs to. It needs the extra `wandb`.")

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
class RoundsConfig:
    """Rounds, and the checks after each"""

    num_rounds: int = flag(1, "How many rounds to run. Raise it to extend a finished run.", at_least=1)
    objective: str = flag(
        "dpo",
        "What trains the Solver. dpo has it prefer its hinted answers, and distill has it match its hinted "
        "distribution. learn takes distill.",
        choices=("dpo", "distill"),
    )
    check_teacher: bool = flag(
        True, "Stop before training if the guide or the documents do not help the base model, even in its prompt."
    )
    seeds: tuple[str, ...] = flag(
        (), "Do one whole run for each of these seeds, side by side on one loaded model, in <tag>/seed_<seed>."
    )
    fill_tails: bool = flag(
        True,
        "Sample a Solver's evaluation and probes in the slots that the next round leaves idle.",
    )
    watch_prompts: int = flag(
        32,
        "How many fixed prompts the Solver is probed on after each round, to detect a collapse.",
        at_least=0,
        at_most=32,
    )
    stop_on_warning: bool = flag(False, "End the run after a round whose probes show a collapse, or a sign of one.")
    keep_if_no_worse: bool = flag(
        False, "Undo a round's training if the Solver got worse on held-out prompts: in repetition, length or score."
    )
    validation_tasks: tuple[str, ...] = flag(
        (), "Your own tests whose mean score must not fall for a round to be kept. They must not be in --eval_tasks."
    )

    def __post_init__(self) -> None:
        _check_seeds("seeds", self.seeds)
        if len(set(map(int, self.seeds))) < len(self.seeds):
            raise UserError(f"--seeds names a seed twice: {','.join(self.seeds)}.")
        if self.validation_tasks and not self.keep_if_no_worse:
            raise UserError("--validation_tasks decide whether a round is kept. Add --keep_if_no_worse.")
        if named := next((task for task in self.validation_tasks if not PurePath(task).suffix), None):
            raise UserError(f"--validation_tasks must be files of your own, not {named!r}.")


@dataclass(frozen=True)
class LoraConfig:
    """LoRA"""

    lora_rank: int = flag(32, "The rank of a new LoRA adapter.", at_least=1, largest_count=_INT32)
    lora_alpha: float = flag(32.0, "A new LoRA adapter's update is scaled by this over --lora_rank.", above=0)
    lora_targets: tuple[str, ...] = flag(
        tuple(name for name in LORA_TARGETS if name != "lm_head"),
        "The matrices that a new adapter changes, if the model has them. The paper's flag files add lm_head.",
        choices=LORA_TARGETS,
    )
    lora_layer_share: float = flag(
        1.0, "The share of the layers that a new adapter changes, counted from the last.", above=0, at_most=1
    )

    def __post_init__(self) -> None:
        if not self.lora_targets:
            raise UserError(f"--lora_targets must name at least one of {', '.join(LORA_TARGETS)}.")


@dataclass(frozen=True)
class RolloutConfig:
    """Proposals and answers"""

    challenger_max_tokens: int = flag(8192, "The most tokens in one of the Proposer's proposals.", at_least=1)
    challenger_prompt_file: str = flag(
        "", "A file that replaces the request for a proposal: plain text, or a .json list of {role, content} turns."
    )
    questions: str = flag(
        "",
        "Questions to train on: a text file with one on each line, or {question} or {question, hint} rows. "
        "The Proposer writes only the missing hints.",
    )
    documents: str = flag(
        "",
        "A folder or a file of Markdown and plain text, or a file of {text} rows. "
        "Long ones are cut into passages, and each proposal is grounded in one.",
    )
    documents_as_hints: bool = flag(
        False,
        "Have the Proposer write only questions, each with its passage of --documents as the hint. learn sets it.",
    )
    hint_file: str = flag("", "A text, such as a style guide, that is the hint for every question.")
    solver_max_tokens: int = flag(8192, "The most tokens in one of the Solver's answers.", at_least=1)
    solver_sample_temperature: float = flag(
        0.7, "The temperature at which the Solver's answers are sampled. 0 is greedy.", at_least=0
    )
    plugin: str = flag("", "A Python file to run, which defines any of the functions reward, keep and grade.")

    def __post_init__(self) -> None:
        if self.questions and self.documents:
            raise UserError("--questions gives the questions, and --documents has the Proposer write them. Choose one.")
        if self.hint_file and self.documents:
            raise UserError("A run learns the guide in --hint_file, or --documents. Choose one, and then do the other.")
        if self.documents_as_hints and not self.documents:
            raise UserError("--documents_as_hints needs --documents: name their folder or file.")

    @property
    def gives_hints(self) -> bool:
        """Whether the hints are a guide or passages. Those stand before the question."""
        return bool(self.hint_file) or self.documents_as_hints

    @property
    def probe_max_tokens(self) -> int:
        """Given hints are taught on short answers, and the probes have to show that longer ones still end."""
        return max(self.solver_max_tokens, _PROBE_TOKENS * self.gives_hints)


@dataclass(frozen=True)
class GrpoConfig:
    """Phase 1: GRPO on the Proposer"""

    run_phase1: bool = flag(True, "Train the Proposer with GRPO. If false, the base model proposes.")
    challenger_steps: int = flag(6, "The number of GRPO steps in a round.", at_least=0, largest_count=_INT32)
    challenger_lr: float = flag(4e-5, "The Proposer's learning rate.", at_least=0)
    challenger_batch_size: int = flag(
        8, "The number of groups of proposals in a GRPO step.", at_least=1, largest_count=_INT32
    )
    challenger_group_size: int = flag(
        16,
        "The number of proposals in a GRPO group, whose mean reward is their baseline.",
        at_least=2,
        largest_count=_INT32,
    )
    delta_clip_min: float = flag(-5.0, "The Proposer's reward counts any lower δ as this value.")
    hint_length_target_chars: int = flag(
        200, "The Proposer's reward falls for a hint of more than this many characters.", at_least=0
    )
    hint_length_penalty_lambda: float = flag(
        0.03, "The reward that a hint loses for each 100 characters past --hint_length_target_chars.", at_least=0
    )
    bleu_distance_threshold: float = flag(
        0.5,
        "For the diversity penalty, clusters of questions merge while 1 - BLEU is below this.",
        at_least=0,
        at_most=1,
    )
    shortness_penalty: float = flag(
        0.0,
        "The reward that a proposal loses per unit of log(unhinted / hinted answer length), where that is positive.",
        at_least=0,
    )
    novelty_penalty: float = flag(
        0.0,
        "The reward that a proposal loses per unit of BLEU with the nearest question of earlier rounds.",
        at_least=0,
    )
    copying_penalty: float = flag(
        0.0,
        "The reward that a proposal loses, times the share of its hinted answer's 4-grams that are in the hint.",
        at_least=0,
    )
    reward_over_placebo: bool = flag(
        False, "Reward a hint's δ less the δ that another question's hint gives the same answer."
    )


@dataclass(frozen=True)
class PoolConfig:
    """Phase 2: the pool"""

    num_questions: int = flag(
        2000,
        "How many proposals are sampled for a round's pool. 0 takes as many as a guide or the documents call for.",
        at_least=0,
        largest_count=_INT32,
    )
    full_pool: bool = flag(
        False, "Sample a hinted answer for every question in the pool, not only for the pairs that DPO will read."
    )
    stop_pool_early: bool = flag(
        False, "End the pool once DPO has its pairs. The δ window then comes from fewer rows, so a few pairs change."
    )
    control: str = flag("none", "Train on a placebo of the pairs, to see what the hints add.", choices=CONTROLS)

    def __post_init__(self) -> None:
        if self.full_pool and self.stop_pool_early:
            raise UserError("--full_pool answers the whole pool, and --stop_pool_early cuts it short. Choose one.")


@dataclass(frozen=True)
class FilterConfig:
    """Phase 2: the filter"""

    pct_low: float = flag(
        0.0, "Keep only the questions whose δ is at or above this percentile of the pool.", at_least=0, at_most=100
    )
    pct_high: float = flag(
        50.0, "Keep only the questions whose δ is at or below this percentile of the pool.", at_least=0, at_most=100
    )
    chosen_min_chars: int = flag(100, "Drop a pair whose chosen answer has fewer characters than this.", at_least=0)
    chosen_max_chars: int = flag(10000, "Drop a pair whose chosen answer has more characters than this.", at_least=1)
    chosen_rejected_ratio_max: float = flag(
        2.5, "Drop a pair whose chosen answer is more than this many times as long as the rejected one.", above=0
    )
    chosen_repetition_zlib_threshold: float = flag(
        0.15,
        "Drop a pair whose chosen answer zlib compresses to less than this share of its size.",
        at_least=0,
        at_most=1,
    )
    chosen_prompt_prefix_overlap: int = flag(
        30,
        "Drop a pair whose chosen answer starts with this many characters of the question. 0 turns the rule off.",
        at_least=0,
    )
    chosen_role_marker_prefixes: tuple[str, ...] = flag(
        ("Assistant:", "AI:", "Bot:", "User:", "Human:"),
        "Drop a pair whose chosen answer starts with one of these texts.",
    )
    drop_more_repetitive: bool = flag(
        False, "Drop a pair whose chosen answer repeats more of its 4-grams than the rejected one does."
    )
    length_floor_percentile: float = flag(
        0.0,
        "Replace --chosen_min_chars by this percentile of the base model's answer lengths. 0 turns it off.",
        at_least=0,
        at_most=100,
    )
    per_family: bool = flag(False, "Take the percentiles of --pct_low and --pct_high within each task family.")
    family_windows: tuple[str, ...] = flag(
        (), "Task families with δ percentiles of their own, as in code:0-25,maths:50-100."
    )
    max_maths_share: float = flag(
        1.0, "The largest share of the pairs that may be maths questions.", at_least=0, at_most=1
    )

    def __post_init__(self) -> None:
        parse_family_windows(self.family_windows, "--family_windows")
        for low, high in (("pct_low", "pct_high"), ("chosen_min_chars", "chosen_max_chars")):
            if getattr(self, low) > getattr(self, high):
                raise UserError(f"--{low}={getattr(self, low):g} must not be above --{high}={getattr(self, high):g}.")

    @property
    def needs_delta(self) -> bool:
        """Whether a rule depends on δ or on the unhinted answer."""
        has_window = (self.pct_low, self.pct_high) != (0, 100) or bool(self.family_windows)
        ratio_can_drop = self.chosen_rejected_ratio_max < self.chosen_max_chars
        return has_window or ratio_can_drop or self.drop_more_repetitive or self.length_floor_percentile > 0


@dataclass(frozen=True)
class DpoConfig:
    """Phase 3: DPO on the Solver"""

    dpo_beta: float = flag(2.0, "DPO's β, which scales the length-normalised margin.", above=0)
    dpo_lr: float = flag(
        1e-5, "The Solver's learning rate at a round's first step. It then falls linearly.", at_least=0
    )
    dpo_batch_size: int = flag(8, "The number of pairs in a DPO step.", at_least=1)
    dpo_max_steps: int = flag(
        50, "The most DPO steps in a round. 0 means no limit, which is the default of the dpo command.", at_least=0
    )
    dpo_num_epochs: int = flag(1, "The most passes that DPO makes over the pairs.", at_least=1, largest_count=_INT32)
    dpo_nll_weight: float = flag(
        0.0, "The weight in DPO's loss of the chosen answer's mean negative log-likelihood.", at_least=0
    )
    dpo_weight_decay: float = flag(0.0, "Each DPO step multiplies LoRA's B by exp(-learning rate * this).", at_least=0)
    dpo_freeze_a: bool = flag(
        False, "Have DPO train only LoRA's B, so that later rounds take no larger steps than the first."
    )


@dataclass(frozen=True)
class DistillConfig:
    """Phase 3 with --objective=distill"""

    distill_lr: float = flag(
        1e-3, "The Solver's learning rate at a round's first step of distillation. It then falls linearly.", at_least=0
    )
    distill_batch_size: int = flag(
        4, "The number of questions in a step of distillation.", at_least=1, largest_count=_INT32
    )
    distill_num_epochs: int = flag(
        0,
        "The passes that distillation makes over the questions. 0 makes two, or up to 8 if that is under 48 steps.",
        at_least=0,
        largest_count=_INT32,
    )
    distill_max_steps: int = flag(0, "The most steps of distillation in a round. 0 means no limit.", at_least=0)
    reading_share: float = flag(
        0.33,
        "With --documents_as_hints, the share of the loss that is the passages' own likelihood. 1 is reading alone.",
        at_least=0,
        at_most=1,
    )
    replay_weight: float = flag(
        3.0,
        "With --documents_as_hints, the weight in the loss of the KL from the Solver's own answers to general prompts.",
        at_least=0,
    )


@dataclass(frozen=True)
class EvalConfig:
    """Evaluation"""

    eval_tasks: tuple[str, ...] = flag(
        PAPER_BENCHMARKS,
        "The benchmarks to evaluate on, and your own files of {prompt, answer} or {prompt}. Empty turns it off.",
    )
    eval_match: str = flag(
        "auto",
        "How a response is compared with the answer in your own tests. auto takes the rule that the answer implies.",
        choices=("auto", "math", "choice", "exact", "contains"),
    )
    eval_data: str = flag("", "A file or folder with the benchmarks' data, to read instead of the hub.")
    eval_limit: int = flag(
        0, "Evaluate on a fixed subset of this many problems from each task. 0 takes all.", at_least=0
    )
    eval_max_tokens: int = flag(
        16384, "The most tokens in an answer during evaluation. AlpacaEval stops at 8,192.", at_least=1
    )
    aime_samples: int = flag(
        32, "How many answers are sampled for each AIME problem.", at_least=1, largest_count=_INT32
    )
    aime_temperature: float = flag(0.7, "The temperature at which AIME answers are sampled.", at_least=0)
    eval_seed: int = flag(-1, "The seed of evaluation. -1 takes --seed.", at_least=-1)
    eval_cache: str = flag(
        "auto",
        "A folder (local or gs://) in which runs share the responses of their base model; empty for none. "
        "auto is .evaluations in --storage_path.",
    )

    @property
    def named_cache(self) -> str:
        """The folder in `--eval_cache`, if the user chose one."""
        return "" if self.eval_cache == "auto" else self.eval_cache

    def __post_init__(self) -> None:
        for task in self.eval_tasks:
            if task not in BENCHMARKS and not PurePath(task).suffix:
                raise UserError(f"--eval_tasks must be one of {', '.join(BENCHMARKS)}, or a file; not {task!r}.")


@dataclass(frozen=True)
class JudgeConfig:
    """The judge"""

    judge_url: str = flag(
        "", "The judge's OpenAI-compatible endpoint. Its key is $G_ZERO_JUDGE_KEY; OpenAI's also takes $OPENAI_API_KEY."
    )
    alpaca_judge_model: str = flag(
        "", "The name of the model to ask --judge_url for. Only an endpoint that serves one model needs none."
    )
    eval_concurrency: int = flag(32, "How many requests to send to the judge at once.", at_least=1)
    judge_timeout: float = flag(
        120.0, "How many seconds to wait for one whole reply of the judge.", above=0, at_most=1_000_000
    )
    judge_model: str = flag(
        "", "A hub id or folder of a model to run as the judge on this machine, instead of --judge_url."
    )
    judge_rubric: str = flag(
        "", "What the judge decides by, on your own files of {prompt}. Empty asks for the more useful reply."
    )

    def __post_init__(self) -> None:
        if self.judge_url and self.judge_model:
            raise UserError("Set --judge_url or --judge_model, not both. An endpoint's model is --alpaca_judge_model.")
        # Flags are stored with a run, so the query may name a version but no secret.
        is_a_url = re.fullmatch(
            r"https?://(\[[0-9a-fA-F:]+\]|[\w.-]+)(:\d{1,5})?(/[^?#\s]*)?(\?[^#\s]+)?", self.judge_url
        )
        has_a_secret = re.search(r"(?i)[?&][^=&]*(key|token|secret|password|sig|code|auth)[^=&]*=", self.judge_url)
        if self.judge_url and (has_a_secret or not is_a_url):
            raise UserError("--judge_url must look like https://host/v1. Keep its key in $G_ZERO_JUDGE_KEY.")

    @property
    def is_set(self) -> bool:
        return bool(self.judge_url or self.judge_model)


@dataclass(frozen=True)
class SweepConfig:
    """Sweep"""

    sweep_windows: tuple[str, ...] = flag(
        (), "The δ windows to compare, as in 0-50,50-100. After a +, a family has its own: 0-50+code:0-25."
    )
    sweep_pool_sizes: tuple[str, ...] = flag(
        (), "The pool sizes to compare, as numbers of proposals up to --num_questions."
    )
    sweep_seeds: tuple[str, ...] = flag(
        (), "The seeds to repeat each setting with. Each shuffles the pool and starts the Solver's adapter."
    )
    sweep_own_pools: bool = flag(False, "Give each of --sweep_seeds a Proposer and a pool of its own.")
    sweep_controls: tuple[str, ...] = flag(
        (), "The controls to run beside each setting's real arm, which is always run.", choices=CONTROLS
    )

    def __post_init__(self) -> None:
        for common, *by_family in (window.split("+") for window in self.sweep_windows):
            parse_window(common, "--sweep_windows")
            parse_family_windows(by_family, "--sweep_windows")
        _check_whole_numbers("sweep_pool_sizes", self.sweep_pool_sizes, lowest=1)
        _check_seeds("sweep_seeds", self.sweep_seeds)

    @property
    def is_set(self) -> bool:
        return bool(self.sweep_windows or self.sweep_pool_sizes or self.sweep_seeds or self.sweep_controls)


@dataclass(frozen=True)
class CalibrationConfig:
    """Calibration"""

    delta_bins: int = flag(
        3,
        "The number of bins into which the pool is cut by δ, each with the same share of it.",
        at_least=1,
        at_most=100,
    )
    pairs_per_bin: int = flag(100, "How many pairs are drawn from each bin of δ.", at_least=1)
    sheet: str = flag("", "Write a blind CSV sheet to this file, for people to fill in, instead of asking a judge.")
    labels: str = flag("", "Read the verdicts from this filled-in sheet, instead of asking a judge.")


@dataclass(frozen=True)
class CostConfig:
    """Prices and estimates"""

    prices: str = flag("", "A TOML file whose values replace the shipped prices, specifications and assumptions.")
    price_per_hour: float = flag(
        0.0, "What an hour of the whole machine costs, in US dollars. 0 takes its chips' listed price.", at_least=0
    )
    accelerator: str = flag("", "The TPU slice or the GPUs to plan for, such as v5litepod-16, v5p-8, l4-1 or h100-8.")
    estimate: bool = flag(False, "Estimate the memory at once, instead of compiling the programs.")
    from_flags: bool = flag(
        False, "Price the workload that the flags describe, even if a run with a ledger lies under --tag."
    )
    pilot: str = flag(
        "", "The tag or folder of another run, or of a check, whose timings calibrate the estimate for its hardware."
    )


@dataclass(frozen=True)
class IoConfig:
    """What a command reads and writes"""

    input: str = flag("", "The file of rows to read: JSON Lines, a JSON array, CSV, TSV or Parquet; gzip too.")
    responses: str = flag("", "A file of {prompt, response} rows to grade, instead of sampling from a model.")
    round: int = flag(
        0, "The finished round to use. 0 is the last, or the last sound one of a run that collapsed.", at_least=0
    )
    compare: tuple[str, ...] = flag((), "The tags or folders of other runs, or of jobs with --seeds, to compare with.")
    output: str = flag(
        "", "Where to write the result: a JSON Lines file; a folder for eval, export and calibrate; a page for report."
    )
    merge: bool = flag(False, "Export a whole model instead of an adapter.")
    merge_dtype: str = flag(
        "float32",
        "The precision of a merged export. bfloat16 halves its size, and rounds a small update away.",
        choices=("float32", "bfloat16"),
    )
    show_base: bool = flag(False, "Show the base model's answer beside the Solver's.")
    json: bool = flag(False, "Print the result as one JSON object.")


@dataclass(frozen=True)
class HostedConfig:
    """Flags of the authors' hosted code (accepted and ignored)"""

    base_url: str = flag("", "The address of the hosted service that the authors' code runs on. It is ignored.")
    alpaca_judge_renderer: str = flag("", "The chat format of the hosted judge in the authors' code. It is ignored.")


@dataclass(frozen=True)
class Config:
    model: ModelConfig = ModelConfig()
    engine: EngineConfig = EngineConfig()
    hosts: HostsConfig = HostsConfig()
    run: RunConfig = RunConfig()
    rounds: RoundsConfig = RoundsConfig()
    lora: LoraConfig = LoraConfig()
    rollouts: RolloutConfig = RolloutConfig()
    grpo: GrpoConfig = GrpoConfig()
    pool: PoolConfig = PoolConfig()
    filter: FilterConfig = FilterConfig()
    dpo: DpoConfig = DpoConfig()
    distill: DistillConfig = DistillConfig()
    eval: EvalConfig = EvalConfig()
    judge: JudgeConfig = JudgeConfig()
    sweep: SweepConfig = SweepConfig()
    calibration: CalibrationConfig = CalibrationConfig()
    cost: CostConfig = CostConfig()
    io: IoConfig = IoConfig()
    hosted: HostedConfig = HostedConfig()
    given: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)
    """The flags that the user named, even at their default."""
    typed: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)
    """Those of them that stood on the command line itself, and not in a flag file."""
    functions: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict, compare=False)
    """A plugin's functions, where the Python interface was given them."""

    def __post_init__(self) -> None:
        for group in self.groups().values():
            check_ranges(group)

    @property
    def evaluation_seed(self) -> int:
        return self.model.seed if self.eval.eval_seed < 0 else self.eval.eval_seed

    @property
    def profile_folder(self) -> Path | None:
        return self.run.folder / "profile" if self.engine.profile else None

    def groups(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.compare}

    def flags(self, *names: str) -> dict[str, Any]:
        """The values of all flags, or of those that `names` give: each is a group's name or a flag's."""
        groups = {name: vars(group) for name, group in self.groups().items()}
        values = {name: value for group in groups.values() for name, value in group.items()}
        return {flag: values[flag] for name in names or groups for flag in groups.get(name, [name])}

    def with_flags(self, **values: Any) -> "Config":
        """A copy with some flags changed, each named as on the command line."""
        groups = {
            name: dataclasses.replace(group, **{key: values.pop(key) for key in vars(group) if key in values})
            for name, group in self.groups().items()
        }
        if values:
            raise TypeError(f"no such flags: {', '.join(values)}")
        return dataclasses.replace(self, **groups)
