import json
from collections import Counter

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.runs.accounting.budget import Budget
from gzero_jax.runs.resume.cache import ResultCache
from gzero_jax.text.chat import Chat
from tests.commands import cli
from tests.dialogues import REQUEST


def ledger(folder):
    return {(entry["round"], entry["stage"]): entry for entry in json.loads((folder / "ledger.json").read_text())}


def lengths(entry, kind, role="solver"):
    batches = (batch for batch in entry["batches"] if (batch["kind"], batch["role"]) == (kind, role))
    return sorted(pair for batch in batches for pair in zip(batch["prompts"], batch["answers"], strict=True))


@pytest.fixture(scope="module")
def recounted(talker, tmp_path_factory):
    """A run whose records hold every answer, and the lengths of all samples that it saved on its way, by stage."""
    folder, saved, add = tmp_path_factory.mktemp("ledger"), {}, ResultCache.add
    test = cli.write_rows(folder / "own.jsonl", [{"prompt": f"Describe {n}?", "answer": n} for n in range(3)])

    def add_and_note(cache, results):
        saved.setdefault(cache._folder.name, []).extend(
            len(each[0]) for name, each in results.items() if "/" not in name
        )
        add(cache, results)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ResultCache, "add", add_and_note)
        assert cli.run(talker, folder, "--full_pool", f"--eval_tasks={test}", "--eval_max_tokens=32").status == 0
    return folder, saved


@pytest.mark.integration
def test_the_ledger_equals_a_recount_from_the_records(recounted, talker):
    (folder, saved), prompt = recounted, Chat(PretrainedModel.open(str(talker)), "auto").prompt
    entries, pool = ledger(folder), cli.read_rows(folder / "round_1/raw_pool.jsonl")
    plain = [prompt(row["question"]) for row in pool]
    hinted = [prompt(f"{row['question']}\n\nHint: {row['hint']}") for row in pool]

    def recount(prompts, rows, key):
        return sorted((len(prompt), len(row[key])) for prompt, row in zip(prompts, rows, strict=True))

    assert lengths(entries[1, "pool"], "sampled") == recount(plain, pool, "a_hard_ids")
    *own, placebo = entries[1, "pool"]["batches"]
    assert lengths({"batches": own}, "scored") == recount(hinted, pool, "a_hard_ids")
    assert (placebo["kind"], placebo["answers"]) == ("scored", [len(row["a_hard_ids"]) for row in pool])
    assert lengths(entries[1, "pairs"], "sampled") == recount(hinted, pool, "a_assisted_ids")
    assert entries[1, "pool"]["tokens"]["prefilled"] == sum(len(p) - 1 for p in {*plain, prompt(REQUEST)})
    pairs = cli.read_rows(folder / "round_1/dpo_data.jsonl")[:4]
    prompts = [prompt(pair["prompt"]) for pair in pairs]
    trained = sorted(recount(prompts, pairs, "chosen_ids") + recount(prompts, pairs, "rejected_ids"))
    assert lengths(entries[1, "solver"], "trained") == lengths(entries[1, "solver"], "scored") == trained
    for number, name in enumerate(("base", "round_1")):
        responses = cli.read_rows(folder / name / "eval/own_responses.jsonl")
        assert lengths(entries[number, "eval"], "sampled") == sorted(
            (r["prompt_tokens"], r["tokens"]) for r in responses
        )
    for stage in ("challenger", "pool", "pairs"):
        assert entries[1, stage]["tokens"]["sampled"] == sum(saved[stage])
    (step,) = cli.read_rows(folder / "round_1/challenger/metrics.jsonl")
    assert len(lengths(entries[1, "challenger"], "trained", "challenger")) == step["challenger/n_datums"]
    for entry in entries.values():
        totals = sum((Counter({batch["kind"]: sum(batch["answers"])}) for batch in entry["batches"]), Counter())
        assert totals == {kind: count for kind, count in entry["tokens"].items() if kind != "prefilled"}


@pytest.mark.integration
def test_it_has_the_machine_and_the_seconds_of_each_activity(recounted):
    entries, summary = ledger(recounted[0]), json.loads((recounted[0] / "rounds_summary.json").read_text())[0]
    assert {(entry["machine"]["kind"], entry["machine"]["chips"]) for entry in entries.values()} == {("cpu", 1)}
    for stage, idle in (("challenger", set()), ("pairs", {"scoring", "training"}), ("solver", {"sampling"})):
        seconds = entries[1, stage]["seconds"]
        assert {activity for activity in ("sampling", "scoring", "training") if not seconds[activity]} == idle
        assert sum(seconds.values()) == pytest.approx(summary[stage]["seconds"], abs=0.01)


@pytest.mark.integration
def test_tensorboard_reads_the_metrics(recounted):
    folder = recounted[0]
    for stage in ("challenger", "solver"):
        events, rows = (
            EventAccumulator(str(folder / "round_1" / stage)).Reload(),
            cli.read_rows(folder / f"round_1/{stage}/metrics.jsonl"),
        )
        for key in rows[0]:
            assert [event.value for event in events.Scalars(key)] == pytest.approx([row[key] for row in rows], rel=1e-6)
    rounds = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [event.step for event in rounds.Scalars("eval/own/accuracy")] == [0, 1]


@pytest.mark.parametrize("limit", [["--max_hours=100"], ["--max_cost=50", "--price_per_hour=0.5"]])
def test_a_budget_stops_a_run_which_goes_on_once_it_is_raised(
    limit, two_fake_rounds, fake_engine, talker, tmp_path, monkeypatch
):
    check = Budget.check

    def hours_pass_in_dpo(budget):
        if (tmp_path / "round_1/dpo_data.jsonl").exists():
            budget._started -= 40 * 3600
        check(budget)

    with monkeypatch.context() as patch:
        patch.setattr(Budget, "check", hours_pass_in_dpo)
        stopped = cli.run(talker, tmp_path, *limit)
    assert stopped.status == 75 and limit[0] in stopped.err.splitlines()[-1]
    assert list(ledger(tmp_path)) == [(0, "start"), (1, "challenger"), (1, "pool"), (1, "pairs"), (0, "watch")]
    again = cli.run(talker, tmp_path, *limit)
    assert again.is_refusal(limit[0], "Raise") and "Loading" not in again.err

    assert cli.run(talker, tmp_path, *limit, f"{limit[0]}0").status == 0
    assert cli.read_rows(tmp_path / "round_1/solver/metrics.jsonl") == cli.read_rows(
        two_fake_rounds[0] / "round_1/solver/metrics.jsonl"
    )
    assert ledger(tmp_path)[1, "solver"]["batches"] == ledger(two_fake_rounds[0])[1, "solver"]["batches"]


def test_a_cost_limit_needs_a_price(talker, tmp_path):
    assert cli.run(talker, tmp_path, "--max_cost=1").is_refusal("--price_per_hour", "cpu")
