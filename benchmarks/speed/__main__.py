"""Times gzero-jax and its peers by turns, and prints the ratios. They count compilation, but not loading.

Each peer first tries its settings on a part of the work, and goes on with the fastest. Every turn is
kept in --log, so the same command goes on where it stopped, and a higher --repeats adds to it.
"""

import argparse
import dataclasses
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.speed.workloads import Workload
from gzero_jax.io.files import write_rows
from gzero_jax.io.progress import say
from gzero_jax.io.rows import read_rows

Settings = Mapping[str, Any]
Figures = Mapping[str, float]

# Everyone gets the allocator settings that gzero-jax gives itself.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1), "MALLOC_ARENA_MAX": "1"}
# A peer starts from the settings that have been its best. One short, noisy trial must not talk it into worse ones.
_CLEARLY_FASTER = 0.9


@dataclass(frozen=True)
class Contender:
    name: str
    function: str
    settings: Settings = dataclasses.field(default_factory=dict)
    alternatives: Sequence[Settings] = ()
    """Changes to `settings`, tried in order. Each is kept if it is clearly faster."""
    needs: str = "gzero_jax"


_F32 = {"dtype": "float32"}
_BF16 = {"dtype": "bfloat16"}
# Where a processor lacks bfloat16, a whole trial in it takes very long. So torch's peers start from a quick probe.
_TORCH = Contender("torch", "on_torch.multiply", _F32, [_BF16])
_LLAMA_CPP: list[Settings] = [{"flash": "on"}, {"batch": 32}, {"batch": 64}]
WORK = {
    "sample": (
        [Contender("gzero-jax", "ours.sample")],
        [
            Contender(
                "transformers",
                "on_torch.sample",
                {"batch": 32, "batch_tokens": 256},
                [_F32, {"batch": 16}, {"batch": 64}, {"batch": 16, "batch_tokens": 0}],
                needs="peft",
            ),
            Contender(
                "llama.cpp",
                "on_llama_cpp.sample",
                {"dtype": "bf16", "batch": 16, "flash": "off"},
                [{"dtype": "f16"}, *_LLAMA_CPP],
                needs="llama.cpp",
            ),
        ],
    ),
    "sample_int8": (
        [Contender("gzero-jax", "ours.sample", {"quantize": "int8"})],
        [
            Contender(
                "llama.cpp",
                "on_llama_cpp.sample",
                {"dtype": "q8_0", "batch": 16, "flash": "off"},
                _LLAMA_CPP,
                needs="llama.cpp",
            )
        ],
    ),
    "score": (
        [Contender("gzero-jax", "ours.score")],
        [Contender("transformers", "on_torch.score", {"batch": 4}, [{"batch": 8}, {"batch": 16}], needs="peft")],
    ),
    "dpo": (
        [Contender("gzero-jax", "ours.dpo")],
        # Checkpointing only adds work, so it is left to --peer_settings, for where the memory is short.
        [Contender("TRL", "on_torch.dpo", {"batch": 1, "checkpointing": False}, [{"batch": 2}], needs="trl")],
    ),
    "round": (
        [
            Contender("gzero-jax", "ours.whole_round"),
            Contender("gzero-jax with fast.flags", "ours.whole_round", {"stop_pool_early": True, "quantize": "int8"}),
        ],
        [Contender("plain PEFT", "plain_round.whole_round", {"batch": 32}, [{"batch": 64}], needs="peft")],
    ),
}
WORK["round_full_pool"] = [Contender("gzero-jax", "ours.whole_round", {"full_pool": True})], WORK["round"][1]
WORK["peft_dpo"] = WORK["dpo"][0], [Contender("PEFT", "on_torch.peft_dpo", {"batch": 1}, [{"batch": 2}], needs="peft")]
# The share of each workload that a turn takes, chosen so that a turn of them all takes about half an hour.
SHARES = dict.fromkeys(WORK, 0.5) | {"score": 0.25}


