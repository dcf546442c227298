"""What `learn` asks, and what it trains on."""

import json
import random
import shutil

import numpy as np
import pytest

import gzero_jax
from gzero_jax.config import Config, DistillConfig
from gzero_jax.config.learning import with_defaults_for
from gzero_jax.engine.start import starting_adapters
from gzero_jax.flags.parse import parse
from gzero_jax.method.general_prompts import GENERAL_PROMPTS, INSTRUCTIONS, draw_prompts
from gzero_jax.method.objectives.distill import Distill
from gzero_jax.method.questions import parse_question
from gzero_jax.monitor.probes import PROBES, VALIDATION_PROMPTS
from gzero_jax.policy import Role
from gzero_jax.session.model import open_model
from gzero_jax.text.passages import sentences
from tests.commands import cli
from tests.learning.conftest import GUIDE, PAGES
from tests.runs.killing import noting_each_state, restore
from tests.text.test_templates import published


def pool(folder):
    return cli.read_rows(folder / "round_1/raw_pool.jsonl")


def kinds_in(learner, batch):
    """The summed weight of each kind of example."""
    weights = dict.fromkeys(("question", "reading", "replay"), 0.0)
    for example in batch:
        prompt = learner.chat.tokenizer.decode(example.group.prompt)
        assert not learner.has_hint(example.group.prompt)
        is_general = any(each in prompt for each in GENERAL_PROMPTS)
        weights["replay" if is_general else "question" if example.teacher else "reading"] += example.weight / len(batch)
    return weights


def test_every_sentence_gets_questions_whose_passage_stands_before_them(learn, learner, documents, tmp_path):
    (summary,) = learn(documents, "--json").data["rounds"]
    assert "challenger" not in summary and "distill_loss" in summary["solver"]["last"]
    for sentence in (each for page in PAGES.values() for each in sentences(page.partition("\n\n")[2])):
        assert sum(sentence in prompt for prompt in learner.prompts["pool/proposal"]) >= 4
    rows = pool(tmp_path / "run")
    assert {row["hint"] for row in rows} == {page.removeprefix("# ") for page in PAGES.values()}
    assert len({(row["question"], row["hint"]) for row in rows}) == len(rows)
    for row in rows:
        assert any(0 < each.find(row["hint"]) < each.find(row["question"]) for each in learner.prompts["teacher"])
    pairs = cli.read_rows(tmp_path / "run/round_1/dpo_data.jsonl")
    assert {pair["prompt"].startswith(f"{pair['source_title']}: ") for pair in pairs} == {True, False}
    # Only then can an engine compute each passage once.
    for stage in ("pool/a_assisted", "teacher"):
        is_owls = ["Owls nest" in each for each in learner.prompts[stage] if "text above" in each]
        assert is_owls == sorted(is_owls, reverse=True)


def test_the_work_follows_the_text(learn, learner, documents, tmp_path):
    small = learn(documents, "--distill_num_epochs=1", "--json").data["rounds"][0]
    (tmp_path / "notes/more.md").write_text("\n\n".join(page.replace("the", "one") for page in PAGES.values()))
    large = learn(documents, "--distill_num_epochs=1", "--json", tag="large").data["rounds"][0]
    assert large["pool"]["proposals"] == 2 * small["pool"]["proposals"]
    assert large["solver"]["steps"] > small["solver"]["steps"]


@pytest.mark.parametrize(
    ("pairs", "flags", "steps"),
    [
        (1000, {}, 500),
        (70, {}, 48),
        (4, {}, 8),
        (0, {}, 0),
        (70, {"distill_num_epochs": 1}, 18),
        (70, {"distill_max_steps": 5}, 5),
    ],
)
def test_few_questions_get_more_passes(pairs, flags, steps):
    assert Distill(DistillConfig(**flags), "none").count_steps(pairs) == steps


