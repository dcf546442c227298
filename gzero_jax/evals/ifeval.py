"""IFEval, by lm-eval's copy of the official checker."""

import contextlib
import functools
import random
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gzero_jax.errors import UserError
from gzero_jax.evals.intervals import Resamples
from gzero_jax.evals.task import Grades, Problem, Responses, Task


def grade(task: Task, responses: Responses) -> Grades:
    checked: list[dict[str, list[bool]]] = [
        follows(problem, rows[0].text("response")) if rows else {"strict": [], "loose": []}
        for problem, rows in zip(task.problems, responses, strict=True)
    ]
    resamples, scores = Resamples(task.name, len(checked)), {}
    for mode in ("strict", "loose"):
        followed = [each[mode] for each in checked]
        whole = [bool(each) and all(each) for each in followed]
        scores[f"prompt_{mode}"] = resamples.share(whole, list(map(bool, followed)))
        scores[f"instruction_{mode}"] = resamples.share(list(map(sum, followed)), list(map(len, followed)))
    verdicts = [{"prompt": p.prompt, **each} for p, each in zip(task.problems, checked, strict=True) if each["strict"]]
    return Grades(scores, verdicts)


def follows(problem: Problem, response: str) -> dict[str, list[bool]]:
    """Whether the response follows each of the problem's instructions."""
    row, checker = problem.row, _checker()
    example = checker.InputExample(0, row.nested("instruction_id_list"), problem.prompt, row.nested("kwargs"))
    state, results = random.getstate(), {}
    try:
        for mode in ("strict", "loose"):
            random.seed(0)  # Where an instruction's arguments are out of range, the checker draws others.
            test = getattr(checker, f"test_instruction_following_{mode}")
            results[mode] = test(example, response).follow_instruction_list
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise row.error(f"IFEval's checker does not take this row's instructions ({error!r:.100}).") from None
    finally:
        random.setstate(state)
    return results


def look_for_tables(folders: Iterable[Path]) -> None:
    import nltk

    nltk.data.path += [str(tables) for folder in folders if (tables := folder / "nltk_data").is_dir()]


@functools.cache
def _checker() -> Any:
    import langdetect
    import nltk

    langdetect.DetectorFactory.seed = 0
    with contextlib.redirect_stdout(sys.stderr):  # This import downloads NLTK's sentence tables, and says so.
        from lm_eval.tasks.ifeval import utils
    try:
        nltk.data.find("tokenizers/punkt_tab")
    except LookupError:
        raise UserError(
            "IFEval needs NLTK's punkt_tab, which could not be downloaded. Fetch it elsewhere with "
            "`python -m nltk.downloader -d nltk_data punkt_tab`, and put that folder beside --eval_data."
        ) from None
    return utils
