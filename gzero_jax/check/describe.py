"""A check's result as text."""

from collections.abc import Mapping
from typing import Any

from gzero_jax.hardware.accelerators import GIB
from gzero_jax.io.progress import as_table

_HEAD = ("", "tokens", "ms a step", "tokens/s", "of bandwidth", "of matmul rate", "compile s", "peak GiB", "estimated")


def describe_speed(data: Mapping[str, Any]) -> str:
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


def describe_parity(data: Mapping[str, Any]) -> str:
    lines = [
        f"{'ok    ' if each['passed'] else 'FAILED'} {name}: {each['value']:.3g}, to be under {each['limit']:.3g}"
        for name, each in data["parity"].items()
    ]
    advice = "Parity FAILED. Try --packed_attention=xla --paged_attention=xla --grouped_matmul=xla, or --dtype=float32."
    return "\n".join([*lines, "Parity holds." if data["passed"] else advice])
