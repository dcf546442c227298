"""The page, in a real browser."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from playwright import sync_api

from tests.commands import cli

pytestmark = pytest.mark.integration

HOSTILE = "</script><script>window.ran = 1</script><!--<script><img src=x onerror='window.ran = 2'> {{ 7 * 7 }} 語🙂"
CHARTS, CHARTS_OF_THE_WATCH = 15, 4


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the path")
    quiet = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=quiet)


@pytest.fixture
def report(browser):
    """Makes a run's page and opens it. Afterwards, it must have logged nothing and asked for nothing."""
    page, problems = browser.new_page(offline=True), []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda r: r.url.endswith("/report.html") or r.url.startswith("data:") or problems.append(r.url))

    def show(folder, *flags):
        page.goto(Path(cli.gzero("report", *cli.stored_in(folder), "--json", *flags).data["output"]).as_uri())
        assert page.evaluate("[...document.images].every((image) => image.naturalWidth)")
        return page

    yield show
    page.close()
    assert problems == []


@pytest.fixture
def folder(two_rounds, tmp_path):
    return shutil.copytree(two_rounds[0], tmp_path / "run")


def pool(folder, number=1):
    return cli.read_rows(folder / f"round_{number}/raw_pool.jsonl")


def test_it_starts_with_the_verdict_and_has_every_chart(report, folder):
    change = {"points": -2.5, "interval": [-4, -1], "within_noise": False}
    entry = {"accuracy": 40, "intervals": {"accuracy": [30, 50]}, "change": {"accuracy": change}}
    (folder / "round_2/eval").mkdir()
    (folder / "round_2/eval/summary.json").write_text(json.dumps({"own": entry | {"cut_off": 9, "responses": 10}}))
    (folder / "spent.json").write_text(json.dumps({"hours": 2.5, "dollars": 24}))
    page = report(folder)
    verdict = page.locator("section").first.inner_text()
    for words in ("-2.50 points [-4.00, -1.00], a loss", "Finished 2 rounds", "2.5 hours", "$24.00", "9 of 10 answers"):
        assert words in verdict
    assert page.locator("figure img").count() == CHARTS


def test_pairs_can_be_searched_sorted_and_filtered(report, folder):
    page, rows = report(folder), pool(folder) + pool(folder, 2)
    headers = page.locator(".pair header")
    assert page.text_content("#position") == f"1 to 20 of {len(rows)}"
    page.click("#next")
    assert headers.count() == len(rows) - 20
    page.select_option("#order", "highest δ first")
    assert f"{max(row['delta'] for row in rows):.4f}" in headers.first.text_content()
    page.select_option("#fate", "trained on")
    assert headers.count() == sum(len(cli.read_rows(folder / f"round_{n}/dpo_data.jsonl")) for n in (1, 2))
    page.select_option("#fate", "")
    page.select_option("#family", rows[0]["family"])
    assert page.text_content("#position").endswith(f"of {sum(row['family'] == rows[0]['family'] for row in rows)}")
    page.select_option("#family", "")
    wanted = rows[0]["a_hard"][:12]
    page.fill("#search", wanted.upper())
    texts = ([row[key] or "" for key in ("question", "hint", "a_hard", "a_assisted")] for row in rows)
    found = sum(any(wanted.lower() in text.lower() for text in each) for each in texts)
    assert page.text_content("#position").endswith(f"of {found}") and found < len(rows)
    page.fill("#search", "(.*")
    assert page.text_content("#position") == "No pairs"


def test_each_token_is_shaded_by_its_share_of_delta(report, folder):
    row, tokens = pool(folder)[0], report(folder).locator(".pair").first.locator(".token")
    deltas = np.array(row["a_hard_token_deltas"])
    assert deltas.mean() == pytest.approx(row["delta"], abs=1e-4)
    assert "".join(tokens.all_text_contents()) == row["a_hard"] and tokens.count() == len(row["a_hard_ids"])
    depths = tokens.evaluate_all(
        "(all) => all.map((t) => t.style.getPropertyValue('--depth') * (t.matches('.less') ? 1 : -1))"
    )
    np.testing.assert_allclose(depths, 0.7 * deltas / abs(deltas).max(), atol=0.001 / abs(deltas).max())


def test_markup_in_answers_and_names_stays_text(report, folder):
    rows = pool(folder)
    rows[0] |= dict.fromkeys(("question", "hint", "a_hard", "a_assisted"), HOSTILE)
    rows[0] |= {"a_hard_token_chars": [len(HOSTILE) - 1, 1], "a_hard_token_deltas": [1.0, -1.0]}
    cli.write_rows(folder / "round_1/raw_pool.jsonl", rows)
    renamed = folder.rename(folder.with_name("<img src=x onerror=alert(1)>$^"))
    page = report(renamed)
    assert page.locator(".pair").first.locator(".text").all_text_contents() == [HOSTILE] * 4
    assert page.locator(".pair .token").nth(1).text_content() == "🙂"
    assert page.text_content("h1") == renamed.name and page.evaluate("window.ran") is None


def test_a_running_run_stands_beside_a_finished_one_and_one_of_the_first_release(report, folder, two_rounds, tmp_path):
    for name in ("stages", "solver"):
        shutil.rmtree(folder / "round_2" / name)
    with tarfile.open(Path(__file__).parents[1] / "runs/stored/0.1.0.tar.xz") as stored:
        stored.extractall(tmp_path, filter="data")
    before = cli.contents(folder)
    page = report(folder, f"--compare={two_rounds[0]},runs/stored")
    running, finished, old = page.locator("#verdict article").all_inner_texts()
    assert "Not finished: 1 of 2 rounds" in running and "Finished 2 rounds" in finished and "runs/stored" in old
    assert page.locator("figure img").count() == 3 * CHARTS - CHARTS_OF_THE_WATCH
    page.select_option("#source", "runs/stored, round 1")
    assert page.locator(".unhinted").first.text_content() == pool(tmp_path / "runs/stored")[0]["a_hard"]
    assert cli.contents(folder).items() >= before.items()


def test_a_run_that_has_only_begun_has_a_page(report, folder):
    for number in (1, 2):
        shutil.rmtree(folder / f"round_{number}")
    (folder / "ledger.json").unlink()
    page = report(folder)
    assert "0 of 2 rounds" in page.inner_text("#verdict") and page.text_content("#position") == "No pairs"


def test_a_missing_run_is_refused(folder, tmp_path):
    assert cli.gzero("report", *cli.stored_in(tmp_path / "typo")).is_refusal("no run")
    assert cli.gzero("report", *cli.stored_in(folder), "--compare=typo").is_refusal("--compare", "typo")
