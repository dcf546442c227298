"""AlpacaEval 2: each answer against the baseline's, before a judge."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import optimize, special

from gzero_jax.errors import UserError
from gzero_jax.evals.intervals import Bootstrap
from gzero_jax.evals.judges.cached import CachedJudge
from gzero_jax.evals.judges.judge import Comparison
from gzero_jax.evals.sources import side_file
from gzero_jax.evals.task import UNFINISHED, Benchmark, Grades, Problem, Responses, Sampling, Source, Task
from gzero_jax.io.rows import Row, read_rows
from gzero_jax.policy import RngKey
from gzero_jax.text.thinking import without_thinking

_REPOSITORY = "tatsu-lab/alpaca_eval"
_MAX_TOKENS = 8192
_LOSS = 1.0
_TIE = 1.5
_GAMED_WEIGHT = 0.1
_FOLDS = 5
_PENALTIES = np.logspace(4, -4, 10)


def grade(task: Task, responses: Responses, judge: CachedJudge | None) -> Grades:
    """Grades the responses. One that comes with its `preference` needs no judge."""
    answered = {index: (task.problems[index], rows[0]) for index, rows in enumerate(responses) if rows}
    preferences: dict[int, float | None] = {i: _LOSS for i, (_, row) in answered.items() if UNFINISHED in row.fields}
    preferences |= {index: _given_preference(row) for index, (_, row) in answered.items() if is_judged(row)}
    unjudged = {index: both for index, both in answered.items() if index not in preferences}
    if unjudged:
        if not judge:
            raise UserError("AlpacaEval needs a judge: set --judge_url or --judge_model.")
        preferences |= zip(unjudged, _preferences(judge, list(unjudged.values()), task.seed), strict=True)

    verdicts = {index: _verdict(*both, preferences[index]) for index, both in answered.items()}
    counted = np.array([preferences.get(index) is not None for index in range(len(responses))])
    notes: dict[str, Any] = {"unreadable": len(answered) - int(counted.sum()), "gamed_rows": len(task.extra_rows)}
    if judge and unjudged:
        notes |= judge.description
    if not counted.any():
        return Grades({}, list(verdicts.values()), notes)

    def column(key: str) -> np.ndarray:
        return np.array([verdicts[index][key] or 0 for index in np.flatnonzero(counted).tolist()], float)

    wins = column("preference") - 1
    shorter_by = column("baseline_chars") - column("model_chars")
    bootstrap = Bootstrap(task.name, len(responses))
    all_wins = np.zeros(len(responses))
    all_wins[counted] = wins
    control = LengthControl.of(wins, shorter_by, column("instruction_difficulty"), task.extra_rows)
    scores = {
        "win_rate": bootstrap.share(all_wins, counted),
        "lc_win_rate": bootstrap.score(*control.win_rates(bootstrap.weights[:, counted]), counted),
    }
    return Grades(scores, list(verdicts.values()), notes | {"difficulty": bool(column("instruction_difficulty").any())})


def is_judged(response: Row) -> bool:
    """Whether a given response brings its own preference."""
    return "preference" in response.fields


def _preferences(judge: CachedJudge, answered: Sequence[tuple[Problem, Row]], seed: int) -> list[float | None]:
    """From 1, where the baseline is better, to 2. None where the judge's reply is unreadable."""
    comparisons, swapped = [], []
    for problem, row in answered:
        # The order is drawn by the problem's number, so that every round meets the same one.
        swapped.append(RngKey(seed, 0, "judge", problem.number).entropy().generate_state(1)[0] % 2 == 1)
        comparison = Comparison(problem.as_request, _baseline(problem), row.text("response"))
        comparisons.append(comparison.swapped if swapped[-1] else comparison)
    chances = judge.first_wins(comparisons)
    return [None if p is None else 1 + p if swap else 2 - p for p, swap in zip(chances, swapped, strict=True)]


def _baseline(problem: Problem) -> str:
    return without_thinking(problem.row.text("output")) or ""


def _given_preference(row: Row) -> float | None:
    if not row.has("preference"):
        return None
    preference = row.number("preference") or _TIE  # Older annotations have 0 for a tie.
    if not 1 <= preference <= 2:
        raise row.wrong("preference", "between 1 and 2")
    return preference


def _verdict(problem: Problem, row: Row, preference: float | None) -> dict[str, Any]:
    """A response's grade, in the shape that `--responses` reads back."""
    with_difficulty = [each for each in (row, problem.row) if each.has("instruction_difficulty")]
    baseline_chars = row.number("baseline_chars") if row.has("baseline_chars") else len(_baseline(problem))
    return {
        "prompt": problem.recorded_prompt,
        "preference": preference,
        "model_chars": row.number("model_chars") if row.has("model_chars") else len(row.text("response")),
        "baseline_chars": baseline_chars,
        "instruction_difficulty": with_difficulty[0].number("instruction_difficulty") if with_difficulty else None,
    }


