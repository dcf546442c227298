"""The launcher's own flags, beside those of the command that it launches."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from gzero_jax.config import CHECK_MODEL, Config
from gzero_jax.config.declare import flag
from gzero_jax.config.learning import with_defaults_for
from gzero_jax.errors import UserError
from gzero_jax.evals.judges.keys import refuse_key_in
from gzero_jax.flags.describe import group_help
from gzero_jax.flags.parse import parse_with
from gzero_jax.hardware.accelerators import Slice
from gzero_jax.io.digest import digest

COMMANDS = ("run", "learn", "sweep", "eval", "calibrate", "dpo")
ACTIONS = {
    "up": "create a slice, run on it, and delete it (the default); the same command goes on watching",
    "status": "say what the slice and the run are doing",
    "logs": "print the end of a host's log",
    "delete": "delete the slice now",
    "check": "check parity and speed on the slice named by --attach",
}
CHECKS = ("model", "data", "judge", "fit")
_LONGEST_FLEX_START_HOURS = 7 * 24


@dataclass(frozen=True)
class LaunchConfig:
    """The launcher (python -m launch_tpu)"""

    zone: str = flag("", "The zone of the slice, such as us-central2-b.")
    project: str = flag("", "The Google Cloud project. Empty takes gcloud's.")
    name: str = flag("", "The name of the slice. Empty makes one from the run folder.")
    attach: str = flag("", "The name of an existing TPU VM to use. It is never deleted.")
    spot: bool = flag(False, "Rent the slice at the spot price, and resume after a preemption.")
    flex_start: bool = flag(False, "Queue for a slice that is not preempted, at about half the on-demand price.")
    reservation: str = flag("", "Take the slice from this reservation.")
    service_account: str = flag("", "The hosts' account, which must be allowed to use the bucket and to delete TPUs.")
    runtime_version: str = flag("", "The TPU VM image. Empty takes the usual one for the chip.")
    network: str = flag("", "The VPC network of the hosts. Empty takes the one named default.")
    subnetwork: str = flag("", "Their subnetwork, if the network does not make one in each region by itself.")
    internal_ips: bool = flag(False, "Give the hosts no external address. They then need Cloud NAT to install.")
    tunnel_through_iap: bool = flag(False, "Reach the hosts through Identity-Aware Proxy, from outside their network.")
    keep: bool = flag(False, "Leave the slice up after the run, until the deadline.")
    deadline_hours: float = flag(24.0, "Delete the slice this long from now at the latest.", above=0)
    idle_minutes: float = flag(30.0, "Delete the slice once nothing has run on it for so long.", above=0)
    outage_minutes: float = flag(60.0, "How long hosts wait for the hub, the bucket or the judge.", at_least=0)
    max_restarts: int = flag(3, "How often in a row a run that crashes is restarted in place.", at_least=0)
    max_relaunches: int = flag(
        3, "How often in a row a lost slice or host is set up again while the run saves nothing new.", at_least=0
    )
    poll_seconds: float = flag(30.0, "How often the launcher and the hosts check on each other.", above=0)
    worker: int = flag(0, "The host whose log to print.", at_least=0)
    skip_checks: tuple[str, ...] = flag((), "What not to try from here before the slice is rented.", choices=CHECKS)
    skip_plan: bool = flag(False, "Skip all checks that need the model, which are model, data and fit.")
    dry_run: bool = flag(False, "Check the fit, give the price, and print every gcloud command without running it.")

    def __post_init__(self) -> None:
        if self.spot + self.flex_start + bool(self.reservation) > 1:
            raise UserError("Set only one of --spot, --flex_start and --reservation.")
        if self.flex_start and self.deadline_hours > _LONGEST_FLEX_START_HOURS:
            raise UserError(f"With --flex_start, --deadline_hours is at most {_LONGEST_FLEX_START_HOURS}.")

    def checks(self, name: str) -> bool:
        return name not in self.skip_checks and (name == "judge" or not self.skip_plan)


@dataclass(frozen=True)
class Options:
    action: str
    command: str
    """What `gzero` does on the hosts."""
    config: Config
    launch: LaunchConfig

    @property
    def slice(self) -> Slice:
        return Slice.named(self.config.cost.accelerator)

    @property
    def storage(self) -> str:
        return self.config.run.storage_path.rstrip("/")

    @property
    def run_folder(self) -> str:
        return f"{self.storage}/{self.config.run.tag.strip('/')}"

    @property
    def result_folders(self) -> list[str]:
        """Wherever the command may save its work."""
        outside_a_run = {"eval": f"{self.storage}/evals", "calibrate": f"{self.storage}/calibrations"}.get(self.command)
        return [self.run_folder, *([self.config.io.output or outside_a_run] if outside_a_run else [])]

    @property
    def run_id(self) -> str:
        return digest(self.run_folder)[:8]

    @property
    def node(self) -> str:
        """The name of the slice, and of its queued resource."""
        words = re.sub(r"[^a-z0-9]+", "-", self.config.run.tag.lower())[:30].strip("-")
        return self.launch.attach or self.launch.name or "-".join(filter(None, ("gzero", words, self.run_id)))

    @property
    def log_folder(self) -> str:
        """The folder in which hosts leave their logs and the outcome, which outlive the slice."""
        return f"{self.storage}/launches/{self.node}"


def parse_options(arguments: Sequence[str]) -> Options:
    config, (launch,), words = parse_with(arguments, [LaunchConfig()])
    actions, commands = ([word for word in words if word in known] for known in (ACTIONS, COMMANDS))
    if stray := [word for word in words if word not in (*actions[:1], *commands[:1])]:
        raise UserError(
            f"Unexpected argument {stray[0]!r}. Give one of the actions {', '.join(ACTIONS)}, "
            f"or a command to launch: {', '.join(COMMANDS)}."
        )
    action = actions[0] if actions else "up"
    command = "check" if action == "check" else commands[0] if commands else "sweep" if config.sweep.is_set else "run"
    refuse_key_in(config.judge.judge_url)
    config = with_defaults_for(command, config)
    if config.engine.emulate:
        raise UserError("--emulate runs on a CPU, and would leave the slice idle. Leave it out.")
    if action == "check" and "model_name" not in config.given:
        config = config.with_flags(model_name=CHECK_MODEL)
    options = Options(action, command, config, launch)
    if not re.fullmatch(r"[a-z]+-[a-z]+\d+-[a-z0-9]+", launch.zone):
        raise UserError(f"--zone must name a zone, such as us-central2-b, not {launch.zone!r}.")
    if not re.fullmatch(r"[a-zA-Z][\w-]{0,62}", options.node, re.ASCII):
        raise UserError(f"A slice's name has only letters, digits and dashes; {options.node!r} does not.")
    if action == "check":
        if not launch.attach:
            raise UserError("check needs --attach: the name of a slice that you have.")
    elif not config.run.storage_path.startswith("gs://"):
        raise UserError(
            "Hosts share no disk, and theirs is deleted with the slice. Set --storage_path=gs://bucket/runs."
        )
    return options


def usage() -> str:
    lines = [
        "Usage: python -m launch_tpu [ACTION] [COMMAND] --zone=ZONE --flagfile=FILE --storage_path=gs://BUCKET/runs",
        "\nActions:",
        *(f"  {name:<8}{words}" for name, words in ACTIONS.items()),
        f"\nCommands: {', '.join(COMMANDS)}. The default is run, or sweep if the flags describe one.",
        group_help(LaunchConfig(), vars(LaunchConfig())),
        "\nAll other flags are those of `gzero COMMAND`. --accelerator names the slice.",
    ]
    return "\n".join(lines)
