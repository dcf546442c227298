"""The flags as keyword arguments. `make docs` writes this file from `gzero_jax/config/`."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, TypedDict

Text = str | os.PathLike[str] | None
Items = Text | Sequence[str | int | os.PathLike[str]]
Rows = Text | Iterable[Any]


class ModelFlags(TypedDict, total=False):
    flagfile: Items
    adapter: Text
    renderer_name: Text
    system_prompt: Text
    max_prompt_tokens: int | None
    seed: int | None
    backend: Text
    dtype: Text
    quantize: Text
    mesh: Text
    decode_slots: int | None
    cache_tokens: int | None
    draft_tokens: int | None
    micro_batch_tokens: int | None
    packed_attention: Text
    paged_attention: Text
    grouped_matmul: Text
    emulate: Text
    compilation_cache: Text
    profile: bool | None
    num_processes: int | None
    process_id: int | None
    coordinator_address: Text
    storage_path: Text
    tag: Text
    redo: bool | None
    deterministic: bool | None
    save_seconds: float | None
    max_hours: float | None
    max_cost: float | None
    wandb_project: Text
    num_rounds: int | None
    objective: Text
    check_teacher: bool | None
    seeds: Items
    fill_tails: bool | None
    watch_prompts: int | None
    stop_on_warning: bool | None
    keep_if_no_worse: bool | None
    validation_tasks: Rows
    lora_rank: int | None
    lora_alpha: float | None
    lora_targets: Items
    lora_layer_share: float | None
    challenger_max_tokens: int | None
    challenger_prompt_file: Text
    questions: Rows
    documents: Rows
    documents_as_hints: bool | None
    hint_file: Text
    solver_max_tokens: int | None
    solver_sample_temperature: float | None
    plugin: Text
    run_phase1: bool | None
    challenger_steps: int | None
    challenger_lr: float | None
    challenger_batch_size: int | None
    challenger_group_size: int | None
    delta_clip_min: float | None
    hint_length_target_chars: int | None
    hint_length_penalty_lambda: float | None
    bleu_distance_threshold: float | None
    shortness_penalty: float | None
    novelty_penalty: float | None
    copying_penalty: float | None
    reward_over_placebo: bool | None
    num_questions: int | None
    full_pool: bool | None
    stop_pool_early: bool | None
    control: Text
    pct_low: float | None
    pct_high: float | None
    chosen_min_chars: int | None
    chosen_max_chars: int | None
    chosen_rejected_ratio_max: float | None
    chosen_repetition_zlib_threshold: float | None
    chosen_prompt_prefix_overlap: int | None
    chosen_role_marker_prefixes: Items
    drop_more_repetitive: bool | None
    length_floor_percentile: float | None
    per_family: bool | None
    family_windows: Items
    max_maths_share: float | None
    dpo_beta: float | None
    dpo_lr: float | None
    dpo_batch_size: int | None
    dpo_max_steps: int | None
    dpo_num_epochs: int | None
    dpo_nll_weight: float | None
    dpo_weight_decay: float | None
    dpo_freeze_a: bool | None
    distill_lr: float | None
    distill_batch_size: int | None
    distill_num_epochs: int | None
    distill_max_steps: int | None
    reading_share: float | None
    replay_weight: float | None
    eval_tasks: Rows
    eval_match: Text
    eval_data: Text
    eval_limit: int | None
    eval_max_tokens: int | None
    aime_samples: int | None
    aime_temperature: float | None
    eval_seed: int | None
    eval_cache: Text
    judge_url: Text
    alpaca_judge_model: Text
    eval_concurrency: int | None
    judge_timeout: float | None
    judge_model: Text
    judge_rubric: Text
    sweep_windows: Items
    sweep_pool_sizes: Items
    sweep_seeds: Items
    sweep_own_pools: bool | None
    sweep_controls: Items
    delta_bins: int | None
    pairs_per_bin: int | None
    sheet: Text
    labels: Text
    prices: Text
    price_per_hour: float | None
    accelerator: Text
    estimate: bool | None
    from_flags: bool | None
    pilot: Text
    input: Rows
    responses: Rows
    merge_dtype: Text
    show_base: bool | None
    base_url: Text
    alpaca_judge_renderer: Text
    proposer_max_tokens: int | None
    proposer_prompt_file: Text
    proposer_steps: int | None
    proposer_lr: float | None
    proposer_batch_size: int | None
    proposer_group_size: int | None


class Flags(ModelFlags, total=False):
    model_name: Text