def _with_gamed_rows(task: Task, file: Path | None) -> Task:
    """Adds AlpacaEval's rows of answers that were made longer or shorter on purpose, and each problem's difficulty."""
    path = side_file(_REPOSITORY, "df_gamed.csv", file)
    gamed = list(read_rows(path, ("index", "preference", "std_delta_len", "instruction_difficulty"))) if path else []
    if not gamed:
        return task
    difficulty = {int(row.number("index")): row.number("instruction_difficulty") for row in gamed}
    if sorted(difficulty) != [problem.number for problem in task.problems]:
        raise UserError(
            f"{gamed[0].origin}: the gamed rows are for other instructions than these {len(task.problems)}."
        )
    problems = [
        problem._replace(row=problem.row.with_defaults(instruction_difficulty=difficulty[problem.number]))
        for problem in task.problems
    ]
    return dataclasses.replace(task, problems=problems, extra_rows=gamed)


@dataclasses.dataclass(frozen=True)
class LengthControl:
    """The length-controlled win rate: what a logistic fit predicts for answers as long as the baseline's."""

    features: np.ndarray
    """The length term, the difficulty, and 1 for the model's own rows. Those come first, and then the gamed ones."""
    wins: np.ndarray
    folds: np.ndarray
    problems: int

    @classmethod
    def of(
        cls, wins: np.ndarray, shorter_by: np.ndarray, difficulty: np.ndarray, gamed: Sequence[Row]
    ) -> "LengthControl":
        deviation = shorter_by.std(ddof=1) if len(wins) > 1 else 0
        own = np.stack([np.tanh(shorter_by / (deviation or np.inf)), difficulty, np.ones(len(wins))], axis=1)
        others = [(np.tanh(row.number("std_delta_len")), row.number("instruction_difficulty"), 0) for row in gamed]
        all_wins = np.array([*(row.number("preference") for row in gamed), *wins])
        # The official fit lists the gamed rows first, and deals its folds by position.
        folds = np.roll(np.arange(len(all_wins)) % _FOLDS, -len(gamed))
        return cls(np.vstack([own, *others]), np.roll(all_wins, -len(gamed)), folds, len(wins))

    def win_rates(self, resamples: np.ndarray) -> tuple[float, np.ndarray]:
        """The win rate, and its value for each resample of problem weights. The penalty is chosen once."""
        weights = np.where(np.arange(len(self.wins)) < self.problems, 1, _GAMED_WEIGHT)
        penalty = min(_PENALTIES, key=lambda penalty: self._held_out_loss(weights, penalty))
        fitted = self._fit(weights, penalty, np.zeros(3))

        def win_rate(own: np.ndarray) -> float:
            _, slope, intercept = self._fit(np.concatenate([own, weights[self.problems :]]), penalty, fitted)
            return np.average(special.expit(slope * self.features[: self.problems, 1] + intercept), weights=own)

        return win_rate(weights[: self.problems]), np.array(list(map(win_rate, resamples)))

    def _held_out_loss(self, weights: np.ndarray, penalty: float) -> float:
        return sum(
            self._loss(self._fit(weights * ~held, penalty, np.zeros(3)), weights * held)[0]
            for held in (self.folds == fold for fold in range(_FOLDS))
        )

    def _loss(self, coefficients: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = self.features @ coefficients
        loss = weights @ (np.logaddexp(0, logits) - self.wins * logits)
        return loss, (weights * (special.expit(logits) - self.wins)) @ self.features

    def _fit(self, weights: np.ndarray, penalty: float, start: np.ndarray) -> np.ndarray:
        """Fits the coefficients. Splitting each into a positive and a negative part makes the L1 penalty smooth."""

        def objective(parts: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient = self._loss(parts[:3] - parts[3:], weights)
            return loss + penalty * parts.sum(), np.concatenate([gradient, -gradient]) + penalty

        split = np.concatenate([start, -start]).clip(0)
        parts = optimize.minimize(objective, split, jac=True, method="L-BFGS-B", bounds=[(0, None)] * 6).x
        return parts[:3] - parts[3:]


BENCHMARK = Benchmark(
    title="AlpacaEval",
    source=Source(
        _REPOSITORY,
        size=805,
        columns=("output", "instruction_difficulty"),
        local_names=("alpaca", "alpaca_eval_gpt4_baseline", "baseline_outputs"),
        file="alpaca_eval_gpt4_baseline.json",
        recognises=lambda row: row.has("instruction") and row.has("output"),
    ),
    grade=grade,
    check=lambda problem: problem.row.text("output"),
    sampling=lambda config: Sampling(min(config.eval_max_tokens, _MAX_TOKENS)),
    prepare=_with_gamed_rows,
    needs_judge=True,
)
