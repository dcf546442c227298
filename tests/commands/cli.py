"""Drives the command line. Every test uses the same sizes, so that each program compiles once."""

import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp

from gzero_jax.main import main
from tests.commands.flag_reads import checking_dispatch

SIZES = [
    "--dtype=float32",
    "--decode_slots=2",
    "--micro_batch_tokens=128",
    "--lora_rank=4",
    "--lora_alpha=6",
    "--max_prompt_tokens=48",
    "--challenger_max_tokens=40",
    "--solver_max_tokens=32",
]
_RECIPE = [
    "--challenger_steps=1",
    "--challenger_batch_size=1",
    "--challenger_group_size=4",
    "--challenger_lr=1e-3",
    "--num_questions=16",
    "--chosen_min_chars=5",
    "--dpo_batch_size=2",
    "--dpo_max_steps=2",
    "--dpo_lr=1e-3",
    "--eval_tasks=",
    "--eval_cache=",  # Tests share their --storage_path.
    "--watch_prompts=1",
]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def data(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def is_refusal(self, *causes):
        """Status 2, and one short line that names the causes."""
        last = self.err.splitlines()[-1] if self.err else ""
        assert (self.status, self.out) == (2, "")
        assert last.startswith("Error: ") and len(last) < 400 and "Traceback" not in self.err
        return all(cause in last for cause in causes)


@contextlib.contextmanager
def on_one_device():
    with mock.patch("gzero_jax.engine.start.jax", mock.Mock(wraps=jax, devices=lambda: jax.devices()[:1])):
        yield


def gzero(*arguments):
    """Runs a command in this process. It sees one device, unless it is given a `--mesh`."""
    has_mesh = any(str(each).startswith("--mesh=") for each in arguments)
    with (
        contextlib.nullcontext() if has_mesh else on_one_device(),
        mock.patch("gzero_jax.main.dispatch", checking_dispatch),
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        status = main(list(map(str, arguments)))
    return Outcome(status, out.getvalue(), err.getvalue())


def command_without(packages, *arguments):
    """The command for a fresh interpreter that cannot find these packages, nor torch, which only slows imports."""
    program = f"""
import runpy, sys
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in {[*packages, "torch"]} else find(name, *rest)
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
runpy.run_module("gzero_jax.main", run_name="__main__")
"""
    return [sys.executable, "-c", program, *map(str, arguments)]


def gzero_without(packages, *arguments):
    done = subprocess.run(command_without(packages, *arguments), capture_output=True, text=True, timeout=900)
    return Outcome(done.returncode, done.stdout, done.stderr)


def shared_cache():
    """For a flag file that names another compilation cache than the tests' own."""
    return f"--compilation_cache={os.environ['G_ZERO_CACHE']}"


def stored_in(folder):
    return [f"--storage_path={folder.parent}", f"--tag={folder.name}"]


def run_flags(talker, folder, *flags):
    model = [f"--model_name={talker}", f"--challenger_prompt_file={talker / 'request.txt'}"]
    return [*model, *SIZES, *_RECIPE, *stored_in(folder), *map(str, flags)]


def run(talker, folder, *flags):
    return gzero(*run_flags(talker, folder, *flags))


def contents(folder, pattern="*"):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob(pattern) if path.is_file()}


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def adapters(folder, number, stage="solver"):
    """Each role's factors as one vector, read by orbax alone; or the fake policy's weights."""
    checkpoint = folder / f"round_{number}" / "checkpoints" / stage
    if (checkpoint / "fake.json").exists():
        return json.loads((checkpoint / "fake.json").read_text())["weights"]
    path = checkpoint / "adapters"
    with ocp.PyTreeCheckpointer() as checkpointer:
        layout = checkpointer.metadata(path).item_metadata.tree
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), layout)
        stored = checkpointer.restore(path, restore_args=as_numpy)
    return {role: np.concatenate([x.ravel() for x in jax.tree.leaves(tree)]) for role, tree in stored.items()}
