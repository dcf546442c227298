"""`check`: parity and speed on the devices at hand."""

import dataclasses
import time
from collections.abc import Mapping
from typing import Any

from gzero_jax.check.parity import compare_sampling, compare_training
from gzero_jax.commands import Result
from gzero_jax.config import CHECK_MODEL, Config
from gzero_jax.dependencies import require
from gzero_jax.errors import UserError
from gzero_jax.fallback.decoder import NumpyDecoder
from gzero_jax.hardware.accelerators import GIB
from gzero_jax.io.files import as_path
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import Progress, as_table, say
from gzero_jax.policy import Role, StopRule
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.pretrained.peft import PeftAdapter
from gzero_jax.pretrained.quantization import as_computed
from gzero_jax.runs.accounting.ledger import LedgerEntry
from gzero_jax.runs.opening import begin_run, folder_at
from gzero_jax.session.limits import run_limits

_PARITY_FAILED = 1
_HEAD = ("", "tokens", "ms a step", "tokens/s", "of bandwidth", "of matmul rate", "compile s", "peak GiB", "estimated")


def execute(config: Config, hosts: Hosts) -> Result:
    started = time.monotonic()
    if config.engine.backend == "numpy":
        raise UserError("check compares JAX with NumPy. Leave out --backend=numpy.")
    require("jax", "flax")
    from gzero_jax.check.measurements import SHORTEST_SEQUENCE, Measurements, random_adapter
    from gzero_jax.check.timing import Timer, matmul_rate, memory_bandwidth
    from gzero_jax.engine.compilation_cache import uncached
    from gzero_jax.engine.start import load_base_policy, plan_execution

    # Nothing is cached: the kernels have to prove themselves now, and compiling is part of what is measured.
    name = config.model.model_name if "model_name" in config.given else CHECK_MODEL
    config = config.with_flags(model_name=name, compilation_cache="")
    folder = folder_at(config, hosts).check
    folder.ledger.file.check_writable()
    model = PretrainedModel.open(name).or_random_weights()
    if config.model.adapter:
        adapter = PeftAdapter.open(as_path(config.model.adapter), model)
    else:
        adapter = random_adapter(model.architecture, config.lora.lora_rank)
    limits = run_limits(config, model.architecture.context_length)
    limits = dataclasses.replace(limits, sampled=max(limits.sampled, SHORTEST_SEQUENCE))

    with uncached():
        plan = plan_execution(config.engine, config.lora, model.architecture, limits, hosts)
        progress = Progress()
        timer = Timer(config.profile_folder, progress)
        policy = load_base_policy(model, plan, StopRule(frozenset()), progress, timer, hosts)
        policy.set_adapter(Role.SOLVER, adapter.factors, adapter.scale)
        start = LedgerEntry.start(plan.machine, time.monotonic() - started)
        measurements = Measurements(policy, timer, limits.sampled)

        # In order of growing memory, since a device reports only its highest peak.
        examples = measurements.score()
        dtype = plan.mesh_context.dtype
        comparisons = compare_training(examples, measurements.train(examples), dtype)
        policy.set_adapter(Role.SOLVER, adapter.factors, adapter.scale)
        sizes = {"decode": plan.batch_sizes[-1], "tail decode": plan.batch_sizes[0]}
        batches = {name: measurements.decode(name, size) for name, size in sizes.items()}
        bandwidth = memory_bandwidth(plan.mesh_context.mesh)
        flops = matmul_rate(plan.mesh_context.mesh, dtype)
        say("Comparing with NumPy")
        tensors = as_computed(model.tensors, config.engine.quantize)
        numpy = NumpyDecoder(model.stored_architecture, tensors, keep_weights=False)  # So any model fits the host.
        comparisons += compare_sampling(policy, numpy, adapter, batches, dtype)

    data: dict[str, Any] = {
        "model": model.name,
        "random_weights": model.random_weights,
        **plan.as_json(),
        "bandwidth": bandwidth,
        "matmul_rate": flops,
        "speed": {
            name: each
            | {"bandwidth_share": each["bytes_per_second"] / bandwidth, "matmul_share": each["flop_per_second"] / flops}
            for name, each in measurements.figures.items()
        },
        "parity": {
            each.name: {"value": each.value, "limit": each.limit, "passed": each.passed} for each in comparisons
        },
        "passed": all(each.passed for each in comparisons),
        "run_folder": str(folder.path),
    }
    begin_run(folder, model.as_json(), {"command": "check"}, plan.as_json(), plugin="")
    folder.ledger.write([start, *measurements.entries])
    (folder.path / "summary.json").write_json(data)
    lines = [
        f"{model.name}{' with random weights' * model.random_weights} on {plan.describe()}",
        f"Attention: {plan.mesh_context.kernels.describe(plan.mesh_context.hardware.emulated)}",
        *(f"Left out: {kernel}, because {why}" for kernel, why in plan.kernels_left_out.items()),
        f"\n{_describe_speed(data)}\n\n{_describe_parity(data)}",
        f"The ledger is in {folder.path}. `gzero cost` takes that folder as its --pilot.",
    ]
    return Result(data, "\n".join(lines), 0 if data["passed"] else _PARITY_FAILED)


def _describe_speed(data: Mapping[str, Any]) -> str:
    rows = [
        (
            name,
            f"{figures['tokens_per_step']:,}",
            f"{1000 * figures['step_seconds']:,.1f}",
            f"{figures['tokens_per_second']:,.0f}",
            f"{figures['bandwidth_share']:.0%}",
            f"{figures['matmul_share']:.0%}",
            f"{figures['compile_seconds']:.1f}",
            f"{figures['peak_bytes'] / GIB:.2f}",
            f"{figures['estimated_peak_bytes'] / GIB:.2f}",
        )
        for name, figures in data["speed"].items()
    ]
    basis = "Emulated, so these are this CPU's figures and not the chip's" if data["emulated"] else "Measured"
    rates = (
        f"memory reads at {data['bandwidth'] / 1e9:,.1f} GB/s, matmuls run at {data['matmul_rate'] / 1e12:,.2f} TFLOP/s"
    )
    return f"{basis}: {rates}.\n{as_table([_HEAD, *rows])}\nA peak is the most that one device has held up to that row."


def _describe_parity(data: Mapping[str, Any]) -> str:
    lines = [
        f"{'ok    ' if each['passed'] else 'FAILED'} {name}: {each['value']:.3g}, to be under {each['limit']:.3g}"
        for name, each in data["parity"].items()
    ]
    advice = "Parity FAILED. Try --packed_attention=xla --paged_attention=xla --grouped_matmul=xla, or --dtype=float32."
    return "\n".join([*lines, "Parity holds." if data["passed"] else advice])
