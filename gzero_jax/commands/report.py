"""`report`: a run, or several, on one page."""

from collections.abc import Mapping, Sequence

from gzero_jax.analysis.compare import ABOUT, Contender, compare, describe_flags, differing_flags, flags_of
from gzero_jax.analysis.report.entries import PAGE_BYTES
from gzero_jax.analysis.report.page import Compared, render_page
from gzero_jax.analysis.report.record import RunRecord
from gzero_jax.commands import Result
from gzero_jax.config import Config
from gzero_jax.errors import UserError
from gzero_jax.io.files import as_path, check_writable, write_text
from gzero_jax.io.hosts import Hosts
from gzero_jax.plugin import Grade, Plugin
from gzero_jax.runs.folder import RunFolder
from gzero_jax.runs.opening import run_named, runs_named, tags_in


def execute(config: Config, hosts: Hosts) -> Result:
    tags, others = tags_in(config, hosts), config.io.compare
    sides = {",".join(tags): runs_named(tags, "--tag", config, hosts)}
    # Against a group of seeds, the others are a group too.
    groups = [others] if others and len(next(iter(sides.values()))) > 1 else [[name] for name in others]
    sides |= {",".join(names): runs_named(names, "--compare", config, hosts) for names in groups}
    folders = {
        name if len(side) == 1 else f"{run.path.parent.name}/{run.path.name}": run
        for name, side in sides.items()
        for run in side
    }
    first = run_named(tags[0], "--tag", config, hosts, or_job=True).path.path
    output = as_path(config.io.output) if config.io.output else first / "report.html"
    check_writable(output)
    if output.suffix in (".json", ".jsonl", ".flags"):
        raise UserError(f"--output={output} looks like a record, which the page would replace. Name an .html file.")
    runs = [RunRecord.read(name, folder, PAGE_BYTES // len(folders)) for name, folder in folders.items()]
    grade = Plugin.load(config.rollouts.plugin, config.functions, hosts).grade
    write_text(output, render_page(runs, _comparisons(sides, grade)))
    return Result({"output": str(output), "runs": list(folders)}, f"Wrote {output}")


def _comparisons(sides: Mapping[str, Sequence[RunFolder]], grade: Grade | None) -> list[Compared]:
    """The first side against each of the others."""
    (name, ours), *others = sides.items()
    comparisons = []
    for other_name, theirs in others:
        title = f"{name} against {other_name}"
        try:
            own, other = ([Contender.read(run, round=0) for run in side] for side in (ours, theirs))
            comparison = compare(own, other, grade)
            comparisons.append(Compared(title, describe_flags(comparison[ABOUT]["flags"]), comparison))
        except UserError as error:
            flags = differing_flags(*(list(map(flags_of, side)) for side in (ours, theirs)))
            comparisons.append(Compared(title, describe_flags(flags), refusal=str(error)))
    return comparisons