@pytest.mark.parametrize(
    ("flags", "weights"),
    [
        (["--reading_share=0.25", "--replay_weight=0.5"], (0.75, 0.25, 0.5)),
        (["--reading_share=1", "--replay_weight=0"], (0, 1, 0)),
        (["--reading_share=0", "--replay_weight=0"], (1, 0, 0)),
    ],
)
def test_a_step_weighs_questions_reading_and_replay_as_the_flags_say(flags, weights, learn, learner, documents):
    assert learn(documents, *flags).status == 0 and learner.batches
    for batch in learner.batches:
        assert tuple(kinds_in(learner, batch).values()) == pytest.approx(weights)


def test_the_teacher_is_computed_once_however_many_passes_follow(learn, learner, guide):
    (summary,) = learn(guide, "--distill_num_epochs=3", "--distill_batch_size=1", "--json").data["rounds"]
    assert len(learner.prompts["teacher"]) == summary["pairs"]["pairs"] == len(learner.batches) / 3
    assert all(each.startswith(f"<|im_start|>system\n{GUIDE}<|im_end|>") for each in learner.prompts["teacher"])
    assert all(kinds_in(learner, batch)["question"] == 1 for batch in learner.batches)


@pytest.mark.parametrize("control", ["mismatched_hint", "no_hint"])
def test_a_placebo_learns_a_questions_passage_by_no_way(control, learn, learner, documents, tmp_path):
    assert learn(documents, f"--control={control}").status == 0
    for row in pool(tmp_path / "run"):
        own = [each for each in learner.prompts["teacher"] if f"\n{row['question']}<|im_end|>" in each]
        assert own and not any(row["hint"] in each for each in own)
        assert all(("text above" in each) == (control == "mismatched_hint") for each in own)
    assert not any(kinds_in(learner, batch)["reading"] for batch in learner.batches)


def test_a_guide_is_the_hint_of_the_users_questions_less_those_held_out(learn, learner, guide, tmp_path):
    questions = [f"What is in box {n}?" for n in range(10)]
    (tmp_path / "tickets.txt").write_text("\n".join(questions))
    assert learn(guide, f"--questions={tmp_path / 'tickets.txt'}", "--system_prompt=Be.", "--num_rounds=2").status == 0
    held_out = [row["question"] for row in json.loads((tmp_path / "run/base/self_test.json").read_text())["rows"]]
    for number in (1, 2):
        trained = [row["prompt"] for row in cli.read_rows(tmp_path / f"run/round_{number}/dpo_data.jsonl")]
        assert len(held_out) == 2 and sorted(held_out + trained) == questions
    assert all(f"system\nBe.\n\n{GUIDE}" in each for each in learner.prompts["teacher"])


def test_a_guide_of_many_pages_needs_no_flag(tmp_path):
    (tmp_path / "guide.md").write_text(GUIDE * 200)
    config = with_defaults_for("learn", parse([f"--hint_file={tmp_path / 'guide.md'}"])[0])
    assert config.model.max_prompt_tokens > 2048 + len(GUIDE * 200) / 3


def test_only_given_hints_change_a_default_and_a_given_flag_stays():
    assert with_defaults_for("run", Config()) == Config()
    config = with_defaults_for("learn", parse(["--documents=notes", "--objective=dpo", "--pct_high=50"])[0])
    assert config.flags("objective", "pct_high", "documents_as_hints", "run_phase1") == {
        "objective": "dpo",
        "pct_high": 50,
        "documents_as_hints": True,
        "run_phase1": False,
    }
    assert with_defaults_for("run", parse(["--hint_file=guide.md"])[0]).rounds.objective == "dpo"


def test_the_papers_own_hints_can_be_distilled(talker, learner, tmp_path):
    (summary,) = cli.run(talker, tmp_path / "run", "--objective=distill", "--json").data["rounds"]
    assert summary["challenger"]["steps"] and summary["solver"]["steps"] and "eval" not in summary
    assert all("\n\nHint: Mention" in each for each in learner.prompts["teacher"]) and learner.prompts["teacher"]


