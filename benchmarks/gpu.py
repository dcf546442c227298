"""All that a borrowed GPU should measure, in one go: `gzero check`, then speed beside transformers and PEFT.

The model has Qwen3-8B's shape and random weights, so nothing is downloaded. Each figure is printed and saved as it
comes, and what has not finished within --minutes is given up. Other flags go to gzero.
"""

import argparse
import json
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.speed.workloads import RandomWorkload
from gzero_jax.commands import dispatch
from gzero_jax.errors import first_line
from gzero_jax.flags.parse import parse
from gzero_jax.io.files import write_json
from gzero_jax.io.rows import read_rows
from gzero_jax.main import exit_status

QWEN3_8B = {
    "model_type": "qwen3",
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "rope_theta": 1e6,
}
_OURS = "gzero-jax"
_WORK = ("score", "sample", "dpo")
# Of the time. Ours goes mostly into compiling, which the peers do not need.
_OUR_SHARE = 0.75
# The likely best of each work comes first, in case the time runs out.
_PEERS: list[tuple[str, str, str, dict[str, int]]] = [
    ("score", "transformers", "score", {"batch": 32}),
    ("sample", "transformers", "sample", {"batch": 256}),
    ("dpo", "PEFT", "peft_dpo", {"batch": 4}),
    ("score", "transformers", "score", {"batch": 16}),
    ("dpo", "PEFT", "peft_dpo", {"batch": 2}),
    ("sample", "transformers", "sample", {"batch": 256, "batch_tokens": 2048}),
]

Turns = Iterator[tuple[str, str, Mapping[str, Any]]]
"""The work, who did it, and the figures."""


def check_turns(work: RandomWorkload, output: Path, flags: list[str]) -> Turns:
    place = [f"--model_name={work.model_name}", f"--storage_path={output.parent}", f"--tag={output.name}"]
    result = dispatch("check", parse([*place, *flags])[0])
    print(result.text, flush=True)
    yield "check", _OURS, {"passed": result.data["passed"]}


def our_turns(work: RandomWorkload, _: Path, flags: list[str]) -> Turns:
    from benchmarks.speed import ours

    for name, figures in ours.all_on_one_policy(work, parse(flags)[0]):
        yield name, _OURS, figures


def peers_turns(work: RandomWorkload, *_: object) -> Turns:
    from benchmarks.speed import on_torch

    dtype = "bfloat16" if on_torch.DEVICE == "cuda" else "float32"
    on_torch.generate(on_torch.load(work, dtype), [(0, 1)], [2], 1.0, [], 1)  # Its libraries start at the first call.
    for name, peer, function, settings in _PEERS:
        try:
            yield name, f"{peer} {settings}", getattr(on_torch, function)(work, dtype, **settings)
        except Exception as error:  # A batch that is too large must not cost the others their turn.
            print(f"{name}: {peer} {settings} failed: {first_line(error)}", flush=True)


def record(turns: Callable[..., Turns], work: RandomWorkload, output: Path, flags: list[str]) -> None:
    def write_each() -> int:
        for name, who, figures in turns(work, output, flags):
            print(f"{name}: {who}: {json.dumps(figures)}", flush=True)
            with (output / "speed.jsonl").open("a") as log:
                print(json.dumps({"work": name, "who": who, **figures}), file=log)
        return 0

    sys.exit(exit_status(write_each))


def summarise(rows: list[Mapping[str, Any]]) -> bool:
    """Prints the ratios. Returns whether parity held and every ratio is there."""
    is_whole = any(row.get("passed") for row in rows)
    for name in _WORK:
        ours = next((row for row in rows if (row["work"], row["who"]) == (name, _OURS)), None)
        peers = [row for row in rows if row["work"] == name and row["who"] != _OURS]
        if ours and peers:
            best = min(peers, key=lambda row: row["seconds"])
            print(f"{name}: {_OURS} runs at {best['seconds'] / ours['seconds']:.2f}x the speed of {best['who']}")
        else:
            print(f"{name}: no ratio, because {'the peer' if ours else _OURS} did not finish")
            is_whole = False
    return is_whole


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__, allow_abbrev=False)
    parser.add_argument("--model_name", default="", help="a folder with another config.json")
    parser.add_argument("--share", type=float, default=1.0, help="how much of each workload to run")
    parser.add_argument("--minutes", type=float, default=7.75)
    parser.add_argument("--output", type=Path, default=Path("runs/gpu"))
    arguments, flags = parser.parse_known_args()
    parse(flags)
    started = time.monotonic()
    output = arguments.output.resolve()
    if not arguments.model_name:
        write_json(output / "model" / "config.json", QWEN3_8B)
    work = RandomWorkload(arguments.model_name or str(output / "model"), "", arguments.share)
    output.mkdir(parents=True, exist_ok=True)
    (output / "speed.jsonl").write_text("")

    # One process after the other, so that each has all of the GPU's memory, and starts with nothing compiled.
    for turns, share in ((check_turns, _OUR_SHARE), (our_turns, _OUR_SHARE), (peers_turns, 1)):
        process = multiprocessing.get_context("spawn").Process(target=record, args=(turns, work, output, flags))
        process.start()
        process.join(started + 60 * arguments.minutes * share - time.monotonic())
        if process.is_alive():
            print(f"Out of time after {time.monotonic() - started:.0f} s. Raise --minutes.", flush=True)
            process.kill()
            process.join()
    is_whole = summarise([row.fields for row in read_rows(output / "speed.jsonl")])
    print(f"That took {time.monotonic() - started:.0f} s. The figures are in {output}.")
    return 0 if is_whole else 1


if __name__ == "__main__":
    sys.exit(exit_status(main))
