"""`check`: parity and speed on the devices at hand."""

import dataclasses
import time
from typing import Any

from gzero_jax.check.describe import describe_parity, describe_speed
from gzero_jax.check.parity import compare_sampling, compare_training
from gzero_jax.commands import Result
from gzero_jax.commands.limits import run_limits
from gzero_jax.config import Config
from gzero_jax.dependencies import require
from gzero_jax.errors import UserError
from gzero_jax.files import as_path, check_writable, write_json
from gzero_jax.hosts import Hosts
from gzero_jax.policy import Role, StopRule
from gzero_jax.pretrained.model import Pretrained
from gzero_jax.pretrained.peft import PeftAdapter
from gzero_jax.progress import Progress, say
from gzero_jax.runs.folder import RunFolder
from gzero_jax.runs.ledger import Entry

SMALL_MODEL = "Qwen/Qwen3-0.6B-Base"
"""Checked where no model is named: a quick download, with the heads of the paper's."""
_PARITY_FAILED = 1


def execute(config: Config, hosts: Hosts) -> Result:
    started = time.monotonic()
    if config.engine.backend == "numpy":
        raise UserError("check compares JAX with NumPy. Leave out --backend=numpy.")
    require("jax", "flax")
    from gzero_jax.check.work import SHORTEST_SEQUENCE, Work, random_adapter
    from gzero_jax.engine.compilation_cache import uncached
    from gzero_jax.engine.peak_rates import matmul_rate, memory_bandwidth
    from gzero_jax.engine.start import choose_layout, load_policy
    from gzero_jax.engine.timing import Timer

    # Nothing is recalled: the kernels have to prove themselves now, and compiling is part of what is measured.
    name = config.model.model_name if "model_name" in config.given else SMALL_MODEL
    config = config.with_flags(model_name=name, compilation_cache="")
    folder = RunFolder(config.storage.folder, config, hosts).check
    check_writable(folder.ledger.path)
    model = Pretrained.open(name).or_random_weights()
    if config.model.adapter:
        adapter = PeftAdapter.open(as_path(config.model.adapter), model.architecture)
    else:
        adapter = random_adapter(model.architecture, config.lora.lora_rank)
    limits = run_limits(config, model.architecture.context)
    limits = dataclasses.replace(limits, sequence=max(limits.sequence, SHORTEST_SEQUENCE))

    with uncached():
        layout, progress = choose_layout(config, model.architecture, limits, hosts), Progress()
        timer = Timer(config.storage.folder / "profile" if config.engine.profile else None, progress)
        policy = load_policy(model, layout, StopRule(frozenset()), progress, timer, hosts)
        policy.set_adapter(Role.SOLVER, adapter.factors, adapter.scale)
        start, work = Entry.start(layout.machine, time.monotonic() - started), Work(policy, timer, limits.sequence)

        # In order of growing memory, since a device reports only its highest peak.
        preferences, dtype = work.score(), layout.target.dtype
        comparisons = compare_training(preferences, work.train(preferences), dtype)
        policy.set_adapter(Role.SOLVER, adapter.factors, adapter.scale)
        sizes = {"decode": layout.batch_sizes[-1], "tail decode": layout.batch_sizes[0]}
        batches = {name: work.decode(name, size) for name, size in sizes.items()}
        bandwidth, flops = memory_bandwidth(layout.target.mesh), matmul_rate(layout.target.mesh, dtype)
        say("Comparing with NumPy")
        comparisons += compare_sampling(policy, model, adapter, batches, dtype)

    data: dict[str, Any] = {
        "model": model.name,
        "random_weights": model.random_weights,
        **layout.as_json(),
        "bandwidth": bandwidth,
        "matmul_rate": flops,
        "speed": {
            name: each
            | {"bandwidth_share": each["bytes_per_second"] / bandwidth, "matmul_share": each["flop_per_second"] / flops}
            for name, each in work.figures.items()
        },
        "parity": {
            each.name: {"value": each.value, "limit": each.limit, "passed": each.passed} for each in comparisons
        },
        "passed": all(each.passed for each in comparisons),
        "run_folder": str(folder.path),
    }
    about = {"name": model.name, "commit": model.commit, "sizes": model.architecture.sizes._asdict()}
    folder.begin(about, {"command": "check"}, layout.as_json())
    hosts.write(folder.ledger.write, [start, *work.entries])
    hosts.write(write_json, folder.path / "summary.json", data)
    lines = [
        f"{model.name}{' with random weights' * model.random_weights} on {layout.describe()}",
        f"Attention: {layout.target.kernels.describe(layout.target.hardware.emulated)}",
        *(f"Left out: {kernel}, because {why}" for kernel, why in layout.kernels_left_out.items()),
        f"\n{describe_speed(data)}\n\n{describe_parity(data)}",
        f"The ledger is in {folder.path}. `gzero cost` takes that folder as its --pilot.",
    ]
    return Result(data, "\n".join(lines), 0 if data["passed"] else _PARITY_FAILED)
