"""Lists, frames and datasets in the place of files."""

import datasets
import numpy as np
import pandas as pd
import pytest

import gzero_jax
from gzero_jax.api.calls import config_from
from tests.commands import cli
from tests.learning.conftest import PAGES, SIZES

ROWS = [{"question": "Why\u2028tea?", "hint": None, "n": 1}, {"question": "007", "hint": "語", "n": 2}]


@pytest.mark.parametrize("kind", [list, iter, pd.DataFrame, datasets.Dataset.from_list])
def test_each_kind_of_table_gives_the_same_file(kind, tmp_path):
    file = config_from({"questions": kind(ROWS), "storage_path": tmp_path}).rollouts.questions
    (written,) = tmp_path.glob(".inputs/*/questions.jsonl")
    assert file == str(written) and cli.read_rows(written) == ROWS


def test_a_run_on_rows_resumes_with_the_same_rows_and_refuses_others(talker, learner, tmp_path):
    test = pd.DataFrame({"prompt": [f"Where do owls nest on day {n}?" for n in range(20)], "answer": "tea"})
    flags = dict(each[2:].split("=") for each in SIZES) | {"model_name": talker, "storage_path": tmp_path, "tag": "run"}
    flags |= {"eval_tasks": {"owls": test}, "eval_match": "contains"}
    first = gzero_jax.learn(documents=list(PAGES.values()), **flags)
    assert first["rounds"][0]["eval"]["owls"]["prompted"]["accuracy"] == 100
    learner.prompts.clear()
    assert gzero_jax.learn(documents=pd.Series(PAGES.values()), **flags)["rounds"] == first["rounds"]
    assert cli.gzero(f"--flagfile={tmp_path / 'run/config.flags'}").status == 0 and not learner.prompts
    with pytest.raises(gzero_jax.UserError, match="--redo"):
        gzero_jax.learn(documents=list(PAGES.values())[:1], **flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"questions": []}, "no rows"),
        ({"questions": 3}, "a list of rows"),
        ({"documents": [__file__]}, "no file's name"),
        ({"input": ["Why?"]}, r"input\[0\] must be a dictionary"),
        ({"input": [{"prompt": np.arange(2)}, {"prompt": object()}]}, r"input\[1\] holds"),
        ({"questions": datasets.DatasetDict()}, "one split"),
        ({"eval_tasks": {"../up": ROWS}}, "one word"),
    ],
)
def test_what_is_no_table_is_refused_before_anything_is_written(flags, message, tmp_path):
    with pytest.raises(gzero_jax.UserError, match=message):
        config_from({**flags, "storage_path": tmp_path})
    assert not list(tmp_path.iterdir())


def test_dpo_plan_and_cost_can_be_called(talker, fake_engine, tmp_path):
    pairs = [{"prompt": "Tea?", "chosen": "Yes.", "rejected": "No."}]
    result = gzero_jax.dpo(model_name=talker, input=pairs, storage_path=tmp_path)
    assert result["rounds"][0]["solver"]["steps"] == 1
    assert gzero_jax.cost(result["run_folder"])["source"] == "ledger"
    assert gzero_jax.plan(model_name=talker, accelerator="v5litepod-4", estimate=True, eval_tasks=[])["fits"]
