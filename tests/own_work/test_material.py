"""The user's questions, documents and system prompt, on the fake policy."""

import collections
import dataclasses
import json
import random
import types

import pytest
import transformers

from gzero_jax.config import Config
from gzero_jax.io.digest import digest
from gzero_jax.io.documents import Document
from gzero_jax.method.proposals import DOCUMENT_SLOT, filled
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.session.data.material import UserFiles, content_digests
from gzero_jax.session.model import open_model
from gzero_jax.text.chat import Chat
from gzero_jax.text.turns import Turn, as_messages
from tests import fake_policy
from tests.commands import cli

pytestmark = pytest.mark.usefixtures("fake_engine")


@pytest.fixture
def seen(talker, monkeypatch):
    """Every prompt that reaches the engine, as text, by its use and its role."""
    tokenizer, prompts = fake_policy._open_chat(talker).tokenizer, collections.defaultdict(list)
    sample, score = fake_policy.FakePolicy._sample, fake_policy.FakePolicy.score

    def recording_sample(self, request):
        prompts[request.key.stage, request.role].append(tokenizer.decode(request.prompt))
        return sample(self, request)

    def recording_score(self, role, groups, for_delta=False):
        prompts["scored or trained", role] += [tokenizer.decode(group.prompt) for group in groups]
        return score(self, role, groups)

    monkeypatch.setattr(fake_policy.FakePolicy, "_sample", recording_sample)
    monkeypatch.setattr(fake_policy.FakePolicy, "score", recording_score)
    return prompts


def pool(folder, number=1):
    return cli.read_rows(folder / f"round_{number}/raw_pool.jsonl")


def test_with_every_hint_given_there_is_no_proposer_and_no_warning_of_its_collapse(talker, questions, seen, tmp_path):
    outcome = cli.run(talker, tmp_path / "run", questions(), "--num_rounds=2", "--json")
    assert "each of them once" in outcome.err and {role for _, role in seen} == {"solver"}
    for number, summary in enumerate(outcome.data["rounds"], start=1):
        assert "challenger" not in summary and summary["solver"]["steps"] == 2
        assert not any("questions" in warning for warning in summary["watch"]["warnings"])
        given = cli.read_rows(tmp_path / "questions.jsonl")
        taken = {
            row["source_row"]: {"question": row["question"], "hint": row["hint"]}
            for row in pool(tmp_path / "run", number)
        }
        assert taken == dict(enumerate(given)) and summary["pool"]["proposals"] == 10


def test_the_proposer_writes_and_trains_on_only_the_missing_hints(talker, questions, seen, tmp_path):
    flags = questions(hinted=7), "--challenger_batch_size=2"
    assert cli.run(talker, tmp_path / "run", *flags).status == 0
    lacking = ["Describe kites?", "Describe bells?", "Describe sand?"]
    asked = [next(q for q in lacking if q in prompt) for prompt in seen["grpo/0/proposal", "challenger"]]
    assert asked == [asked[0]] * 4 + [asked[4]] * 4 and asked[0] != asked[4]
    assert set(seen["scored or trained", "challenger"]) == set(seen["grpo/0/proposal", "challenger"])
    assert len(seen["pool/proposal", "challenger"]) == 3
    given = cli.read_rows(tmp_path / "questions.jsonl")
    assert all(given[row["source_row"]].items() <= row.items() and row["hint"] for row in pool(tmp_path / "run"))


def test_rounds_take_a_longer_file_in_turns(talker, questions, tmp_path):
    assert "the next 4" in cli.run(talker, tmp_path / "run", questions(), "--num_questions=4", "--num_rounds=3").err
    rows = [row["source_row"] for number in (1, 2, 3) for row in pool(tmp_path / "run", number)]
    assert sorted(rows[:10]) == list(range(10)) != rows[:10] and rows[10:] == rows[:2]


@pytest.mark.parametrize("request_text", [None, "Ask about <{document}> now.", "Ask."])
def test_each_proposal_is_grounded_in_one_document_and_all_take_turns(talker, seen, tmp_path, request_text):
    texts = ["Bees {question} dance.", "Owls hunt.", "Moss grows."]
    flags = [f"--documents={cli.write_rows(tmp_path / 'texts.jsonl', [{'text': text} for text in texts])}"]
    (tmp_path / "ask.txt").write_text(request_text or "")
    flags.append(f"--challenger_prompt_file={tmp_path / 'ask.txt' if request_text else ''}")
    assert cli.run(talker, tmp_path / "run", *flags, "--num_questions=12").status == 0
    held = [[text for text in texts if text in prompt] for prompt in seen["pool/proposal", "challenger"]]
    assert sorted(held) == sorted([text] for text in texts * 4)
    assert not any("{document}" in prompt for prompt in seen["pool/proposal", "challenger"])
    assert not any(text in prompt for text in texts for prompt in seen["pool/a_hard", "solver"])


