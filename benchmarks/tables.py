"""A round's table outside of a run folder."""

from gzero_jax.commands.limits import run_limits
from gzero_jax.commands.workbench import Workbench
from gzero_jax.config import Config
from gzero_jax.engine.policy import JaxPolicy
from gzero_jax.engine.start import start_policy
from gzero_jax.hosts import Hosts
from gzero_jax.method.play import Table
from gzero_jax.method.proposals import load_request
from gzero_jax.policy import Role


def set_table(config: Config) -> tuple[JaxPolicy, Table]:
    bench = Workbench(config, Hosts())
    request = bench.chat.render(load_request(config.proposals.challenger_prompt_file))
    limits = run_limits(config, bench.chat.context, len(request))
    layout = bench.layout(limits)
    policy = start_policy(config, bench.model, layout, bench.chat.stop_rule, bench.progress, trained=Role)
    return policy, Table(policy, bench.chat, config, request, round=1)
