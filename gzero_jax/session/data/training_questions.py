"""The user's training questions, which `eval` keeps out of a test's score."""

from gzero_jax.config import Config
from gzero_jax.io.files import as_path, exists
from gzero_jax.io.rows import read_rows
from gzero_jax.runs.folder import RunFolder
from gzero_jax.runs.stages import POOL
from gzero_jax.session.data.material import read_user_files
from gzero_jax.text.overlap import user_text
from gzero_jax.text.pairs import PAIR_KEYS, read_pair


def questions_in(config: Config) -> list[str]:
    """Those of `--questions`."""
    questions = read_user_files(config.rollouts)[0] if config.rollouts.questions else []
    return [each.text for each in questions]


def questions_of(run: RunFolder) -> list[str]:
    """Those that a run was given, in `--questions` or as the prompts of `dpo`'s pairs."""
    if run.questions_file.exists():
        return [row.text("prompt") for row in run.questions_file.read_rows()]
    # 0.4.0 and 0.5.0 kept no copy. The pools have all of the questions that were trained on.
    recorded = run.recorded_config()
    if run.manifest()["inputs"].get("command") != "dpo":
        rounds = run.rounds_with(POOL) if recorded.rollouts.questions else []
        return [entry.question for number in rounds for entry in run.stream_pool(number)]
    pairs = as_path(recorded.io.input)
    return [user_text(read_pair(row).prompt) for row in read_rows(pairs, PAIR_KEYS)] if exists(pairs) else []