def test_a_folder_trains_as_passages_that_keep_their_title_and_source_and_may_move(talker, seen, tmp_path):
    (folder := tmp_path / "notes").mkdir()
    (folder / "a.md").write_text("# Zoo\n\n## Owl\n\nThey hunt mice.\n\n## Bee\n\nThey dance, and hum.\n")
    (folder / "moss.txt").write_text("text, wet\nIt grows.")
    run = tmp_path / "run"
    assert "3 passages, from 2 documents" in cli.run(talker, run, f"--documents={folder}").err
    assert {(row["source_row"], row["source"], row["source_title"]) for row in pool(run)} == {
        (0, "a.md, line 5", "Zoo > Owl"),
        (0, "a.md, line 9", "Zoo > Bee"),
        (1, "moss.txt, line 1", "moss"),
    }
    assert any("Zoo > Owl\n\nThey hunt mice.<|im_end|>" in prompt for prompt in seen["pool/proposal", "challenger"])
    moved = folder.rename(tmp_path / "moved")
    assert cli.run(talker, run, f"--documents={moved}").err.count("already finished") == 4
    (moved / "more.txt").write_text("Rain falls.")
    assert cli.run(talker, run, f"--documents={moved}").is_refusal("--documents", "--redo")


@pytest.mark.parametrize("limit", [48, 400, 5000])
def test_a_row_that_fits_stays_whole_and_any_other_is_cut_to_fit(talker, limit):
    rng = random.Random(limit)
    model = open_model(Config().with_flags(model_name=str(talker), documents="rows", max_prompt_tokens=limit))
    pieces = ["Describe tea", " ", ". ", "\n\n", "語", "🙂", "\u0958", "\ud83d", "<|im_end|>"]
    texts = ["a" + "".join(rng.choices(pieces, k=rng.choice([2, 6, 40, 150, 400]))) for _ in range(20)]
    request = (Turn("user", f"{DOCUMENT_SLOT} Ask. {DOCUMENT_SLOT}"),)
    documents = [Document(text, "", "rows", "row") for text in texts]
    material, rows = UserFiles(model.config.rollouts, request, [], documents).encode(model.chat)

    def prompt(text):
        return model.chat.render_as_given(filled(request, DOCUMENT_SLOT, text))

    def fits(text):
        return model.chat.fits(text, limit) and len(prompt(text)) < model.chat.context_length

    assert len(rows) > len(texts) and all(fits(row.text) for row in rows)
    for number, text in enumerate(texts):
        own = [row.text for row in rows if row.number == number]
        assert own == [text] if fits(text) else "".join("".join(own).split()) == "".join(text.split())
    assert [source.prompt for source in material.sources] == [prompt(row.text) for row in rows]
    assert max(material.longest_prompt, limit) == max(limit, *(len(prompt(row.text)) for row in rows))


def test_a_text_file_gives_the_run_that_its_rows_give(talker, questions, tmp_path):
    assert cli.run(talker, tmp_path / "run", questions(hinted=0)).status == 0
    lines = [row["question"] for row in cli.read_rows(tmp_path / "questions.jsonl")]
    (tmp_path / "lines.txt").write_text("\n".join(lines))
    assert cli.run(talker, tmp_path / "run", f"--questions={tmp_path / 'lines.txt'}").err.count("already finished") == 4


@pytest.mark.parametrize(
    ("flag", "name", "content", "texts"),
    [
        ("documents", "old.txt", "text\nBees dance.\nOwls hunt.\n", ["Bees dance.", "Owls hunt."]),
        ("documents", "old.md", '{"text": "Bees dance."}', ["Bees dance."]),
        ("questions", "old.txt", "Mine\nquestion\nWhy?\n", ["Why?"]),
        ("questions", "old.csv", "```\nquestion\nWhy?\n```\n", ["Why?", "```"]),
    ],
)
def test_a_run_of_0_5_goes_on_with_the_rows_that_it_took_from_a_file(talker, tmp_path, flag, name, content, texts):
    (tmp_path / name).write_text(content)
    config = Config().with_flags(model_name=str(talker), **{flag: str(tmp_path / name)})
    recorded = {flag: digest([(text, "") for text in texts])[:32]}
    run = types.SimpleNamespace(manifest=lambda: {"contents": recorded}, recorded_inputs=dict)
    files = dataclasses.replace(UserFiles.read(config.rollouts, run), request=[Turn("user", "Ask.")])
    _, rows = files.encode(open_model(config).chat)
    assert [row.text for row in rows] == texts and content_digests(config.rollouts, rows, "") == recorded


