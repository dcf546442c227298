import re
from pathlib import Path

from gzero_jax.api import flags
from gzero_jax.api.declare import as_python
from gzero_jax.commands import COMMANDS
from gzero_jax.flags.describe import as_markdown
from launch_tpu.options import LaunchConfig

DOCS = Path(__file__).parents[1] / "docs"


def test_the_page_of_flags_is_current():
    assert (DOCS / "flags.md").read_text(encoding="utf-8") == as_markdown(LaunchConfig()) + "\n", "run `make docs`"


def test_the_keyword_arguments_are_current():
    assert Path(flags.__file__).read_text(encoding="utf-8") == as_python() + "\n", "run `make docs`"


def test_every_command_has_a_section():
    headings = "".join(re.findall(r"^## .*", (DOCS / "commands.md").read_text(encoding="utf-8"), re.MULTILINE))
    assert [name for name in COMMANDS if f"`{name}`" not in headings] == []


def test_every_link_within_the_docs_leads_somewhere():
    broken = []
    for page in (DOCS.parent / "README.md", *DOCS.glob("*.md")):
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
