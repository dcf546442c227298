"""`report`: a run, or several, on one page."""

from gzero_jax.analysis.report.entries import PAGE_BYTES
from gzero_jax.analysis.report.page import render_page
from gzero_jax.analysis.report.record import RunRecord
from gzero_jax.commands import Result
from gzero_jax.config import Config
from gzero_jax.errors import UserError
from gzero_jax.io.files import as_path, check_writable, write_text
from gzero_jax.io.hosts import Hosts
from gzero_jax.runs.folder import RunFolder


def execute(config: Config, hosts: Hosts) -> Result:
    folders = {config.storage.tag: RunFolder.existing(config, hosts)}
    folders |= {name: RunFolder.named(name, "--compare", config, hosts) for name in config.report.compare}
    output = as_path(config.output.output) if config.output.output else config.storage.folder / "report.html"
    check_writable(output)
    if output.suffix in (".json", ".jsonl", ".flags"):
        raise UserError(f"--output={output} looks like a record, which the page would replace. Name an .html file.")
    runs = [
        RunRecord.read(name, folder, PAGE_BYTES // len(folders), len(folders) == 1) for name, folder in folders.items()
    ]
    write_text(output, render_page(runs))
    return Result({"output": str(output), "runs": list(folders)}, f"Wrote {output}")
