import json
import shutil

import pytest

from tests import shapes
from tests.commands import cli

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return f"--model_name={shapes.save_config(tmp_path_factory.mktemp('qwen'), 'qwen3_8b_base')}"


@pytest.fixture(scope="module")
def recipe(qwen):
    return cli.gzero("cost", "--flagfile=configs/qwen3_8b_base.flags", qwen, "--from_flags", "--json").data


def by_name(data):
    return {option["name"]: option for option in data["options"]}


def with_prices(tmp_path, text, *flags):
    (tmp_path / "prices.toml").write_text(text)
    return cli.gzero("cost", f"--prices={tmp_path / 'prices.toml'}", *flags)


def test_every_chip_has_hours_and_dollars_for_each_stage_and_they_add_up(recipe):
    assert {name.partition("-")[0] for name in by_name(recipe)} >= {"v4", "v5litepod", "v5p", "v6e", "a100", "h100"}
    for option in recipe["options"]:
        for lines in (option["hours"], *option["dollars"].values()):
            assert all(f["basis"] == "estimated" and 0 < f["low"] < f["value"] < f["high"] for f in lines.values())
            value = {name: figure["value"] for name, figure in lines.items()}
            assert value["round"] == pytest.approx(
                sum(map(value.get, ("challenger", "pool", "pairs", "solver", "watch")))
            )
            assert value["run"] == pytest.approx(value["start"] + 2 * value["round"] + 3 * value["eval"])
    v5e = by_name(recipe)["v5litepod-4"]
    assert v5e["dollars"]["on_demand"]["run"]["value"] == pytest.approx(4 * 1.2 * v5e["hours"]["run"]["value"])
    assert v5e["uncalibrated"] == [] and by_name(recipe)["v4-8"]["uncalibrated"] == ["decoding"]


def test_the_cheapest_and_the_fastest_are_named_and_the_savings_add_up(recipe):
    options = by_name(recipe)
    for tier, name in recipe["cheapest"].items():
        bills = {each: o["dollars"][tier]["run"]["value"] for each, o in options.items() if tier in o["dollars"]}
        assert bills[name] == min(bills.values())
        saving = recipe["savings"][tier]
        assert saving["by_algorithm"] > 0
        assert saving["reference_on_gpu"] - saving["by_algorithm"] - saving["by_hardware"] == pytest.approx(
            bills[saving["tpu"]]
        )
    assert recipe["fastest"] == min(options, key=lambda name: options[name]["hours"]["run"]["value"])


def test_the_hosted_service_bills_the_references_tokens(qwen, tmp_path):
    fixed = "[assumed]\nlog_deviation = 0\nvalid_share = 1\n[hosted]\nprefilled = 1\nsampled = 100\ntrained = 0"
    bills = with_prices(tmp_path, fixed, qwen, "--json").data["hosted"]["dollars"]
    # 2,000 proposals of 120 tokens; answers of 1,000 after prompts of 80 or 120, each sampled once and scored twice.
    prefilled, sampled = 160 + 80 + (80 + 1000) + (120 + 1000), 120 + 1000
    assert bills["pool"]["value"] == pytest.approx(2000 * (prefilled + 100 * sampled) / 1e6)
    assert bills["pairs"]["value"] == pytest.approx(2000 * (120 + 100 * 1000) / 1e6)


def test_the_authors_code_scores_no_hinted_answer_that_a_penalty_needs(qwen, tmp_path):
    fixed = "[assumed]\nlog_deviation = 0\nvalid_share = 1\n[hosted]\nprefilled = 1\nsampled = 0\ntrained = 0"
    plain, remedied = (
        with_prices(tmp_path, fixed, qwen, "--json", flag).data["hosted"]["dollars"]["challenger"]["value"]
        for flag in ("--shortness_penalty=0", "--shortness_penalty=1")
    )
    assert remedied - plain == pytest.approx(6 * 128 * 80 / 1e6)  # Only their prompts are added.


def test_own_prices_change_the_winner_and_may_add_a_gpu(qwen, tmp_path):
    assert "GPUs win" in with_prices(tmp_path, "[chips.a100]\non_demand = 0.01", qwen).out
    new = "[chips.b200]\ntflop_s = 2250\nmemory_tb_s = 8\nlink_gb_s = 900\nmemory_gb = 180\non_demand = 50"
    out = with_prices(tmp_path, f"[chips.v5p]\non_demand = 0.01\nspot = 0\n{new}", qwen).out
    assert "Cheapest, on demand: v5p-8" in out and "b200-1 *" in out and "GPUs win" not in out


