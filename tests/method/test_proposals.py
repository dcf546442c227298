import json
import random
import re

import pytest

from gzero_jax.config import RolloutConfig
from gzero_jax.errors import UserError
from gzero_jax.method.proposals import Proposal, parse_proposal
from gzero_jax.session.data.material import request_in
from gzero_jax.session.data.rows import load_request


@pytest.mark.parametrize(
    ("text", "question", "hint"),
    [
        ("<question>Q</question><hint>H</hint>", "Q", "H"),
        ("Sure. <hint> H </hint> and <question>\nQ1\nQ2\n</question> Done.", "Q1\nQ2", "H"),
        ("<question>old</question><hint>old</hint><question>new</question><hint>newer</hint>", "new", "newer"),
        ("<question>Q</question><hint>H</hint><question>cut off", "Q", "H"),
        ("<question>Q</question></question><hint>H</hint>", "Q", "H"),
        ("<question>[your question]</question><question>Q</question><hint>H</hint>", "Q", "H"),
    ],
)
def test_the_last_complete_block_of_each_kind_is_read(text, question, hint):
    assert parse_proposal(text) == Proposal(question, hint)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "<question>Q</question>",
        "<hint>H</hint>",
        "<question>Q</question><hint>H",
        "<question> \n</question><hint>H</hint>",
        "<question>Q</question><hint>H</hint><hint></hint>",
        "<question>```</question><hint>H</hint>",
        "<question>Q</question><hint>```text\n\n```</hint>",
    ],
)
def test_a_missing_or_empty_block_is_invalid(text):
    assert parse_proposal(text) is None


@pytest.mark.parametrize(
    "echo",
    [
        "[Your Question]",
        "[your hint]",
        "[YOUR PROBLEM]",
        "so [your answer]",
        "Your question here",
        "put your hint here.",
        "your problem HERE",
    ],
)
def test_an_echoed_placeholder_is_invalid_in_either_block(echo):
    assert parse_proposal(f"<question>{echo}</question><hint>H</hint>") is None
    assert parse_proposal(f"<question>Q</question><hint>{echo}</hint>") is None


def test_tangled_tags_are_read_as_a_lazy_regular_expression_reads_them():
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices(["<question>", "</question>", "<hint>", "</hint>", "a", "b", "\n"], k=14))
        blocks = [["", *re.findall(f"<{tag}>(.*?)</{tag}>", text, re.S)][-1].strip() for tag in ("question", "hint")]
        assert parse_proposal(text) == (Proposal(*blocks) if all(blocks) else None)


def test_the_hint_follows_the_question_after_a_blank_line():
    assert Proposal("Why?", "Think.").hinted_question == "Why?\n\nHint: Think."


def test_the_default_request_shows_two_valid_examples_as_earlier_turns():
    turns = request_in(RolloutConfig())
    assert [turn.role for turn in turns] == ["user", "assistant", "user", "assistant", "user"]
    assert all(parse_proposal(turn.content) for turn in turns[1::2])


def test_a_text_file_is_one_user_turn(tmp_path):
    (tmp_path / "ask.txt").write_text("Ask\nsomething.\n")
    assert load_request(str(tmp_path / "ask.txt")) == (("user", "Ask\nsomething."),)


def test_a_json_file_is_a_list_of_turns(tmp_path):
    turns = (("system", "S"), ("user", "U"), ("assistant", "A"), ("user", "Again"))
    (tmp_path / "ask.json").write_text(json.dumps([{"role": role, "content": content} for role, content in turns]))
    assert load_request(str(tmp_path / "ask.json")) == turns


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("ask.txt", " \n", "must hold text"),
        ("ask.json", "[", "not valid JSON"),
        ("ask.json", '{"role": "user", "content": "U"}', "JSON list"),
        ("ask.json", '[{"role": "robot", "content": "U"}]', "a role and a content"),
        ("ask.json", '[{"role": "user", "content": 3}]', "a role and a content"),
        ("ask.json", "[]", "JSON list"),
        ("ask.json", '[{"role": "assistant", "content": "A"}]', "last turn"),
    ],
)
def test_a_bad_request_file_is_refused_by_name(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load_request(str(tmp_path / name))
