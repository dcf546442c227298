"""What `plan` says without compiling. The compiled cases are in tests/engine/test_tpu_compile.py."""

import json
import re
import sys

import pytest

from gzero_jax.config import Config
from gzero_jax.flags.parse import parse
from gzero_jax.hardware.accelerators import GIB, accelerator_named
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.pretrained.families import FAMILIES
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.session.fit import architecture_of, plan_for
from tests import shapes
from tests.commands import cli

pytestmark = pytest.mark.integration


@pytest.fixture
def plan(tmp_path):
    def plan(name, *flags):
        (folder := tmp_path / name.replace("_", "-")).mkdir(exist_ok=True)
        return cli.gzero("plan", f"--model_name={shapes.save_config(folder, name)}", *flags)

    return plan


@pytest.mark.slow
def test_llama_on_one_small_chip_is_refused_and_each_piece_of_advice_works(plan):
    refused = plan("llama3_1_8b_instruct", "--accelerator=v5litepod-1")
    assert refused.status == 1 and "does not fit" in refused.out and "--accelerator=v5litepod-4" in refused.out
    for advice in json.loads(plan("llama3_1_8b_instruct", "--accelerator=v5litepod-1", "--json").out)["advice"]:
        if "--model_name" not in advice:  # It would be looked up on the hub.
            assert plan("llama3_1_8b_instruct", "--accelerator=v5litepod-1", "--estimate", *advice.split()).status == 0


def test_a_flag_that_is_to_blame_is_named(plan):
    refused = plan("qwen3_8b_base", "--accelerator=v5litepod-8", "--mesh=data=8")
    assert refused.status == 1 and "leave out --mesh" in refused.out


@pytest.mark.parametrize(
    ("model", "accelerator", "mesh"),
    [
        ("qwen3_8b_base", "v4-32", [4, 1, 4]),
        ("qwen3_8b_base", "v5litepod-16", [4, 1, 4]),
        ("qwen3_32b", "v5litepod-16", [2, 1, 8]),
        ("qwen2_5_7b", "v5p-8", [1, 1, 4]),
    ],
)
def test_a_copy_of_the_weights_spans_few_chips_and_no_program_runs_on_part_of_a_slice(model, accelerator, mesh):
    chosen = plan_for(Config(), Architecture.from_config(shapes.MODELS[model]), accelerator_named(accelerator))
    assert (list(chosen.memory.mesh), chosen.replicas) == (mesh, 1)


def test_evaluation_counts(plan):
    flags = "--accelerator=v6e-1", "--estimate", "--eval_max_tokens=120000"
    assert [plan("llama3_1_8b_instruct", *flags, *more).status for more in ((), ["--eval_tasks="])] == [1, 0]


def test_a_users_own_test_need_not_be_there(plan):
    assert plan("qwen3_8b_base", "--accelerator=v5p-8", "--estimate", "--eval_tasks=elsewhere.jsonl").status == 0


def test_without_libtpu_it_estimates_and_says_so(plan, monkeypatch):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    outcome = plan("qwen3_8b_base", "--accelerator=v5p-8")
    assert outcome.status == 0 and "estimated, since libtpu is not installed" in outcome.out


def test_it_gives_time_and_price_and_names_a_smaller_slice_that_does_as_well(plan):
    small, huge = (plan("qwen3_8b_base", f"--accelerator={name}", "--estimate") for name in ("v5p-8", "v5p-1024"))
    assert "hours; $" in small.out and "calibrates decoding" in small.out and "would do as well" not in small.out
    assert "would do as well" in huge.out
    data = plan("qwen3_8b_base", "--accelerator=v5p-1024", "--estimate", "--json").data
    smaller = data["smaller_slice"]
    assert smaller["hours"]["run"]["value"] <= 1.1 * data["hours"]["run"]["value"]
    assert smaller["dollars"]["spot"]["run"]["value"] < data["dollars"]["spot"]["run"]["value"] / 2


@pytest.mark.parametrize(
    ("accelerator", "model", "dtype"),
    [
        ("t4-1", "smollm2_135m", "float32"),
        ("l4-1", "smollm2_135m", "bfloat16"),
        ("rtx4090-1", "smollm2_135m", "bfloat16"),
        ("h200-1", "qwen3_32b", "bfloat16"),
    ],
)
def test_gpus_are_planned_and_priced(plan, accelerator, model, dtype):
    data = plan(model, f"--accelerator={accelerator}", "--eval_tasks=", "--challenger_steps=1", "--json").data
    assert (data["fits"], data["basis"], data["dtype"]) == (True, "estimated", dtype)
    assert data["limit_gib"] > 0.9 * accelerator_named(accelerator).card.memory / GIB
    assert data["dollars"]["on_demand"]["run"]["value"] > 0


@pytest.mark.parametrize(
    ("model", "limit", "expected"),
    [
        ("qwen3_8b_base", 8192, {"--quantize=int8", "--model_name=Qwen/Qwen3-4B-Base", "--accelerator=h100-1"}),
        ("qwen3_4b", 30000, {"--solver_max_tokens=4096 --challenger_max_tokens=4096 --eval_max_tokens=4096"}),
    ],
)
def test_where_a_model_does_not_fit_a_card_the_answer_says_what_would(plan, model, limit, expected):
    given = "--accelerator=l4-1", f"--solver_max_tokens={limit}"
    advice = json.loads(plan(model, *given, "--json").out)["advice"]
    assert expected <= set(advice)
    architecture = Architecture.from_config(shapes.MODELS[model])
    for flags in (each for each in advice if "--model_name" not in each):
        config, _ = parse([*given, *flags.split()])
        assert plan_for(config, architecture, accelerator_named(config.cost.accelerator)).fits


@pytest.mark.parametrize(
    ("model_type", "series"), [(name, each) for name in FAMILIES for each in FAMILIES[name].series]
)
def test_a_familys_sizes_are_those_of_its_names_and_of_its_published_configs(model_type, series, reference_data):
    like = shapes.MODELS["qwen3_5_9b"] | {"vocab_size": series.vocab_sizes[0]}
    published = {path.name.removesuffix(series.suffix): path for path in (reference_data / "models").iterdir()}
    for name, shape in series.shapes.items():
        parameters = architecture_of(model_type, shape, like).parameters
        size, unit = re.fullmatch(r".*-([\d.]+)([BM])", name).groups()
        assert parameters == pytest.approx(float(size) * {"B": 1e9, "M": 1e6}[unit], rel=0.25)
        if folder := published.get(name.partition("/")[2]):
            assert parameters == pytest.approx(PretrainedModel.open(str(folder)).architecture.parameters, rel=1e-3)
