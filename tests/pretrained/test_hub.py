import contextlib
import hashlib
import http.server
import json
import subprocess
import sys
import threading
from urllib.parse import urlsplit

import pyarrow.parquet
import pytest

from tests.commands import cli

pytestmark = pytest.mark.integration

NAME, COMMIT = "some/model", "c" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Starts a hub whose `respond(path)` gives a status, headers and a body. The cache lasts for the test."""

    @contextlib.contextmanager
    def serve(respond):
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                status, headers, body = respond(urlsplit(self.path).path)
                self.send_response(status)
                for name, value in (headers | {"Content-Length": len(body)}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body if self.command == "GET" else b"")

            do_HEAD = do_GET

        with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
            monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
            yield
            server.shutdown()

    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    return serve


def mirror_of(folder, listed=("main",)):
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    listing = [{"type": "file", "path": name, "size": len(body), "oid": name} for name, body in files.items()]
    pages = {
        f"/api/models/{NAME}{at}": {"id": NAME, "sha": COMMIT} for at in ("", *(f"/revision/{at}" for at in listed))
    }
    pages |= {f"/api/models/{NAME}/tree/{at}": listing for at in listed}
    bodies = {path: json.dumps(page).encode() for path, page in pages.items()}
    bodies |= {f"/{NAME}/resolve/{at}/{name}": body for name, body in files.items() for at in ("main", COMMIT)}

    def respond(path):
        if path not in bodies:
            return 404, {}, b""
        return 200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(bodies[path]).hexdigest()}, bodies[path]

    return respond


def test_a_licence_is_tried_on_the_weights_and_a_busy_hub_is_asked_again(hub, random_model):
    mirror, asked = mirror_of(random_model), []

    def respond(path):
        asked.append(path)
        if len(asked) <= 2:
            return 503, {}, b""
        return (403, {"X-Error-Code": "GatedRepo"}, b"") if path.endswith(".safetensors") else mirror(path)

    program = f"from gzero_jax.pretrained.model import PretrainedModel as M; M.open({NAME!r}).check_weights()"
    with hub(respond):
        assert "is gated" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr


@pytest.mark.parametrize(
    ("status", "code", "way_out"), [(403, "GatedRepo", "hf auth login"), (503, "", "Try again later")]
)
def test_a_gated_model_and_a_hub_that_is_down_are_named(status, code, way_out, hub, tmp_path):
    with hub(lambda _: (status, {"X-Error-Code": code}, b"")):
        assert cli.gzero_without([], f"--model_name={NAME}", *cli.stored_in(tmp_path / "run")).is_refusal(way_out)


def test_a_model_comes_from_a_mirror_that_lists_no_commit_and_then_from_the_cache(hub, random_model, tmp_path):
    prompts, answers = cli.write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Hello"}]), tmp_path / "answers.jsonl"
    command = "sample", "--backend=numpy", "--solver_max_tokens=4", f"--input={prompts}", f"--output={answers}"
    assert cli.gzero(*command, f"--model_name={random_model}").status == 0
    expected = cli.read_rows(answers)
    for respond in (mirror_of(random_model), lambda _: (403, {}, b"")):
        answers.unlink()
        with hub(respond):
            outcome = cli.gzero_without([], *command, f"--model_name={NAME}")
        assert outcome.status == 0, outcome.err
        assert cli.read_rows(answers) == expected


def test_a_benchmarks_file_comes_from_the_hub_and_one_that_is_missing_is_named(hub, tmp_path):
    problems = pyarrow.Table.from_pylist([{"Problem": f"{n} + 1?", "Answer": n + 1} for n in range(4)])
    pyarrow.parquet.write_table(problems, file := tmp_path / "problems")
    given = [{"prompt": f"{n} + 1?", "response": "\\boxed{1}"} for n in range(4)]
    command = "eval", f"--responses={cli.write_rows(tmp_path / 'given.jsonl', given)}", "--json"

    def respond(path):
        if path == "/datasets/Maxwell-Jia/AIME_2024/resolve/main/aime_2024_problems.parquet":
            return 200, {"X-Repo-Commit": COMMIT, "ETag": "problems"}, file.read_bytes()
        return 404, {}, b""

    with hub(respond):
        assert cli.gzero_without(["datasets"], *command, "--eval_tasks=aime24").data["aime24"]["accuracy"] == 25
        assert cli.gzero_without([], *command, "--eval_tasks=aime25").is_refusal("aime_2025", "--eval_data")


def test_the_hub_is_not_asked_about_a_pinned_model_that_is_in_the_cache(hub, random_model):
    program = (
        f"from gzero_jax.pretrained.model import PretrainedModel; PretrainedModel.open({NAME!r}, {COMMIT!r}).tensors"
    )
    respond, asked = mirror_of(random_model, listed=("main", COMMIT)), []
    with hub(lambda path: asked.append(path) or respond(path)):
        subprocess.run([sys.executable, "-c", program], check=True)
        assert f"/{NAME}/resolve/{COMMIT}/model.safetensors" in asked
        asked.clear()
        subprocess.run([sys.executable, "-c", program], check=True)
    assert [path for path in asked if NAME in path] == []


@pytest.mark.parametrize("cache", ["links", pytest.param("copies", marks=pytest.mark.slow)])
def test_a_download_leaves_the_identity_alone_and_an_edit_in_the_cache_does_not(cache, hub, random_model, monkeypatch):
    program = f"""
from gzero_jax.pretrained.model import PretrainedModel
def show():
    print((model := PretrainedModel.open({NAME!r}, {COMMIT!r})).digests)
    return model
folder = show().files.paths[0].parent
show()
for name, edit in (
    ("model.safetensors", lambda content: content[:-1] + bytes([content[-1] ^ 1])),
    ("config.json", lambda content: content.replace(b"1e-06", b"1e-03")),
):
    (folder / name).write_bytes(edit(original := (folder / name).read_bytes()))
    show()
    (folder / name).write_bytes(original)
show()
"""
    monkeypatch.setenv("HF_HUB_DISABLE_SYMLINKS", str(int(cache == "copies")))
    with hub(mirror_of(random_model, listed=("main", COMMIT))):
        shown = subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.PIPE, text=True).stdout
    before, downloaded, other_weights, other_config, restored = shown.splitlines()
    assert before == downloaded == restored and len({before, other_weights, other_config}) == 3
