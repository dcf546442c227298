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


@pytest.fixture(scope="module")
def small(qwen):
    """Flags for little work."""
    little = "--num_questions=40", "--challenger_steps=1", "--challenger_batch_size=1", "--dpo_max_steps=2"
    return qwen, *little, "--solver_max_tokens=256", "--eval_max_tokens=256", "--eval_limit=4", "--watch_prompts=2"


def on_a_v5e(*flags):
    data = cli.gzero("cost", "--accelerator=v5litepod-4", "--json", *flags).data
    return data, {name: each["value"] for name, each in by_name(data)["v5litepod-4"]["hours"].items()}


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


def test_the_cheapest_comes_first(recipe, small):
    bills = [min(lines["run"]["value"] for lines in option["dollars"].values()) for option in recipe["options"]]
    assert bills == sorted(bills)
    _, verdict, _, on_demand, *_ = cli.gzero("cost", *small).out.split("\n\n")
    assert verdict.startswith("Cheapest, on demand: ")
    bills = [float(row.split()[-4].lstrip("~")) for row in on_demand.splitlines()[1:]]
    assert bills == sorted(bills) and len(bills) > 10


def test_vllm_and_peft_have_rows_of_their_own_and_loops_cost_more(recipe):
    assert [each["name"] for each in recipe["vllm_and_peft"]] == ["h100-1", "h100_lambda-1", "a100-1"]
    assert recipe["vllm_and_peft"][0]["hours"] != by_name(recipe)["h100-1"]["hours"]
    cheapest = by_name(recipe)[recipe["cheapest"]["spot"]]
    assert cheapest["with_loops"]["hours"]["run"]["value"] > 1.5 * cheapest["hours"]["run"]["value"]


def test_only_what_will_run_is_priced(small):
    plain, hours = on_a_v5e(*small, "--nofill_tails")
    assert hours == on_a_v5e(*small, "--nofill_tails", "--eval_tasks=aime24,aime25,ifeval")[1]
    assert hours["eval"] < on_a_v5e(*small, "--nofill_tails", "--judge_model=any")[1]["eval"]
    kept, fewer = on_a_v5e(*small, "--nofill_tails", "--eval_cache=any")
    assert (plain["evaluations"], kept["evaluations"]) == (2, 1)
    assert fewer["run"] == pytest.approx(hours["run"] - hours["eval"], rel=0.01)


def test_seeds_share_their_tails_and_a_sweep_its_pool(small):
    one = on_a_v5e(*small)[1]
    seeds, three = on_a_v5e(*small, "--seeds=1,2,3")
    assert (seeds["rounds"], seeds["evaluations"]) == (3, 6)
    assert 1 < (three["run"] - three["start"]) / (one["run"] - one["start"]) < 3
    sweep, arms = on_a_v5e(*small, "--sweep_windows=0-50,50-100", "--sweep_seeds=1,2")
    assert sweep["evaluations"] == 5
    shared, own = arms["start"] + arms["challenger"] + arms["pool"], arms["pairs"] + arms["solver"]
    assert arms["run"] == pytest.approx(shared + 4 * own + 5 * arms["eval"])


def test_the_rest_of_a_stopped_run_takes_what_its_stages_took_before(two_rounds, tmp_path):
    whole = cli.gzero("cost", *cli.stored_in(two_rounds[0]), "--json").data["options"][0]
    assert "rest" not in whole
    folder = shutil.copytree(two_rounds[0], tmp_path / "run")
    (folder / "round_2/stages/solver.json").unlink()
    (folder / "watch/round_2.json").unlink()
    rest = cli.gzero("cost", *cli.stored_in(folder), "--json").data["options"][0]["rest"]["hours"]
    assert list(rest) == ["solver", "watch", "round", "start", "run"]
    assert rest["solver"]["value"] == pytest.approx(whole["hours"]["solver"]["value"], rel=0.9)
    assert "not finished" in cli.gzero("cost", *cli.stored_in(folder)).out


def test_the_hosted_service_bills_the_references_tokens(small, tmp_path):
    fixed = "[assumed]\nlog_deviation = 0\nvalid_share = 1\n[hosted]\nprefilled = 1\nsampled = 100\ntrained = 0"
    bills = with_prices(tmp_path, fixed, *small, "--json").data["hosted"]["dollars"]
    # 40 proposals of 120 tokens; answers of 256 after prompts of 80 or 120, each sampled once and scored twice.
    prefilled, sampled = 160 + 80 + (80 + 256) + (120 + 256), 120 + 256
    assert bills["pool"]["value"] == pytest.approx(40 * (prefilled + 100 * sampled) / 1e6)
    assert bills["pairs"]["value"] == pytest.approx(40 * (120 + 100 * 256) / 1e6)


def test_the_authors_code_scores_no_hinted_answer_that_a_penalty_needs(small, tmp_path):
    fixed = "[assumed]\nlog_deviation = 0\nvalid_share = 1\n[hosted]\nprefilled = 1\nsampled = 0\ntrained = 0"
    plain, remedied = (
        with_prices(tmp_path, fixed, *small, "--json", flag).data["hosted"]["dollars"]["challenger"]["value"]
        for flag in ("--shortness_penalty=0", "--shortness_penalty=1")
    )
    assert remedied - plain == pytest.approx(16 * 80 / 1e6)  # Only their prompts are added.


def test_own_prices_change_the_winner_and_may_add_a_gpu(small, tmp_path):
    assert "GPUs win" in with_prices(tmp_path, "[chips.a100]\non_demand = 0.01", *small).out
    new = "[chips.b200]\ntflop_s = 2250\nmemory_tb_s = 8\nlink_gb_s = 900\nmemory_gb = 180\non_demand = 50"
    out = with_prices(tmp_path, f"[chips.v5p]\non_demand = 0.01\nspot = 0\n{new}", *small).out
    assert "Cheapest, on demand: v5p-8" in out and "b200-1 *" in out and "GPUs win" not in out and "retired" in out


def test_a_machine_that_is_too_small_is_not_offered(small, tmp_path):
    model = shapes.save_config(tmp_path, "llama3_1_70b_instruct")
    outcome = cli.gzero("cost", *small, f"--model_name={model}", "--accelerator=h100-1", "--json")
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


def test_a_pilot_prices_flags_on_its_hardware(two_rounds, talker, small):
    flags = *small, f"--model_name={talker}", f"--pilot={two_rounds[0]}", "--json"
    few, many = (cli.gzero("cost", *flags, f"--num_questions={n}").data["options"][0] for n in (100, 1000))
    assert few["name"] == "cpu (pilot)" and few["basis"] == "estimated"
    assert many["hours"]["pool"]["value"] > 3 * few["hours"]["pool"]["value"]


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
