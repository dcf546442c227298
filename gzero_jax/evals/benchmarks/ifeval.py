"""IFEval, by lm-eval's copy of the official checker."""

import contextlib
import functools
import importlib
import logging
import random
import sys
from pathlib import Path

from gzero_jax.dependencies import require_extra
from gzero_jax.errors import UserError
from gzero_jax.evals.intervals import Bootstrap
from gzero_jax.evals.judges.cached import CachedJudge
from gzero_jax.evals.task import Benchmark, Grades, Problem, Responses, Source, Task
from gzero_jax.io import process
from gzero_jax.io.files import in_bucket

_SYSTEM_PROMPT = "Do exactly what the user's instructions say."


def grade(task: Task, responses: Responses, _: CachedJudge | None) -> Grades:
    checked: list[dict[str, list[bool]]] = [
        follows(problem, rows[0].text("response")) if rows else {"strict": [], "loose": []}
        for problem, rows in zip(task.problems, responses, strict=True)
    ]
    bootstrap = Bootstrap(task.name, len(checked))
    scores = {}
    for mode in ("strict", "loose"):
        followed = [each[mode] for each in checked]
        whole = [bool(each) and all(each) for each in followed]
        scores[f"prompt_{mode}"] = bootstrap.share(whole, list(map(bool, followed)))
        scores[f"instruction_{mode}"] = bootstrap.share(list(map(sum, followed)), list(map(len, followed)))
    both = zip(task.problems, checked, strict=True)
    verdicts = [{"prompt": problem.recorded_prompt, **each} for problem, each in both if each["strict"]]
    return Grades(scores, verdicts)


def follows(problem: Problem, response: str) -> dict[str, list[bool]]:
    """Whether the response follows each of the problem's instructions."""
    from langdetect import DetectorFactory
    from lm_eval.tasks.ifeval import utils as checker

    row = problem.row
    example = checker.InputExample(0, row.nested("instruction_id_list"), problem.prompt, row.nested("kwargs"))
    state, detector_seed = random.getstate(), DetectorFactory.seed
    DetectorFactory.seed = 0
    results = {}
    try:
        for mode in ("strict", "loose"):
            random.seed(0)  # Where an instruction's arguments are out of range, the checker draws others.
            test = getattr(checker, f"test_instruction_following_{mode}")
            results[mode] = test(example, response).follow_instruction_list
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise row.error(f"IFEval's checker does not take this row's instructions ({error!r:.100}).") from None
    finally:
        random.setstate(state)
        DetectorFactory.seed = detector_seed
    return results


def _load_checker(task: Task, file: Path | None) -> Task:
    """Imports the checker. NLTK's tables may be in an `nltk_data` folder beside the local data, or one folder up."""
    require_extra("ifeval", "`ifeval` in --eval_tasks", "lm_eval", "nltk", "langdetect")
    import nltk

    folders = file.absolute().parents[:2] if file and not in_bucket(file) else ()
    for tables in (folder / "nltk_data" for folder in folders):
        if tables.is_dir():
            nltk.data.path.append(str(tables))
            process.on_return(functools.partial(nltk.data.path.remove, str(tables)))
    with contextlib.redirect_stdout(sys.stderr):  # This import downloads NLTK's sentence tables, and says so.
        importlib.import_module("lm_eval.tasks.ifeval.utils")
    # It would print every answer whose language it cannot tell, with any terminal codes in it.
    logger = logging.getLogger("lm_eval.tasks.ifeval.instructions")
    process.on_return(functools.partial(setattr, logger, "disabled", logger.disabled))
    logger.disabled = True
    try:
        nltk.data.find("tokenizers/punkt_tab")
    except LookupError:
        raise UserError(
            "IFEval needs NLTK's punkt_tab, which could not be downloaded. Fetch it elsewhere with "
            "`python -m nltk.downloader -d nltk_data punkt_tab`, and put that folder beside --eval_data."
        ) from None
    return task


BENCHMARK = Benchmark(
    title="IFEval",
    source=Source(
        "google/IFEval",
        size=541,
        columns=("instruction_id_list", "kwargs"),
        local_names=("ifeval", "ifeval_input_data", "input_data", "prompts"),
        file="ifeval_input_data.jsonl",
        recognises=lambda row: row.has("instruction_id_list"),
    ),
    grade=grade,
    check=lambda problem: follows(problem, ""),
    system_prompt=lambda _: _SYSTEM_PROMPT,
    prepare=_load_checker,
)
