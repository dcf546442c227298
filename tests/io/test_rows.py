"""Every ordinary way to save some rows gives those rows."""

import csv
import datetime
import gzip
import io
import json
import random
import subprocess
import sys

import pyarrow.parquet
import pytest

from gzero_jax.errors import UserError
from gzero_jax.io.rows import read_rows
from gzero_jax.method.records import PoolEntry
from tests.commands import cli

PIECES = ["tea", " ", ",", ";", "\t", '"', "\n", "é", "語", "😀", "\u2028", "\x85", "\0", "[", "{", "\\", "<|im_end|>"]


def as_sheet(rows, delimiter, above="", spell=str, end="\r\n"):
    text = io.StringIO(above, newline="")
    text.seek(0, io.SEEK_END)
    writer = csv.writer(text, delimiter=delimiter, lineterminator=end, quoting=csv.QUOTE_ALL if end == "\r" else 0)
    comma = "," if delimiter == ";" else "."
    writer.writerow(map(spell, rows[0]))
    for row in rows:
        writer.writerow(str(value).replace(".", comma) if type(value) is float else value for value in row.values())
    return text.getvalue()


FORMS = {
    "lines": lambda rows: "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows),
    "lines with gaps": lambda rows: "\r\n" + "\r\n\r\n".join(map(json.dumps, rows)),
    "other case": lambda rows: "\n".join(json.dumps({k.upper(): v for k, v in row.items()}) for row in rows),
    "array": lambda rows: json.dumps(rows, ensure_ascii=False),
    "indented array": lambda rows: "\n " + json.dumps(rows, indent=2).replace("\n", "\r\n") + "\n",
    "csv": lambda rows: as_sheet(rows, ","),
    "tsv": lambda rows: as_sheet(rows, "\t", spell=str.title, end="\n"),
    "old mac": lambda rows: as_sheet(rows, ",", end="\r"),
    "semicolons": lambda rows: as_sheet(rows, ";", above="sep=;\r\n") + ";;;\r\n\r\n",
    "titled": lambda rows: as_sheet(rows, ",", above="My pool, with each question,,\r\n,,\r\n", spell=" {} ".format),
    "bracketed title": lambda rows: as_sheet(rows, ",", above="[draft] pool\r\n"),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("form", FORMS)
def test_random_rows_come_back(form, encoding, tmp_path):
    rng = random.Random(form)

    def text():
        return "x" + "".join(rng.choices(PIECES, k=rng.randrange(8)))

    rows = [
        {
            "question": text(),
            "a_hard": text(),
            "a_assisted": rng.choice([text(), None]),
            "delta": rng.gauss(0, 1e-3),
            "a_hard_ids": [1, 2],
        }
        for _ in range(40)
    ]
    (path := tmp_path / "rows.txt").write_bytes(FORMS[form](rows).encode(encoding))
    expected = [
        PoolEntry(r["question"], "", r["a_hard"], r["a_assisted"], None, None, r["delta"], (1, 2)) for r in rows
    ]
    assert list(map(PoolEntry.from_row, read_rows(path, PoolEntry.keys()))) == expected


@pytest.mark.parametrize("seed", range(20))
def test_a_file_that_is_mangled_at_random_gives_rows_or_a_message(seed, tmp_path):
    rng, rows = random.Random(seed), [{"question": "a,b", "a_hard": "c\nd", "a_assisted": "e", "delta": 0.5}] * 3
    for form in FORMS.values():
        content = bytearray(form(rows).encode())
        for _ in range(3):
            content[(at := rng.randrange(len(content))) : at + rng.randrange(3)] = rng.choice(
                [b"", b'"', b"\xff", b"\n", b","]
            )
        (path := tmp_path / "rows").write_bytes(content)
        try:
            assert len(list(map(PoolEntry.from_row, read_rows(path, PoolEntry.keys())))) < 8
        except UserError as error:
            assert str(error).startswith(str(path))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'prompt,id\n"two\nlines",1\nx,y,z\n', "line 4: more cells"),
        (b'prompt,id\nfine,1\n"open,2\n', "line 3: a quote"),
        (b"text,id\nx,1\n", "header with prompt"),
        (b"prompt,prompt\nx,y\n", "two columns"),
        (b'[{"prompt": "a"},\n\n {"prompt": 5}]', "line 3: the field 'prompt' must be text"),
        (b'[{"prompt": "a"}', "closing bracket"),
        (b'[{"prompt": "a"}]\n[{"prompt": "b"}]', "line 2: .*more after the array"),
        (b"PK\x03\x04", "workbook.*CSV UTF-8"),
        (b'// mine\n{"prompt": "a"}', "line 2: JSON begins here"),
        (b"%PDF-1.7", "formatted document"),
        (rb"{\rtf1\ansi", "formatted document"),
        (b"```csv\nprompt,id\nWhy?,1\n```\nHope that helps!", "line 4: '```' is Markdown"),
        (b'Here:\n```json\n{"prompt": "a"}\n```', "line 2: '```json' is Markdown"),
        (b"| prompt | id |\n|---|:-:|\n| Why? | 1 |", "line 2: .* is Markdown"),
        (b'{"prompt": ' + b"[" * 101 + b"]" * 101 + b"}", "100 levels"),
        (b'{"prompt": "' + b"x" * 17_000_000 + b'"}', "at most 16,000,000"),
        (b'[{"prompt": "' + b"x" * 17_000_000 + b'"}]', "at most 16,000,000"),
        (b"prompt\n" + b"x" * 17_000_000, "at most 16,000,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named(content, message, tmp_path):
    (path := tmp_path / "rows").write_bytes(content)
    with pytest.raises(UserError, match=message):
        [row.text("prompt") for row in read_rows(path, ["prompt"])]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["cp1252", "mac-roman", "gbk"])
