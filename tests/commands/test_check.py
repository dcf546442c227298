import json
import shutil

import numpy as np
import pytest

from gzero_jax.engine.kernels import attention
from gzero_jax.pretrained.model import PretrainedModel
from tests.commands import cli

pytestmark = pytest.mark.integration

FLAGS = (*cli.SIZES, "--eval_tasks=", "--mesh=1,2,4", "--json")
WORK = ["scoring", "training", "decode", "tail decode"]


@pytest.fixture(scope="module")
def config_only(random_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("config_only")
    shutil.copy(random_model / "config.json", folder)
    return folder


@pytest.fixture(scope="module")
def checked(config_only, two_rounds, tmp_path_factory):
    """Under the tag of a run."""
    folder = shutil.copytree(two_rounds[0], tmp_path_factory.mktemp("runs") / "run")
    before = cli.contents(folder)
    data = cli.gzero("check", f"--model_name={config_only}", *FLAGS, *cli.stored_in(folder)).data
    assert before.items() <= cli.contents(folder).items()
    return folder, data


def test_random_weights_pass_and_each_kind_of_work_is_a_share_of_what_the_machine_reaches(checked, config_only):
    data, sizes = checked[1], PretrainedModel.open(str(config_only)).architecture.sizes
    assert data["passed"] and data["random_weights"] and len(data["parity"]) == 6 and list(data["speed"]) == WORK
    assert data["parity"]["sampler against NumPy"]["value"] < 1e-5
    decode = data["speed"]["decode"]
    flops = 2 * (sizes.body + sizes.head) * decode["tokens_per_step"]
    assert decode["matmul_share"] == pytest.approx(flops / decode["step_seconds"] / data["matmul_rate"])
    assert all(value > 0 for value in data["speed"]["training"].values())


def test_cost_takes_a_check_as_its_pilot_by_folder_or_by_tag(checked, config_only, tmp_path):
    shutil.copytree(checked[0] / "check", tmp_path / "only_checked/check")
    for pilot in ([f"--pilot={checked[1]['run_folder']}"], [f"--storage_path={tmp_path}", "--pilot=only_checked"]):
        little = "--num_questions=40", "--run_phase1=false", "--eval_tasks=", "--watch_prompts=1"
        options = cli.gzero("cost", f"--model_name={config_only}", *little, *pilot, "--json").data["options"]
        assert "cpu (pilot)" in [option["name"] for option in options]


def test_a_sampler_that_misses_a_key_fails_with_status_1(checked, config_only, tmp_path, monkeypatch):
    def without_the_newest_key(target, q, cache, slots, attend=attention.attend_paged):
        return attend(target, q, cache, slots._replace(lengths_S=(slots.lengths_S - 1).clip(0)))

    monkeypatch.setattr(attention, "attend_paged", without_the_newest_key)
    # No other test has this many slots, so the faulty programs are neither found compiled nor left for others.
    outcome = cli.gzero("check", f"--model_name={config_only}", *FLAGS, "--decode_slots=3", *cli.stored_in(tmp_path))
    failed = [name for name, each in json.loads(outcome.out)["parity"].items() if not each["passed"]]
    assert outcome.status == 1
    assert failed == ["decode against scorer", "tail decode against scorer", "sampler against NumPy"]


def test_only_check_takes_random_weights_and_only_where_there_are_none(config_only, random_model, tmp_path):
    shutil.copytree(random_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    prompts = cli.write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Hello"}])
    files = f"--model_name={tmp_path / 'model'}", f"--input={prompts}", f"--output={tmp_path / 'out.jsonl'}"
    assert cli.gzero("sample", *files).is_refusal("no model.safetensors")
    assert not PretrainedModel.open(str(random_model)).or_random_weights().random_weights

    tensors, name = (
        PretrainedModel.open(str(config_only)).or_random_weights().tensors,
        "model.layers.1.mlp.up_proj.weight",
    )
    np.testing.assert_array_equal(tensors.read(name, np.s_[5:9, 32:]), tensors.read(name)[5:9, 32:])
    assert tensors.read(name).astype(np.float32).std() == pytest.approx(64**-0.5, rel=0.1)
