"""The fields of what the Python interface returns. Each is a plain dictionary, as `--json` prints it."""

from typing import Any, Literal, NotRequired, Required, TypedDict


class Change(TypedDict):
    """A paired difference between two scores, in percentage points."""

    points: float
    interval: list[float]
    """The low and high ends of its 95% interval."""
    within_noise: bool
    """Whether that interval includes zero."""


class GapClosed(TypedDict):
    """How much of what the hint adds to the base model's score has been learned."""

    percent: float
    interval: list[float] | None
    """None if the hint's own gain is within noise."""


class Scores(TypedDict, total=False):
    """A task's scores, in percent. Those that your `grade` names stand beside `score`, under their names."""

    accuracy: float
    score: float
    win_rate: float
    lc_win_rate: float
    prompt_strict: float
    instruction_strict: float
    prompt_loose: float
    instruction_loose: float
    agreement: float
    """The self-test's."""
    value: float
    """That of the entry `average`."""
    intervals: dict[str, list[float]]
    change: dict[str, Change]
    """Each score's change from the base model, or in a comparison from the other side."""


class PromptedScores(Scores):
    """The base model's scores with the hint in its prompt."""

    hint_tokens: int


class TaskResult(Scores, total=False):
    """One task of an evaluation."""

    problems: int
    responses: int
    cut_off: int | None
    """How many responses reached `eval_max_tokens`, if that is known."""
    left_out: int
    missing: int
    unknown: int
    complete: bool
    prompted: PromptedScores
    gap_closed: dict[str, GapClosed]
    undecided: int
    """How many responses no rule could grade. They count as wrong."""
    accuracy_with_undecided: float
    judged: int
    judge: str
    judge_reading: str
    unreadable: int
    unfinished_thinking: int
    boxes_from_thinking: int
    seen_in_training: int
    """How many prompts were among the training questions. They count only in `seen_scores`."""
    seen_scores: Scores
    proposed_in_training: int
    figures: list[str]
    """In the entry `average`: the scores that it is the mean of."""


class RoundResult(TypedDict, total=False):
    """A finished round. Each stage has its `seconds`, its `tokens` and its own results."""

    round: Required[int]
    challenger: dict[str, Any]
    """The Proposer's training: its `steps`, and the metrics of the `first` and the `last`."""
    pool: dict[str, Any]
    """`proposals`, `valid`, `delta_mean`, `delta_median` and `placebo`."""
    pairs: dict[str, Any]
    """`rows`, `in_window`, `dropped` by each rule, and `pairs`."""
    solver: Required[dict[str, Any]]
    """The Solver's training, like `challenger`."""
    watch: dict[str, Any]
    """The probes' metrics, and their `warnings`."""
    eval: dict[str, TaskResult]
    control: str


class RunResult(TypedDict, total=False):
    run_folder: Required[str]
    """What `Run`, `load`, `evaluate`, `report` and `export` take."""
    rounds: list[RoundResult]
    runs: list["RunResult"]
    """With `seeds`, each one's result, in the place of `rounds`."""
    seed: int
    stopped: str
    """Why the run ended early, if it did."""
    collapsed: str
    """What happened, if a collapse made an earlier round the result."""


class SweepResult(TypedDict):
    run_folder: str
    rows: list[dict[str, Any]]
    """For each setting: its `window`, `pool_size`, `control`, `arms`, `pairs`, `change` and `by_seed`."""
    leader: int | None
    winner: int | None
    """The leader's index among the rows, if it beats every other by more than noise."""
    verdict: NotRequired[dict[str, dict[str, Any]]]
    """With controls: the leader's change from the `base` and from each, and whether it is `better`."""
    rounds: int
    own_pools: bool
    on_all_problems: bool


class Estimate(TypedDict):
    value: float
    low: float
    high: float
    basis: str


class PlanResult(TypedDict):
    accelerator: str
    fits: bool
    advice: list[str]
    """Flags that would make it fit."""
    basis: Literal["compiled", "estimated"]
    dtype: str
    parameters: dict[str, int]
    hosts: int
    mesh: dict[str, int]
    replicas: int
    decode_slots: int
    row_lengths: list[int]
    limit_gib: float
    resident_gib: dict[str, float]
    peak_gib: dict[str, float | None]
    """Each program's memory on one chip, or None if the compiler refused it."""
    hours: NotRequired[dict[str, Estimate]]
    """If it fits: for each stage, and for `round`, `eval`, `start` and the whole `run`."""
    dollars: NotRequired[dict[str, dict[str, Estimate]]]
    """The same, at `on_demand` and `spot` prices."""
    uncalibrated: NotRequired[list[str]]
    smaller_slice: NotRequired[dict[str, Any] | None]


class CostResult(TypedDict):
    model: str
    source: Literal["ledger", "flags"]
    parameters: dict[str, int]
    rounds: int
    evaluations: int
    options: list[dict[str, Any]]
    """The machines, cheapest first, each with its `name`, and `hours` and `dollars` as in a `PlanResult`."""
    vllm_and_peft: list[dict[str, Any]]
    hosted: dict[str, Any] | None
    cheapest: dict[str, str]
    """A machine's name for each kind of price."""
    fastest: str | None
    do_not_fit: list[str]
    savings: dict[str, Any]
    assumed: dict[str, float]


class ExportResult(TypedDict):
    output: str
    round: int
    merged: bool
    quantize: str
    control: NotRequired[str]
    dtype: NotRequired[str]
    rounding_error: NotRequired[float]
    """For a merged model: the share of the update that rounding to `dtype` changed."""


class ReportResult(TypedDict):
    output: str
    runs: list[str]


class Answer(TypedDict):
    prompt: Any
    text: str
    """The answer, without its stop."""
    token_ids: list[int]
    logprobs: list[float]
    """One for each id, at temperature 1."""
    finish_reason: Literal["stop", "length"]
    starts_in_thinking: NotRequired[bool]