def test_another_encoding_is_named_with_the_line_where_it_shows(encoding, end, tmp_path):
    for line in (2, 700, 5000):
        (path := tmp_path / "rows.csv").write_bytes(end.join(["prompt"] * (line - 1) + ["café", "x"]).encode(encoding))
        with pytest.raises(UserError, match=f"rows.csv, line {line}: .*another encoding.*CSV UTF-8"):
            list(read_rows(path, ["prompt"]))


def questions_in(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row.text("question") for row in read_rows(path, ["question", "hint", "context"], prose="questions")]


@pytest.mark.parametrize("name", ["mine.txt", "mine.md", "mine"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_line_of_plain_text_is_a_question_as_typed(name, encoding, tmp_path):
    lines = ["[1] Hint, question, or both?", '"Why" is it; or | not?', "Context", "# of legs?", "1.\tWhy\u2028語?"]
    for first in range(2):
        for end in ("\n", "\r\n", "\r", " \n\n"):
            assert questions_in(tmp_path / name, end.join(lines[first:]).encode(encoding)) == lines[first:]


@pytest.mark.parametrize(
    "content",
    [
        '{"question": "A, b?"}',
        '[\n {"question": "A, b?"}\n]',
        'Question\n"A, b?"',
        'question, hint\n"A, b?",c',
        "Our list\n\nAsked by\tQuestion\nme\tA, b?",
    ],
)
def test_a_text_file_with_json_or_a_header_is_a_table(content, tmp_path):
    assert questions_in(tmp_path / "mine.txt", content) == ["A, b?"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("mine.txt", "```\nWhy?\n```", "line 1: '```' is Markdown"),
        ("mine.md", "Why?\n\n## Billing\nHow?", "line 3: '## Billing' is Markdown"),
        ("mine.txt", "Why?\n---\nHow?", "line 2"),
        ("mine.txt", "{'question': 'Why?'}", "line 1: not valid JSON"),
        ("mine.txt", 'Mine:\n{"question": "Why?"}', "line 2: this is JSON"),
        ("mine.jsonl", "Why?", "is not JSON"),
        ("mine.csv", "Why?,Because.", "Name the columns"),
        ("mine.dat", "Why is\0", "binary"),
        ("mine.xlsx", "PK\x03\x04", "is a workbook. Save its sheet as CSV"),
    ],
)
def test_what_is_no_question_is_refused(name, content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        questions_in(tmp_path / name, content)


def test_an_array_gives_the_values_that_lines_give(tmp_path):
    row = {"text": "\ud83d", "id": 10**30, "score": float("inf")}
    (path := tmp_path / "rows.json").write_text(json.dumps([row]))
    assert [each.fields for each in read_rows(path)] == [row]


def test_one_column_keeps_its_commas(tmp_path):
    (path := tmp_path / "rows.csv").write_text('Prompt\nOne, two; three\n"Four, five"\n')
    assert [row.fields for row in read_rows(path, ["prompt"])] == [
        {"prompt": "One, two; three"},
        {"prompt": "Four, five"},
    ]


@pytest.mark.parametrize("zipped", [False, True])
def test_parquet_gives_the_rows_of_json_lines(zipped, tmp_path):
    rows = [
        {"Prompt": f"é {n}", "turns": [{"role": "user", "content": "語"}], "n": n, "none": None} for n in range(600)
    ]
    table = pyarrow.Table.from_pylist([row | {"day": datetime.date(2020, 1, 2)} for row in rows])
    pyarrow.parquet.write_table(table, path := tmp_path / "rows.bin", row_group_size=250)
    if zipped:
        path.write_bytes(gzip.compress(path.read_bytes()))
    expected = [
        row.fields | {"day": "2020-01-02"} for row in read_rows(cli.write_rows(tmp_path / "a", rows), ["prompt"])
    ]
    assert [row.fields for row in read_rows(path, ["prompt"])] == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_gzip_gives_the_rows_inside(encoding, tmp_path):
    (path := tmp_path / "rows.csv.gz").write_bytes(gzip.compress("prompt;n\né;1\n".encode(encoding)))
    assert [row.fields for row in read_rows(path, ["prompt"])] == [{"prompt": "é", "n": "1"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [(gzip.compress(b'{"a": 1}\n' * 5000)[:-12], "damaged gzip"), (b"PAR1" + bytes(40), "damaged Parquet")],
    ids=["gzip", "Parquet"],
)
def test_a_download_that_broke_off_is_named(content, message, tmp_path):
    (path := tmp_path / "rows").write_bytes(content)
    with pytest.raises(UserError, match=message):
        list(read_rows(path))


@pytest.mark.integration
def test_filter_accounts_for_every_row_of_a_random_pool_read_from_a_pipe(tmp_path):
    rng = random.Random(0)
    answers = [None, "short", "User: " + "x" * 200, "ab" * 400, *(rng.randbytes(n).hex() for n in (60, 90, 400))]
    pool = [
        {"question": "q", "a_hard": "h" * 150, "a_assisted": rng.choice(answers), "delta": rng.randrange(9), "id": n}
        for n in range(rng.randint(1, 300))
    ]
    low, high = sorted(rng.uniform(0, 100) for _ in range(2))
    flags = "--input=/dev/stdin", f"--output={tmp_path / 'out'}", f"--pct_low={low}", f"--pct_high={high}", "--json"
    command = [sys.executable, "-m", "gzero_jax.main", "filter", *flags]
    counts = json.loads(subprocess.run(command, input=json.dumps(pool), capture_output=True, text=True).stdout)
    inside = [row for row in pool if counts["window"][0] <= row["delta"] <= counts["window"][1]]
    assert (counts["rows"], counts["in_window"]) == (len(pool), len(inside))
    assert [pair["id"] for pair in cli.read_rows(tmp_path / "out")] == [
        r["id"] for r in inside if r["a_assisted"] in answers[4:6]
    ]