class Log:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._turns = [row.fields for row in read_rows(path)] if path.exists() else []

    def turn(
        self, contender: Contender, settings: Settings, work: Workload, repeat: int, limit: float | None = None
    ) -> Figures | None:
        """A turn's figures, recalled or measured. None if it failed, or took more than `limit` seconds in all."""
        turn = {"function": contender.function, "settings": settings, "workload": work.fields(), "repeat": repeat}
        if known := [past for past in self._turns if past["turn"] == turn]:
            return known[0]["figures"]
        with tempfile.TemporaryDirectory() as scratch:
            output = Path(scratch, "figures.json")
            started = time.perf_counter()
            command = [sys.executable, "-m", "benchmarks.speed.turn", json.dumps(turn), str(output)]
            if limit:
                command = ["timeout", str(limit), *command]  # It also ends the server that a turn may have started.
            ran = subprocess.run(command, env=os.environ | ALLOCATOR, capture_output=True, text=True, check=False)
            figures = None
            if output.exists():
                figures = json.loads(output.read_text()) | {"wall": time.perf_counter() - started}
            elif not limit:
                sys.exit(f"{contender.name} failed with {settings}:\n{ran.stderr[-3000:]}")
        outcome = f"{figures['seconds']:.1f} s" if figures else "slower" if ran.returncode == 124 else "failed"
        say(f"{contender.name} {settings} on {work.share:.0%} of the work: {outcome}")
        self._turns.append({"turn": turn, "figures": figures})
        write_rows(self._path, self._turns)
        return figures


def best_settings(log: Log, peer: Contender, trial: Workload, fixed: Settings) -> Settings:
    best = {**fixed, **peer.settings}
    if "dtype" not in best:
        best = {**best_settings(log, _TORCH, trial, {}), **best}
    figures = log.turn(peer, best, trial, 0)
    for change in peer.alternatives:
        assert figures
        tried = log.turn(peer, {**best, **change}, trial, 0, limit=1.2 * figures["wall"])
        if tried and tried["seconds"] < _CLEARLY_FASTER * figures["seconds"]:
            best = {**best, **change}
            figures = tried
    return best


def compare(log: Log, name: str, work: Workload, arguments: argparse.Namespace) -> list[str]:
    ours, peers = WORK[name]
    repeats = arguments.repeats
    fixed = _F32 if arguments.float32 else {}
    settings: dict[str, Settings] = {contender.name: {**fixed, **contender.settings} for contender in ours}
    present = []
    for peer in peers:
        if peer.name in arguments.without:
            continue
        if work.llama_cpp if peer.needs == "llama.cpp" else importlib.util.find_spec(peer.needs):
            present.append(peer)
            trial = dataclasses.replace(
                work, share=arguments.trial_share, model_name=arguments.trial_model or work.model_name
            )
            settings[peer.name] = arguments.peer_settings or best_settings(log, peer, trial, fixed)
        else:
            say(f"Left out: {peer.name}, which needs {peer.needs}.")

    turns: dict[str, list[Any]] = {name: [] for name in settings}
    for repeat in range(repeats):
        for contender in (ours + present)[:: -1 if repeat % 2 else 1]:
            turns[contender.name].append(log.turn(contender, settings[contender.name], work, repeat))

    lines = []
    for who, figures in turns.items():
        medians = ", ".join(f"{key} {statistics.median(f[key] for f in figures):.3g}" for key in figures[0])
        lines.append(f"{name}: {who} {settings[who] or ''}: {medians}")
    for us in ours:
        for peer in present:
            pairs = list(zip(turns[us.name], turns[peer.name], strict=True))
            ratios = [b["seconds"] / (a["seconds"] + a.get("compile_seconds", 0)) for a, b in pairs]
            compiled = statistics.median(b["seconds"] / a["seconds"] for a, b in pairs)
            lines.append(
                f"{name}: {us.name} runs at {statistics.median(ratios):.2f}x the speed of {peer.name} "
                f"({min(ratios):.2f} to {max(ratios):.2f}, n = {repeats}), and {compiled:.2f}x once it is compiled"
            )
    return lines


def main(command_line: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument(
        "--data", required=True, help="JSON Lines of {prompt, response}, 256 rows or more; empty for random"
    )
    parser.add_argument("--model_name", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--llama_cpp", default="", help="a llama.cpp tree with build/bin/llama-server")
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK)[:-2])
    parser.add_argument("--without", nargs="+", default=[], metavar="PEER", help="peers to leave out")
    parser.add_argument("--float32", action="store_true", help="keep gzero-jax and torch from using bfloat16")
    parser.add_argument("--share", type=float, help="how much of each workload to run, instead of the usual share")
    parser.add_argument("--trial_share", type=float, default=0.25, help="how much of it a peer tries its settings on")
    parser.add_argument("--trial_model", default="", help="a smaller model for those trials")
    parser.add_argument("--peer_settings", type=json.loads, help="JSON that takes the place of those trials")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--log", type=Path, default=Path("runs/speed.jsonl"), help="delete it to measure anew")
    arguments = parser.parse_args(command_line)
    log = Log(arguments.log)
    for name in arguments.work:
        work = Workload(arguments.model_name, arguments.data, arguments.share or SHARES[name], arguments.llama_cpp)
        print(*compare(log, name, work, arguments), sep="\n", flush=True)


if __name__ == "__main__":
    main()
