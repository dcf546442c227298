"""How far the cost model is off.

python -m benchmarks.cost              # each published speed, predicted from the others
python -m benchmarks.cost PILOT RUN    # a run's hours, predicted from its tokens and another run's ledger
"""

import contextlib
import io
import json
import statistics
import sys
from pathlib import Path

from gzero_jax.analysis.cost.calibration import PublishedSpeeds
from gzero_jax.main import main


def published() -> None:
    errors = (speeds := PublishedSpeeds.load()).left_out_errors()
    for point, error in zip(speeds.points, errors, strict=True):
        figure = point.get("tokens_per_second") or f"{point['share_of_peak']:.1%} of peak"
        print(f"{point['name']} on {point.get('chips', 1)} x {point['chip']}: {figure}, predicted {error:+.0%}")
    print(f"median error {statistics.median(map(abs, errors)):.0%}")


def from_a_pilot(pilot: str, run: Path) -> None:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["cost", f"--storage_path={run.parent}", f"--tag={run.name}", f"--pilot={pilot}", "--json"]) == 0
    measured, predicted = (option["hours"] for option in json.loads(printed.getvalue())["options"][:2])
    for name in measured:
        real, guess = (3600 * lines[name]["value"] for lines in (measured, predicted))
        print(f"{name}: {real:.0f} s, predicted {guess:.0f} s ({guess / real - 1:+.0%})")


if __name__ == "__main__":
    from_a_pilot(sys.argv[1], Path(sys.argv[2])) if sys.argv[1:] else published()
