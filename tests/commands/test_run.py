import json
import math
import re

import numpy as np
import pytest

from gzero_jax.flags.parse import parse
from tests.commands import cli

pytestmark = pytest.mark.integration

GRPO_METRICS = "step reward_mean delta_mean_valid valid_frac penalty_mean length_penalty_mean hint_len_mean_chars"
DPO_METRICS = "solver_dpo/step solver_dpo/lr dpo_loss accuracy margin chosen_reward rejected_reward"


@pytest.mark.parametrize("number", [1, 2])
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("raw_pool.jsonl", ["question", "hint", "a_hard", "a_assisted", "logp_q", "logp_qh", "delta"]),
        ("dpo_data.jsonl", ["prompt", "chosen", "rejected", "delta"]),
        ("challenger/metrics.jsonl", [f"challenger/{key}" for key in [*GRPO_METRICS.split(), "n_datums"]]),
        ("solver/metrics.jsonl", DPO_METRICS.split()),
    ],
)
def test_records_have_the_references_keys(two_rounds, number, name, keys):
    rows = cli.read_rows(two_rounds[0] / f"round_{number}" / name)
    assert rows and all(row.keys() >= set(keys) for row in rows)


def test_the_folder_records_its_format_model_and_libraries(two_rounds, talker):
    manifest = json.loads((two_rounds[0] / "run.json").read_text())
    assert manifest["format_version"] == 1
    assert manifest["model"]["name"] == str(talker) and manifest["model"]["revision"]
    assert manifest["libraries"].keys() >= {"gzero-jax", "jax", "flax", "transformers"}


@pytest.mark.parametrize("number", [1, 2])
def test_dpo_starts_at_ln_2_because_the_reference_is_the_solver_as_the_round_began(two_rounds, number):
    first, second = cli.read_rows(two_rounds[0] / f"round_{number}/solver/metrics.jsonl")
    assert first["dpo_loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert second["dpo_loss"] != pytest.approx(math.log(2), abs=1e-5)


def test_each_phase_changes_its_own_adapter_and_no_other(two_rounds):
    stages = [(1, "challenger"), (1, "solver"), (2, "challenger"), (2, "solver")]
    saved = [cli.adapters(two_rounds[0], *stage) for stage in stages]
    for (_, trained), before, after in zip(stages[1:], saved, saved[1:], strict=False):
        assert {role for role in after if not np.array_equal(before[role], after[role])} == {trained}
    # Fresh adapters have equally many zeros, in their B factors.
    assert np.count_nonzero(saved[0]["challenger"]) > np.count_nonzero(saved[0]["solver"])


def test_each_round_ends_with_a_summary_and_progress_stays_on_standard_error(two_rounds):
    folder, outcome = two_rounds
    for words in ("Round ", "proposals valid", "too_short", "first: loss 0.6931"):
        assert outcome.out.count(words) == 2
    assert f"nothing says whether the model got better.\nThe run is in {folder}. Next:\n  gzero eval" in outcome.out
    assert not {"challenger", "watch"} & set(re.findall(r"\w+", outcome.out + outcome.err))
    assert "tokens/s" in outcome.err and "tokens/s" not in outcome.out and "\r" not in outcome.err


def test_config_flags_is_a_flag_file_that_repeats_the_run(two_rounds, tmp_path):
    folder, again = two_rounds[0], tmp_path / "again"
    assert parse([f"--flagfile={folder}/config.flags"])[0].rounds.num_rounds == 2
    result = cli.gzero(f"--flagfile={folder}/config.flags", *cli.stored_in(again), "--num_rounds=1", "--json").data
    assert result == {"run_folder": str(again), "rounds": json.loads((again / "rounds_summary.json").read_text())}
    for name in ("raw_pool.jsonl", "solver/metrics.jsonl"):
        assert cli.read_rows(again / "round_1" / name) == cli.read_rows(folder / "round_1" / name)


def test_without_phase_1_the_proposer_stays_the_base_model(talker, tmp_path):
    (summary,) = cli.run(talker, tmp_path, "--run_phase1", "false", "--json").data["rounds"]
    saved = cli.adapters(tmp_path, 1)
    assert "challenger" not in summary and not (tmp_path / "round_1/challenger").exists()
    assert np.count_nonzero(saved["challenger"]) < np.count_nonzero(saved["solver"])


@pytest.mark.parametrize(
    ("flag", "cause"), [("--chosen_min_chars=9000", "0 pairs"), ("--challenger_max_tokens=2", "0 of 16 proposals")]
)
def test_a_round_without_pairs_says_so(talker, tmp_path, flag, cause):
    outcome = cli.run(talker, tmp_path, flag)
    assert outcome.status == 0 and "no pair is left" in outcome.out and cause in outcome.out
    assert cli.read_rows(tmp_path / "round_1/dpo_data.jsonl") == []


def test_the_lean_and_the_full_pool_train_on_the_same_pairs(two_rounds, talker, tmp_path):
    assert cli.run(talker, tmp_path, "--full_pool").status == 0
    lean, full = two_rounds[0] / "round_1", tmp_path / "round_1"
    assert None in [row["a_assisted"] for row in cli.read_rows(lean / "raw_pool.jsonl")]
    assert None not in [row["a_assisted"] for row in cli.read_rows(full / "raw_pool.jsonl")]
    assert cli.read_rows(lean / "dpo_data.jsonl") == cli.read_rows(full / "dpo_data.jsonl")[:4]
    assert cli.read_rows(lean / "solver/metrics.jsonl") == cli.read_rows(full / "solver/metrics.jsonl")
