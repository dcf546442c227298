import io
import re
import traceback

from gzero_jax.errors import UserError
from gzero_jax.io import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown_on(stream, monkeypatch):
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", -1)
    meter = progress.Progress()
    meter.stage = "round 1 pool"
    with meter.task("sampling", 4) as task, meter.task("a part of it", 2):
        task.advance()
        meter.count("sampled", 30)
        task.bar.refresh()
    assert meter.tokens == {"sampled": 30}
    return stream.getvalue()


def test_a_log_gets_plain_lines_with_speed_and_time_left(monkeypatch):
    shown = shown_on(io.StringIO(), monkeypatch)
    assert re.fullmatch(r"round 1 pool: sampling 1/4, [\d,]+ tokens/s, \d\d:\d\d left\n", shown)


def test_a_terminal_gets_a_bar_that_redraws_in_place(monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")  # A fast machine's rate has more digits than fit in 80.
    monkeypatch.setenv("LINES", "24")
    shown = shown_on(Terminal(), monkeypatch)
    assert re.search(r"\rround 1 pool: sampling .{12} 1/4, [\d,]+ tokens/s, \S+ left", shown)
    assert "\n" not in shown and "a part" not in shown


def test_an_error_that_python_prints_has_its_terminal_codes_spelled_out():
    assert traceback.format_exception(UserError("a\x1b[2Jb"))[-1].endswith(": a\\x1b[2Jb\n")
