from pathlib import Path

from gzero_jax.commands import COMMANDS
from gzero_jax.flags.describe import as_markdown

DOCS = Path(__file__).parents[1] / "docs"


def test_the_page_of_flags_is_current():
    assert (DOCS / "flags.md").read_text(encoding="utf-8") == as_markdown() + "\n", "run `make docs`"


def test_every_command_has_a_section():
    page = (DOCS / "commands.md").read_text(encoding="utf-8")
    assert [name for name in COMMANDS if f"\n## `{name}`\n" not in page] == []
