"""The page, in a real browser."""

import base64
import json
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from playwright import sync_api

from gzero_jax.analysis.report import charts
from gzero_jax.analysis.report.record import RunRecord
from gzero_jax.flags.parse import parse
from gzero_jax.io.hosts import Hosts
from gzero_jax.monitor.warnings import length_drift
from gzero_jax.runs.opening import existing_run
from tests.commands import cli
from tests.experiments.test_keeping_rounds import answering

pytestmark = pytest.mark.integration

HOSTILE = "</script><script>window.ran = 1</script><!--<script><img src=x onerror='window.ran = 2'> {{ 7 * 7 }} 語🙂"
CHARTS = 15


@pytest.fixture(scope="module")
def page():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the path")
    quiet = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=quiet).new_page(offline=True)


@pytest.fixture
def report(page):
    """Makes a run's page and opens it. Afterwards, it must have logged nothing and asked for nothing."""
    problems = []
    listeners = {
        "console": lambda message: problems.append(message.text),
        "pageerror": lambda error: problems.append(error),
        "request": lambda r: "/report.html" in r.url or r.url.startswith("data:") or problems.append(r.url),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    page.set_viewport_size({"width": 1280, "height": 720})

    def show(folder, *flags):
        page.goto(Path(cli.gzero("report", *cli.stored_in(folder), "--json", *flags).data["output"]).as_uri())
        assert page.evaluate("[...document.images].every((image) => image.naturalWidth)")
        return page

    yield show
    page.goto("about:blank")
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert problems == []


@pytest.fixture
def without_charts(monkeypatch):
    """They take most of a page's time."""
    monkeypatch.setattr("gzero_jax.analysis.report.page.draw_charts", lambda runs: iter(()))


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
    for words in (
        "-2.50 points [-4.00, -1.00], a loss beyond noise",
        "Finished 2 rounds",
        "2.5 hours",
        "$24.00",
        "9 of 10 answers",
    ):
        assert words in verdict
    assert page.locator("figure img").count() == CHARTS


def test_pairs_can_be_searched_sorted_and_filtered(report, folder, without_charts):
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


def test_each_token_is_shaded_by_its_share_of_delta(report, folder, without_charts):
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
    with tarfile.open(Path(__file__).parents[1] / "runs/stored/0.4.0.tar.xz") as stored:
        stored.extractall(tmp_path, filter="data")
    before = cli.contents(folder)
    page = report(folder, f"--compare={two_rounds[0]},runs/stored")
    running, finished, old = page.locator("#verdict article").all_inner_texts()
    assert "Not finished: 1 of 2 rounds" in running and "Finished 2 rounds" in finished and "runs/stored" in old
    assert page.locator("figure img").count() == 3 * CHARTS
    page.select_option("#run", "runs/stored")
    page.select_option("#round", "round 1")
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


def visible_width(page):
    return page.evaluate("document.documentElement.scrollWidth")


def test_all_dropped_rows_can_be_listed_and_each_says_why(report, folder, without_charts):
    rows = pool(folder)
    trained = cli.read_rows(folder / "round_1/dpo_data.jsonl")[0]
    next(row for row in rows if row["a_hard"] == trained["rejected"])["a_assisted"] = "No."
    cli.write_rows(folder / "round_1/raw_pool.jsonl", rows)
    page = report(folder)
    page.select_option("#round", "round 1")
    page.select_option("#fate", "dropped")
    headers = page.locator(".pair header").all_text_contents()
    assert len(headers) == len(rows) - 3 and sum("3 characters, under the floor of 5" in each for each in headers) == 1
    assert any(f"outside the δ window: it keeps {min(row['delta'] for row in rows):.4f} to" in each for each in headers)
    assert "Not sampled, because only the questions that may be trained on" in page.inner_text("#list")
    page.select_option("#round", "round 2")
    assert "not needed: training had its pairs" in page.inner_text("#list")


def test_the_list_follows_its_controls_after_back_and_starts_in_view(report, folder, without_charts):
    page = report(folder)
    page.set_viewport_size({"width": 1024, "height": 500})
    for control in (lambda: page.click("#next"), lambda: page.select_option("#order", "highest δ first")):
        page.evaluate("scrollTo(0, document.body.scrollHeight)")
        control()
        controls, first = page.locator(".controls").bounding_box(), page.locator(".pair").first.bounding_box()
        assert controls["y"] + controls["height"] - 1 <= first["y"] < 400
    page.select_option("#round", "round 2")
    before = page.inner_text("#list")
    page.goto("data:text/html,elsewhere")
    page.go_back()
    sync_api.expect(page.locator("#position")).to_have_text(f"1 to {len(pool(folder, 2))} of {len(pool(folder, 2))}")
    assert page.input_value("#round") == "round 2" and page.inner_text("#list") == before


def test_a_tap_or_the_keyboard_explains_a_token_and_a_line_break_shows(report, folder, without_charts):
    rows = pool(folder)
    rows[0] |= {"a_hard": "ab\n", "a_hard_token_chars": [2, 1, 0], "a_hard_token_deltas": [0.693, -0.6, 0.0]}
    cli.write_rows(folder / "round_1/raw_pool.jsonl", rows)
    page = report(folder)
    first = page.locator(".pair").first
    first.locator(".token").first.click()
    assert "“ab”: the hint made it 2.00 times less likely (0.693 nats). That is 53.6% of" in first.inner_text()
    page.keyboard.press("ArrowRight")
    assert "“↵”: the hint made it 1.82 times more likely" in first.inner_text()
    assert first.locator(".break").bounding_box()["width"] > 0


def test_on_a_phone_a_tokens_number_is_on_the_screen_with_it(report, folder, without_charts):
    rows = pool(folder)
    rows[0] |= {"a_hard": "a\n" * 40, "a_hard_token_chars": [2] * 40, "a_hard_token_deltas": [0.5] * 40}
    rows[0] |= {"a_assisted": "b\n" * 40}
    cli.write_rows(folder / "round_1/raw_pool.jsonl", rows)
    page = report(folder)
    page.set_viewport_size({"width": 390, "height": 600})
    (token := page.locator(".pair .token").first).click()
    for each in (token, page.locator(".pair .reading").first):
        sync_api.expect(each).to_be_in_viewport(ratio=0.9)


def test_the_pairs_have_a_link_a_pager_below_and_a_focus_that_stays_in_view(report, folder, without_charts):
    page = report(folder)
    page.click("nav a[href='#pairs']")
    sync_api.expect(page.locator("#pairs h2")).to_be_in_viewport()
    page.focus("#next-below")
    for _ in range(10):
        page.keyboard.press("Shift+Tab")
        controls, focus = page.locator(".controls").bounding_box(), page.locator(":focus").bounding_box()
        assert focus["y"] >= controls["y"] + controls["height"]
    page.click("#next-below")
    assert page.text_content("#position").startswith("21 to")
    sync_api.expect(page.locator(".pair").first).to_be_in_viewport()


def test_the_lost_pairs_add_up_to_the_pool_and_stages_have_their_own_names(folder):
    run = RunRecord.read("run", existing_run(parse(cli.stored_in(folder))[0], Hosts()), 10**6)
    drawers, figure = charts._charts([run]), Figure()
    lost, time = figure.subplots(2)
    drawers["Pairs lost at each filter rule"](lost, run)
    kept = sum(len(cli.read_rows(folder / f"round_{n}/dpo_data.jsonl")) for n in (1, 2))
    assert kept + sum(bar.get_width() for bar in lost.patches) == len(pool(folder) + pool(folder, 2))
    drawers["Where the time went"](time, run)
    assert {"Proposer", "probes"} <= {label.get_text() for label in time.get_yticklabels()}


def test_a_pool_without_delta_is_listed(report, folder, without_charts):
    unscored = dict.fromkeys(("a_hard", "delta", "a_hard_token_chars", "a_hard_token_deltas"))
    cli.write_rows(folder / "round_1/raw_pool.jsonl", [row | unscored for row in pool(folder)])
    assert "because distillation has no use for it" in report(folder).locator(".pair").first.inner_text()


@pytest.mark.parametrize("text", ["answers have shrunk from 90 to 9 characters", length_drift({"length_ratio": 0.1})])
def test_a_warning_about_length_names_the_probes_and_links_to_their_chart(text, report, folder):
    path = folder / "watch/round_2.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"warnings": [f"{text}."]}))
    page = report(folder)
    warning = page.locator(".warnings li", has_text="the probes' answers have shrunk")
    assert page.locator(warning.locator("a").get_attribute("href")).inner_text().strip() == "Probes: answer length"
    assert "not graded" in page.inner_text(".before-and-after") and "Why does ice" in page.inner_text(".answers")


@pytest.fixture
def graded(talker, fake_engine, tmp_path):
    """Makes runs whose grader passes no answer of the base model's. It fails the trained one on two prompts."""
    prompts = [{"prompt": f"Describe {number} {'<b>' * (number == 5)}?"} for number in range(24)]
    test = f"--eval_tasks={cli.write_rows(tmp_path / 'own.jsonl', prompts)}", "--eval_max_tokens=32"
    (tmp_path / "plugin.py").write_text(f"""
import pathlib
def grade(prompt, response):
    bases = pathlib.Path({str(tmp_path)!r}).glob("*/base/eval/own_responses.jsonl")
    is_the_bases = any(f'"{{prompt}}", "response": "{{response}}"' in path.read_text() for path in bases)
    return not is_the_bases and prompt.split()[1] not in ("0", "1")
""")

    def make(name, *flags, command="run"):
        flags = cli.run_flags(talker, tmp_path / name, *test, f"--plugin={tmp_path / 'plugin.py'}", *flags)
        assert cli.gzero(command, *flags).status == 0
        return tmp_path / name

    return make


def test_a_real_gain_is_called_one_and_the_changed_verdicts_come_first(report, graded, without_charts):
    run = graded("gain")
    page = report(run)
    assert "+91.67 points" in page.inner_text(".headline") and "a gain beyond noise" in page.inner_text(".headline")
    assert "base\town score\t0.00" in page.inner_text("#verdict table")
    cards = page.locator(".answers")
    assert cards.evaluate_all("(all) => all.map((card) => card.matches('.better'))") == [True] * 22 + [False] * 2
    base, trained = (cli.read_rows(run / name / "eval/own_responses.jsonl")[5] for name in ("base", "round_1"))
    assert cards.nth(3).locator(".text").all_text_contents() == [base["prompt"], base["response"], trained["response"]]
    page.get_by_label("Show only those that the trained model fails: 2 of 24").check()
    assert page.locator(".answers:visible header").all_inner_texts() == ["Describe 0 ?", "Describe 1 ?"]

    (run / "round_1/eval/summary.json").unlink()
    assert "evaluation is incomplete, and lacks own" in report(run).inner_text(".warnings")


def test_compared_runs_stack_in_a_narrow_window_and_share_their_bins(report, graded):
    runs = graded("one"), graded("two", "--dpo_lr=1e-2"), graded("three", "--num_questions=40", "--eval_limit=20")
    page = report(runs[0], "--compare=two,three", f"--plugin={runs[0].with_name('plugin.py')}")
    for width, columns in ((390, 1), (1024, 2)):
        page.set_viewport_size({"width": width, "height": 800})
        boxes = [article.bounding_box() for article in page.locator("#verdict article").all()]
        assert len({box["x"] for box in boxes}) == columns and min(box["width"] for box in boxes) > 340
        assert visible_width(page) == width
    alike, unlike = page.locator(".comparison").all_inner_texts()
    assert "dpo_lr: 0.001 against 0.01" in alike and "within noise" in alike and "not tested alike" in unlike
    assert "They differ in num_questions: 16 against 40" in unlike and "cannot be compared" in unlike
    assert alike.index("dpo_lr") < alike.index("within noise")
    histograms = page.locator("figure", has_text="kept window").locator("img")
    assert [each.get_attribute("alt").rpartition(" ")[2] for each in histograms.all()] == ["one", "two", "three"]
    sources = (base64.b64decode(each.get_attribute("src").partition(",")[2]).decode() for each in histograms.all())
    outlines = (re.search(r'd="([^"]*)"[^>]*fill: none; stroke: #1f77b4', svg)[1] for svg in sources)
    assert len({len(set(re.findall(r"[ML] ([\d.]+)", outline))) for outline in outlines}) == 1
    page.select_option("#run", "three")
    assert page.text_content("#position").endswith(f"of {len(pool(runs[2]))}")


def test_a_sweep_and_a_calibration_have_their_tables(report, graded, server):
    run = graded("swept", "--sweep_windows=0-50,50-100", "--full_pool", command="sweep")
    server.judge = lambda *_: "A"
    for entry in (rows := pool(run)):
        entry["a_assisted"] = "Sure."
    cli.write_rows(run / "round_1/raw_pool.jsonl", rows)
    assert cli.gzero("calibrate", *cli.stored_in(run), server.flag).status == 0
    page = report(run)
    page.set_viewport_size({"width": 390, "height": 800})
    verdict = page.inner_text("#verdict")
    assert "50-100" in verdict and "Calibration of round 1" in verdict and "model-labelled" in verdict
    assert page.locator("figure", has_text="Calibration of δ").count() == 1 and visible_width(page) == 390


def test_a_run_that_stopped_itself_on_an_empty_pool_says_so(report, graded):
    page = report(graded("empty", "--challenger_max_tokens=2", "--num_rounds=3"))
    verdict = page.inner_text("#verdict")
    assert "Stopped itself after round 1" in verdict and "only 0 of 16 proposals" in verdict
    assert "No proposal was valid" in verdict and page.text_content("#position") == "No pairs"


def test_the_headline_is_of_the_last_sound_round(fake_engine, talker, without_charts, tmp_path, monkeypatch):
    answering(monkeypatch, "watch/answer", ["tea owls salt jazz rain maps"] * 2 + [""])
    test = cli.write_rows(tmp_path / "own.jsonl", [{"prompt": "Why?", "answer": 1}])
    assert (
        cli.run(talker, tmp_path / "run", "--num_rounds=2", f"--eval_tasks={test}", "--eval_max_tokens=32").status == 0
    )
    assert cli.gzero("report", *cli.stored_in(tmp_path / "run")).status == 0
    page = (tmp_path / "run/report.html").read_text()
    assert '"headline">Round 1, own accuracy' in page and "Round 2 collapsed" in page and "own, round 1" in page