def test_a_machine_that_is_too_small_is_not_offered(tmp_path):
    model = shapes.save_config(tmp_path, "llama3_1_70b_instruct")
    outcome = cli.gzero("cost", f"--model_name={model}", "--accelerator=h100-1", "--json")
    assert "does not fit h100-1" in outcome.err and outcome.data["hosted"] is None
    assert min(option["chips"] for option in outcome.data["options"]) > 1


def test_a_run_is_measured_where_it_ran_and_can_be_priced_for_a_larger_model(two_rounds, qwen):
    folder = two_rounds[0]
    own, *others = cli.gzero("cost", *cli.stored_in(folder), "--price_per_hour=3600", "--json").data["options"]
    seconds = sum(sum(entry["seconds"].values()) for entry in json.loads((folder / "ledger.json").read_text()))
    assert own["basis"] == "measured" and {option["basis"] for option in others} == {"estimated"}
    assert own["dollars"]["on_demand"]["run"]["value"] == pytest.approx(seconds)

    larger = cli.gzero("cost", *cli.stored_in(folder), qwen, "--json").data
    assert (larger["source"], larger["rounds"], larger["options"][0]["basis"]) == ("ledger", 2, "estimated")
    assert larger["options"][0]["hours"]["round"]["value"] > 100 * own["hours"]["round"]["value"]


def test_a_ledger_from_a_tpu_replaces_the_estimate_and_calibrates_other_sizes(two_rounds, tmp_path):
    folder = shutil.copytree(two_rounds[0], tmp_path / "run")
    entries = json.loads((folder / "ledger.json").read_text())
    for entry in entries:
        entry["machine"] |= {"kind": "TPU v4", "chips": 8}
    (folder / "ledger.json").write_text(json.dumps(entries))
    options = by_name(cli.gzero("cost", *cli.stored_in(folder), "--accelerator=v4-32", "--json").data)
    assert [name for name, option in options.items() if option["basis"] == "measured"] == ["v4-16"]
    assert options["v4-32"]["uncalibrated"] == [] and options["v5p-8"]["uncalibrated"]


def test_a_pilot_prices_flags_on_its_hardware(two_rounds, talker):
    flags = f"--model_name={talker}", f"--pilot={two_rounds[0]}", "--json"
    small, large = (cli.gzero("cost", *flags, f"--num_questions={n}").data["options"][0] for n in (100, 1000))
    assert small["name"] == "cpu (pilot)" and small["basis"] == "estimated"
    assert large["hours"]["pool"]["value"] > 3 * small["hours"]["pool"]["value"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[chips.v5e]\nspot = -1", "chips.v5e.spot must be a number at least 0"),
        ("[chips.v5e]\nspot = [1, nan]", "chips.v5e.spot"),
        ("[chips.v5e]\ntflop_s = 0", "above 0"),
        ("[chips.v5e]\non_demand = '1'", "chips.v5e.on_demand"),
        ("[chips.v5e]\nprice = 1", "cannot have price"),
        ("[chips.v9]\nspot = 1", "'v9' is unknown"),
        ("[chips.mine]\nlike = 'h100'", "needs a price"),
        ("[hosted]\nsampled = -0.4", "hosted.sampled"),
        ("[assumed]\nvalid_share = 2", "at most 1"),
        ("[assume]\nx = 1", "no section"),
        ("chips = 3", "must be a table"),
        ("v5e: 1", "not valid TOML"),
    ],
)
def test_bad_prices_are_refused(tmp_path, text, cause):
    assert with_prices(tmp_path, text).is_refusal("--prices", cause)


def test_an_unknown_chip_a_missing_run_and_an_empty_or_damaged_ledger_are_refused(two_rounds, tmp_path):
    assert cli.gzero("cost", "--accelerator=b200-8").is_refusal("--accelerator", "h100")
    assert cli.gzero("cost", "--price_per_hour=-1").is_refusal("--price_per_hour")
    assert cli.gzero("cost", *cli.stored_in(tmp_path / "typo")).is_refusal("no run")
    folder = shutil.copytree(two_rounds[0], tmp_path / "run")
    for text, cause in (("[]", "is empty"), ("", "not a ledger"), ('[{"round": 1}]', "not a ledger")):
        (folder / "ledger.json").write_text(text)
        assert cli.gzero("cost", *cli.stored_in(folder)).is_refusal(cause)