def test_the_proposer_can_be_trained_and_dpo_can_take_the_same_pool(learn, learner, documents, tmp_path):
    grpo = "--run_phase1", "--challenger_steps=1", "--challenger_group_size=2", "--reward_over_placebo"
    assert learn(documents, *grpo, "--json").data["rounds"][0]["challenger"]["last"]["challenger/valid_frac"] > 0.5
    assert learn(documents, *grpo, "--objective=dpo").is_refusal("--objective=distill", "--redo")
    learner.prompts.clear()
    outcome = learn(documents, *grpo, "--objective=dpo", "--redo", "--json")
    assert "dpo_loss" in outcome.data["rounds"][0]["solver"]["last"]
    assert not learner.prompts["pool/proposal"] and not learner.prompts["pool/a_assisted"]
    assert learn(documents, *grpo, "--objective=dpo", tag="fresh").status == 0
    assert cli.adapters(tmp_path / "run", 1) == cli.adapters(tmp_path / "fresh", 1)


def test_distillation_samples_no_unhinted_answers_and_what_needs_them_says_so(learn, learner, documents, tmp_path):
    assert learn(documents, "--num_rounds=2", "--watch_prompts=0").status == 0 and not learner.prompts["pool/a_hard"]
    run, pairs = tmp_path / "run", tmp_path / "run/round_1/dpo_data.jsonl"
    assert {(row["a_hard"], row["delta"]) for row in pool(run)} == {(None, None)}
    assert {(row["rejected"], row["delta"]) for row in cli.read_rows(pairs)} == {(None, None)}
    assert cli.gzero("report", *cli.stored_in(run)).status == 0
    output = f"--output={tmp_path / 'out.jsonl'}"
    assert cli.gzero("filter", f"--input={run}/round_1/raw_pool.jsonl", output).is_refusal("--full_pool")
    assert cli.gzero("calibrate", *cli.stored_in(run), f"--sheet={tmp_path}/sheet.csv").is_refusal("--full_pool")
    assert learn(documents, "--num_rounds=2", "--watch_prompts=0", "--full_pool", "--redo").status == 0
    assert cli.gzero("filter", f"--input={run}/round_1/raw_pool.jsonl", output).status == 0


@pytest.mark.parametrize(
    "flag",
    [
        "--pct_low=10",
        "--pct_high=90",
        "--family_windows=code:0-50",
        "--chosen_rejected_ratio_max=3",
        "--drop_more_repetitive",
        "--length_floor_percentile=10",
        "--plugin={folder}/keep.py",
    ],
)
def test_a_rule_that_compares_the_answers_gets_both(flag, learn, learner, documents, tmp_path):
    (tmp_path / "keep.py").write_text("def keep(question, hint, chosen, rejected):\n    return bool(rejected)\n")
    assert learn(documents, flag.format(folder=tmp_path)).status == 0
    assert all(row["a_hard"] == "Well ice." and row["delta"] is not None for row in pool(tmp_path / "run"))


def test_a_sweep_shares_one_pool_among_its_controls(learn, learner, documents, own_test):
    flags = documents, *own_test, "--documents_as_hints", "--objective=distill", "--sweep_controls=no_hint"
    assert learn(*flags, name="sweep").status == 0
    assert len(learner.prompts["pool/proposal"]) == 16


def test_a_guide_may_move_but_not_change(learn, learner, guide, tmp_path):
    assert learn(guide).status == 0
    moved = (tmp_path / "guide.md").rename(tmp_path / "moved.md")
    learner.prompts.clear()
    assert learn(f"--hint_file={moved}").status == 0 and not learner.prompts
    assert cli.gzero(f"--flagfile={tmp_path / 'run/config.flags'}").status == 0 and not learner.prompts
    moved.write_text(f"{GUIDE} Be kind.")
    assert learn(f"--hint_file={moved}").is_refusal("another text in --hint_file", "--redo")


def test_from_any_state_of_its_folder_a_run_ends_as_an_unbroken_one(learn, learner, documents, own_test, tmp_path):
    flags, folder = (documents, *own_test, "--save_seconds=0", "--json"), tmp_path / "run"
    with noting_each_state(folder) as states:
        (whole,) = learn(*flags).data["rounds"]
    weights = cli.adapters(folder, 1)
    for state in random.Random(0).sample(states, 5):
        shutil.rmtree(folder)
        restore(state)
        assert learn(*flags).data["rounds"][0]["eval"] == whole["eval"] and cli.adapters(folder, 1) == weights