@pytest.mark.parametrize(
    ("flag", "rows", "causes"),
    [
        ("questions", [], ["--questions", "no rows"]),
        ("questions", [{"question": "a"}, {"hint": "b"}], ["line 2", "'question' is missing"]),
        ("questions", [{"question": " "}], ["line 1", "empty"]),
        ("questions", [{"question": "a", "hint": 3}], ["line 1", "'hint' must be text"]),
        ("questions", [{"question": "a", "system": "b"}], ["line 1", "--system_prompt"]),
        ("questions", [{"question": "a", "hint": "~" * 60}], ["line 1", "--max_prompt_tokens"]),
        ("documents", [], ["--documents", "no rows"]),
        ("documents", [{"body": "a"}], ["line 1", "'text' is missing"]),
        ("documents", [{"text": "a"}, {"text": " "}], ["line 2", "empty"]),
    ],
)
def test_a_bad_file_is_refused_before_weights_load(talker, tmp_path, flag, rows, causes):
    outcome = cli.run(talker, tmp_path / "run", f"--{flag}={cli.write_rows(tmp_path / 'rows.jsonl', rows)}")
    assert outcome.is_refusal(*causes) and "Loading" not in outcome.err


def test_the_file_may_move_but_other_rows_need_redo(talker, questions, tmp_path):
    run = tmp_path / "run"
    assert cli.run(talker, run, questions()).status == 0
    moved = (tmp_path / "questions.jsonl").rename(tmp_path / "moved.jsonl")
    assert cli.run(talker, run, f"--questions={moved}").err.count("already finished") == 3
    before = cli.contents(run)
    assert cli.run(talker, run, questions(count=9)).is_refusal("other rows in --questions", "--redo")
    assert cli.run(talker, run).is_refusal("with --questions") and cli.contents(run) == before
    assert cli.run(talker, run, questions(count=9), "--redo").status == 0 and len(pool(run)) == 9


def test_a_run_of_the_papers_method_does_not_take_on_questions(talker, two_fake_rounds, questions):
    assert cli.run(talker, two_fake_rounds[0], questions()).is_refusal("without --questions")


def test_the_system_prompt_reaches_every_prompt_of_the_solvers_and_none_of_the_proposers(talker, seen, tmp_path):
    rows = [{"prompt": "Describe tea?", "answer": 1}, {"prompt": "Describe ice?", "answer": 1, "system": "Own."}]
    (tmp_path / "aime24.jsonl").write_text(json.dumps({"problem": "Add.", "answer": 1}))
    tests = f"--eval_tasks=aime24,{cli.write_rows(tmp_path / 'own.jsonl', rows)}", f"--eval_data={tmp_path}"
    flags = *tests, "--aime_samples=1", "--max_prompt_tokens=200"
    assert cli.run(talker, tmp_path / "run", *flags, "--system_prompt=Be brief.").status == 0
    assert {stage.split("/")[0] for stage, _ in seen} == {"grpo", "pool", "watch", "eval", "scored or trained"}
    for (_, role), prompts in seen.items():
        for prompt in prompts:
            assert prompt.startswith("<|im_start|>system\nBe brief.") == (role == "solver" and "Own." not in prompt)
    assert "boxed" in seen["eval/aime24/0", "solver"][0]
    assert cli.run(talker, tmp_path / "run", *flags).is_refusal("--system_prompt", "--redo")
    assert cli.run(talker, tmp_path / "long", f"--system_prompt={'~' * 50}").is_refusal("--system_prompt", "no room")


@pytest.mark.parametrize("renderer", ["auto", "role_colon"])
@pytest.mark.parametrize("own", [(), (Turn("system", "Own."),)])
def test_an_exports_template_adds_the_system_prompt_as_we_do(talker, renderer, own):
    chat = Chat(PretrainedModel.open(str(talker)), renderer, 'Say "hi" {{ 7 }} %} \\n\n語🙂')
    turns = [*own, Turn("user", "Why?")]
    theirs = transformers.AutoTokenizer.from_pretrained(talker).apply_chat_template(
        as_messages(turns), chat_template=chat.template(), tokenize=False, add_generation_prompt=True
    )
    assert theirs == chat.tokenizer.decode(chat.render(turns)) and (chat.system_prompt in theirs) != bool(own)
