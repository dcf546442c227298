"""Whether the hinted answer wins more often at some δ than at others."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import stats

from gzero_jax.analysis.calibration.draw import DrawnPair, Labels, bin_of
from gzero_jax.evals.intervals import Bootstrap
from gzero_jax.io.progress import as_table, counted

Json = dict[str, Any]

_FEWEST_PAIRS = 10
# Bonett and Wright's variance of a rank correlation under Fisher's transform is (1 + r² / 2) / (n − 3).
_Z = stats.norm.ppf(0.975)


def relate(pairs: Mapping[str, DrawnPair], labels: Labels, bins: int) -> Json:
    return {
        name: _criterion([pairs[each] for each in by_pair], list(by_pair.values()), bins)
        for name, by_pair in labels.items()
        if by_pair
    }


def _criterion(pairs: Sequence[DrawnPair], verdicts: Sequence[Sequence[float]], bins: int) -> Json:
    wins = np.array(list(map(np.mean, verdicts)))
    deltas = np.array([pair.delta for pair in pairs])
    hinted, unhinted = np.transpose([list(map(len, pair.answers)) for pair in pairs]) + 1
    plain = _rank_correlation(deltas, wins)
    controlled = _rank_correlation(deltas, wins, hinted / unhinted, unhinted)
    curve = list(_curve(np.array([bin_of(pair.percentile, bins) for pair in pairs]), deltas, wins, bins))
    repeated = [np.sign(np.subtract(each, 0.5)) for each in verdicts if len(each) > 1]
    return {
        "pairs": len(pairs),
        "curve": curve,
        "correlation": plain,
        "correlation_at_equal_length": controlled,
        "relation": _direction(controlled),
        "self_consistency": float(np.mean([len(set(signs)) == 1 for signs in repeated])) if repeated else None,
        "window": _supported_window(curve),
    }


def _curve(places: np.ndarray, deltas: np.ndarray, wins: np.ndarray, bins: int) -> Iterator[Json]:
    for place in np.unique(places).tolist():
        inside = places == place
        rate = Bootstrap("calibrate", int(inside.sum())).share(wins[inside], np.ones(inside.sum())).level()
        yield {
            "percentiles": [100 * place / bins, 100 * (place + 1) / bins],
            "delta_median": float(np.median(deltas[inside])),
            "pairs": int(inside.sum()),
            "hinted_wins": 100 * rate.value,
            "interval": [100 * end for end in rate.interval],
        }


def _rank_correlation(x: np.ndarray, y: np.ndarray, *controls: np.ndarray) -> Json | None:
    """Spearman's correlation of what the controls' ranks leave unexplained, or None if nothing is left to correlate."""
    if len(x) < _FEWEST_PAIRS:
        return None
    design = np.column_stack([np.ones(len(x)), *map(stats.rankdata, controls)])
    ranks = np.column_stack([stats.rankdata(x), stats.rankdata(y)])
    left = ranks - design @ np.linalg.lstsq(design, ranks)[0]
    if left.std(axis=0).min() < 1e-6:
        return None
    value = float(np.clip(np.corrcoef(left.T)[0, 1], -1 + 1e-12, 1 - 1e-12))
    reach = _Z * math.sqrt((1 + value**2 / 2) / (len(x) - 3 - len(controls)))
    return {"value": value, "interval": [math.tanh(math.atanh(value) + side * reach) for side in (-1, 1)]}


def _direction(correlation: Json | None) -> str:
    low, high = correlation["interval"] if correlation else (0, 0)
    return "rises" if low > 0 else "falls" if high < 0 else "none"


def _supported_window(curve: Sequence[Json]) -> list[float] | None:
    """The longest stretch of bins in each of which the hinted answer wins by more than noise."""
    stretches = [list(group) for wins, group in itertools.groupby(curve, lambda each: each["interval"][0] > 50) if wins]
    longest = max(
        stretches, key=lambda stretch: (len(stretch), sum(each["hinted_wins"] for each in stretch)), default=[]
    )
    return [longest[0]["percentiles"][0], longest[-1]["percentiles"][1]] if longest else None


def describe_calibration(summary: Mapping[str, Any]) -> str:
    paragraphs = [f"Labels: {summary['labelled_by']}. Intervals are 95%, over pairs."]
    for name, entry in summary["criteria"].items():
        cells = [["delta percentiles", "median delta", "pairs", "the hinted answer wins"]]
        for each in entry["curve"]:
            wins = "{:.0f}% [{:.0f}, {:.0f}]".format(each["hinted_wins"], *each["interval"])
            span = "{:.0f} to {:.0f}".format(*each["percentiles"])
            cells.append([span, f"{each['delta_median']:.3f}", str(each["pairs"]), wins])
        paragraphs.append(
            "\n".join([f"{name}, on {counted(entry['pairs'], 'pair')}", as_table(cells), *findings(entry)])
        )
    return "\n\n".join(paragraphs)


def findings(entry: Mapping[str, Any]) -> Iterator[str]:
    both = entry["correlation"], entry["correlation_at_equal_length"]
    plain, controlled = (_spell(each) if each else "undefined" for each in both)
    yield f"Rank correlation with delta: {plain}; with control for length: {controlled}."
    if entry["relation"] == "none":
        yield "No relation with delta is found."
    else:
        yield f"The hinted answer's advantage {entry['relation']} as delta grows."
    if entry["self_consistency"] is not None:
        yield f"Repeated verdicts agree on {entry['self_consistency']:.0%} of the pairs."
    if window := entry["window"]:
        yield "The data supports --pct_low={:.3g} --pct_high={:.3g}.".format(*window)
    else:
        yield "The data supports no window: in no bin does the hinted answer win by more than noise."


def _spell(correlation: Mapping[str, Any]) -> str:
    return "{:+.2f} [{:+.2f}, {:+.2f}]".format(correlation["value"], *correlation["interval"])
