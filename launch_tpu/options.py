"""The launcher's own flags, beside those of the run."""

import argparse
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from gzero_jax.config import CHECK_MODEL, Config
from gzero_jax.errors import UserError
from gzero_jax.flags.parse import parse
from gzero_jax.hardware.slices import Slice
from gzero_jax.io.digest import digest

ACTIONS = {
    "up": "create a slice, run on it, and delete it (the default); the same command goes on watching",
    "status": "say what the slice and the run are doing",
    "logs": "print the end of a host's log",
    "delete": "delete the slice now",
    "check": "check parity and speed on the slice named by --attach",
}


@dataclass(frozen=True)
class Options:
    action: str
    config: Config
    zone: str
    project: str
    name: str
    attach: str
    spot: bool
    reservation: str
    service_account: str
    runtime_version: str
    keep: bool
    deadline_hours: float
    max_restarts: int
    poll_seconds: float
    worker: int
    skip_plan: bool
    dry_run: bool

    @property
    def slice(self) -> Slice:
        return Slice.named(self.config.plan.accelerator)

    @property
    def run_folder(self) -> str:
        return f"{self.config.storage.storage_path.rstrip('/')}/{self.config.storage.tag.strip('/')}"

    @property
    def run_id(self) -> str:
        return digest(self.run_folder)[:8]

    @property
    def node(self) -> str:
        """The name of the slice, and of its queued resource."""
        words = re.sub(r"[^a-z0-9]+", "-", self.config.storage.tag.lower())[:30].strip("-")
        return self.attach or self.name or "-".join(filter(None, ("gzero", words, self.run_id)))

    @property
    def log_folder(self) -> str:
        """The folder in which hosts leave their logs and the outcome, which outlive the slice."""
        return f"{self.config.storage.storage_path.rstrip('/')}/launches/{self.node}"


def parse_options(arguments: Sequence[str]) -> Options:
    own, rest = _parser().parse_known_args(arguments)
    config, words = parse(rest)
    action, *stray = words or ["up"]
    if action not in ACTIONS or stray:
        raise UserError(f"Unexpected argument {(stray or [action])[0]!r}. The actions are {', '.join(ACTIONS)}.")
    if config.engine.emulate:
        raise UserError("--emulate runs on a CPU, and would leave the slice idle. Leave it out.")
    if action == "check" and "model_name" not in config.given:  # The hosts get every flag, as if it were given.
        config = config.with_flags(model_name=CHECK_MODEL)
    options = Options(action, config, **vars(own))
    if not re.fullmatch(r"[a-z]+-[a-z]+\d+-[a-z0-9]+", options.zone):
        raise UserError(f"--zone must name a zone, such as us-central2-b, not {options.zone!r}.")
    if not re.fullmatch(r"[a-zA-Z][\w-]{0,62}", options.node, re.ASCII):
        raise UserError(f"A slice's name has only letters, digits and dashes; {options.node!r} does not.")
    if not (
        0 < options.deadline_hours < math.inf and 0 < options.poll_seconds < math.inf and options.max_restarts >= 0
    ):
        raise UserError("--deadline_hours and --poll_seconds must be above 0, and --max_restarts at least 0.")
    if options.spot and options.reservation:
        raise UserError("Set --spot or --reservation, not both.")
    if action == "check":
        if not options.attach:
            raise UserError("check needs --attach: the name of a slice that you have.")
    elif not config.storage.storage_path.startswith("gs://"):
        raise UserError(
            "Hosts share no disk, and theirs is deleted with the slice. Set --storage_path=gs://bucket/runs."
        )
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m launch_tpu",
        usage="%(prog)s [ACTION] --zone=ZONE --flagfile=FILE --storage_path=gs://BUCKET/runs [--flag=value ...]",
        description="\n".join(f"{name:<8}{words}" for name, words in ACTIONS.items()),
        epilog="All other flags are those of `gzero run`. --accelerator names the slice.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--zone", default="", help="the zone of the slice, such as us-central2-b")
    add("--project", default="", help="the Google Cloud project; default: gcloud's")
    add("--name", default="", help="the name of the slice; default: made from the run folder")
    add("--attach", default="", metavar="NAME", help="use this existing TPU VM, and never delete it")
    add("--spot", action="store_true", help="rent the slice at the spot price, and resume after a preemption")
    add("--reservation", default="", metavar="NAME", help="take the slice from this reservation")
    add(
        "--service_account",
        default="",
        metavar="EMAIL",
        help="the hosts' account, which must be allowed to use the bucket and to delete TPUs",
    )
    add("--runtime_version", default="", help="the TPU VM image; default: the usual one for the chip")
    add("--keep", action="store_true", help="leave the slice up after the run, until the deadline")
    add("--deadline_hours", type=float, default=24, help="delete the slice this long from now at the latest (24)")
    add("--max_restarts", type=int, default=3, help="how often to restart a run that keeps crashing (3)")
    add("--poll_seconds", type=float, default=30, help="how often the launcher and the hosts check on each other (30)")
    add("--worker", type=int, default=0, help="the host whose log to print (0)")
    add("--skip_plan", action="store_true", help="do not first check that the run fits")
    add("--dry_run", action="store_true", help="print every command, and run none")
    return parser
