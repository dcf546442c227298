import re
from pathlib import Path

from gzero_jax.api import flags
from gzero_jax.api.declare import as_python
from gzero_jax.commands import COMMANDS
from gzero_jax.config import Config
from gzero_jax.flags.describe import as_markdown
from gzero_jax.flags.parse import ALIASES
from gzero_jax.runs.describe import METRICS
from launch_tpu.options import LaunchConfig

DOCS = Path(__file__).parents[1] / "docs"


def test_the_page_of_flags_is_current():
    assert (DOCS / "flags.md").read_text(encoding="utf-8") == as_markdown(LaunchConfig()) + "\n", "run `make docs`"


def test_the_keyword_arguments_are_current():
    assert Path(flags.__file__).read_text(encoding="utf-8") == as_python() + "\n", "run `make docs`"


def test_the_reference_names_every_command():
    table = "".join(re.findall(r"^\| ([^|]*)", (DOCS / "reference.md").read_text(encoding="utf-8"), re.MULTILINE))
    assert [name for name in COMMANDS if f"`{name}`" not in table] == []


def test_the_manual_calls_the_probes_metrics_what_the_terminal_does():
    rows = re.findall(r"^\| ([^|]*) \| ([^|]*) \|", (DOCS / "self_play.md").read_text(encoding="utf-8"), re.MULTILINE)
    named = {key: names for names, keys in rows for key in re.findall(r"`(\w+)`", keys) if key in METRICS}
    assert len(named) == 10 and all(METRICS[key].name in names for key, names in named.items())


def test_the_manual_names_only_flags_that_exist():
    ours = {*Config().flags(), *ALIASES, *vars(LaunchConfig()), "flagfile", "help", "helpfull", "flag", "nofill_tails"}
    for page in (DOCS.parent / "README.md", *DOCS.glob("*.md")):
        assert set(re.findall(r"`--(\w+)[=`]", page.read_text(encoding="utf-8"))) <= ours, page.name


def test_every_link_within_the_docs_leads_somewhere():
    broken = []
    for page in (DOCS.parent / "README.md", DOCS.parent / "CHANGELOG.md", *DOCS.glob("*.md")):
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