@pytest.mark.integration
def test_on_the_real_engine_it_learns_from_python_and_is_exported(talker, tmp_path):
    (tmp_path / "guide.md").write_text("Mention tea.")
    (tmp_path / "asked.txt").write_text(
        "\n".join(f"Describe {each}?" for each in ("rain", "maps", "owls", "salt", "ice"))
    )
    sizes = {name[2:]: value for name, _, value in (each.partition("=") for each in cli.SIZES)}
    own = {"hint_file": tmp_path / "guide.md", "questions": tmp_path / "asked.txt", "storage_path": tmp_path}
    with cli.on_one_device():
        result = gzero_jax.learn(
            model_name=talker,
            **sizes,
            **own,
            watch_prompts=0,
            check_teacher=False,
            distill_num_epochs=12,
            distill_lr=0.02,
        )
    losses = [step["distill_loss"] for step in gzero_jax.Run(result["run_folder"]).metrics()]
    assert np.mean(losses[-3:]) < 0.8 * losses[0]
    gzero_jax.export(result["run_folder"], output=tmp_path / "adapter")
    assert "tags: [g-zero, distill]" in (tmp_path / "adapter/README.md").read_text()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It opened in 1931 at the new dam.\nIt was shut in 1950 for good.", 2),
        ("The church of St. Mary was built by J. Smith at 3.5 m. above the old\nriver bed.", 1),
        ("Rules:\n- Wear goggles whenever you use the saw\n- Sweep the floor before you go home", 2),
        (
            "水は百度で沸騰し、零度で凍ることが昔からよく知られています。氷は水よりも密度が低いので、必ず水の表面に浮かぶことになります。",
            2,
        ),
    ],
)
def test_sentences_lose_no_word(text, expected):
    assert len(sentences(text)) == expected and "".join("".join(sentences(text)).split()) == "".join(text.split())


@pytest.mark.parametrize(
    ("reply", "is_finished", "on_a_passage", "question"),
    [
        ("Who built it? The county did.", True, True, "Who built it?"),
        ("It was built in 1931.", True, True, ""),
        ("Write a poem.\nRoses are", False, False, "Write a poem."),
        ("Write a poem about", False, False, ""),
        ("Here: <question>Name the dam.</question>", True, True, "Name the dam."),
    ],
)
def test_a_question_is_read_only_if_it_is_whole(reply, is_finished, on_a_passage, question):
    assert parse_question(reply, is_finished, on_a_passage) == question


def test_no_probe_is_trained_on():
    assert set(GENERAL_PROMPTS).isdisjoint((*PROBES, *VALIDATION_PROMPTS))


def test_the_replay_varies_its_requests_and_their_instructions():
    prompts = draw_prompts(120, np.random.default_rng(0))
    assert all(any(each in prompt for prompt in prompts) for each in (*GENERAL_PROMPTS, *INSTRUCTIONS))
    assert 20 < sum(prompt in GENERAL_PROMPTS for prompt in prompts) < 40 and len(set(prompts)) > 110


@pytest.mark.parametrize(("family", "has_attention"), [("qwen3", False), ("qwen3_moe", True)])
def test_documents_go_to_the_mlps_of_a_model_that_has_any(family, has_attention, random_of):
    config = with_defaults_for("learn", parse([f"--model_name={random_of(family)[0]}", "--documents=notes"])[0])
    architecture = open_model(config, trains=True).pretrained.architecture
    assert ("q_proj" in starting_adapters(config.lora, 0, architecture)[Role.SOLVER].factors) == has_attention


@pytest.mark.parametrize(("flags", "thinks"), [((), False), (("--renderer_name=auto",), True)])
def test_a_model_that_can_think_is_taught_without_also_after_a_resume(
    flags, thinks, learn, learner, talker, guide, tmp_path
):
    model = shutil.copytree(talker, tmp_path / "thinker")
    (model / "chat_template.jinja").write_text(published("qwen3"))
    for rounds in (1, 2):
        learner.prompts.clear()
        assert learn(guide, f"--model_name={model}", f"--num_rounds={rounds}", *flags).status == 0
        assert {each.endswith("</think>\n\n") for each in learner.prompts["pool/a_assisted"]} == {not thinks}
