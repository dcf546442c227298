"""Whether this machine's logins and ssh key reach the project, tried before anything is rented."""

import shutil
import subprocess
from pathlib import Path

from gzero_jax.errors import UserError
from gzero_jax.io.progress import say
from launch_tpu import bundle
from launch_tpu.gcloud import Failed, Gcloud
from launch_tpu.options import Options


def check_login(gcloud: Gcloud) -> None:
    try:
        gcloud.check_login()
    except Failed as error:
        raise UserError(f"gcloud is not logged in. Run `gcloud auth login`. {error}") from None


def needs_ssh_agent() -> bool:
    """Whether gcloud's key has a passphrase. It refuses one that the agent lacks.

    With several workers, gcloud fails if an agent holds other keys but not its own. Without an agent it only warns. So
    a key that needs none is used without.
    """
    key = Path.home() / ".ssh" / "google_compute_engine"
    if not shutil.which("ssh"):
        raise UserError("ssh is not on the path, and gcloud needs it to reach the hosts. Install OpenSSH.")
    if not key.exists() or _succeeds("ssh-keygen", "-y", "-P", "", "-f", str(key)):
        return False  # gcloud makes a missing key, with no passphrase.
    if not _succeeds("ssh-add", "-T", f"{key}.pub"):
        raise UserError(f"gcloud's ssh key has a passphrase, and is not in the ssh agent. Run `ssh-add {key}`.")
    return True


def check_bucket(options: Options, gcloud: Gcloud, scratch: Path) -> None:
    """With both kinds of login: gcloud's own, and the one that Python's client takes."""
    probe = scratch / "probe"
    probe.write_text("probe")
    try:
        gcloud.upload(probe, f"{options.log_folder}/probe")
        gcloud.remove(f"{options.log_folder}/probe")
    except Failed as error:
        raise UserError(f"Cannot write to {options.config.run.storage_path}. {error}") from None
    try:
        gcloud.check_application_default_login()
    except Failed:
        advice = "Run `gcloud auth application-default login`, which is not the same as `gcloud auth login`."
        if bundle.bucket_inputs(options.config) or options.command in ("eval", "calibrate"):
            raise UserError(f"The checks have to read from the bucket, and cannot. {advice}") from None
        say(f"Note: `gzero status`, `report` and `export` cannot read the bucket from here. {advice}")


def check_project(options: Options, gcloud: Gcloud) -> None:
    launch = options.launch
    if not gcloud.zone_offers_the_slice():
        raise UserError(
            f"{launch.zone} has no {options.slice.name}. "
            f"`gcloud compute tpus accelerator-types list --zone={launch.zone}` says what it has."
        )
    network = launch.network or "default"
    try:
        is_there = "/" in network or gcloud.has_network(network)  # A path names another project's, in a shared VPC.
    except Failed:  # Renting a slice needs no right to see networks.
        is_there = True
    if not is_there:
        raise UserError(f"The project has no network named {network}. Name one in --network, and its --subnetwork.")
    if launch.internal_ips and not launch.tunnel_through_iap:
        say("Note: the hosts are reached at their internal addresses. From outside, add --tunnel_through_iap.")


def _succeeds(*command: str) -> bool:
    return not subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False).returncode
