"""A run whose folder, model and compiled programs all lie in a Cloud Storage emulator."""

import json
import os
import subprocess
import sys
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from tests.commands import cli
from tests.pods.cluster import free_port, on_hosts, statuses

pytestmark = pytest.mark.integration


class Bucket:
    def __init__(self, port):
        self.address = f"http://127.0.0.1:{port}"
        # Every client is told to use the emulator, and to ask no metadata server for credentials.
        self.env = {
            "STORAGE_EMULATOR_HOST": self.address,
            "TENSORSTORE_GCS_HTTP_URL": self.address,
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "FSSPEC_GCS": '{"token": "anon"}',
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "NO_GCE_CHECK": "true",
            "GCE_METADATA_HOST": f"127.0.0.1:{port}",
            "GCE_METADATA_ROOT": f"127.0.0.1:{port}",
        }

    def put(self, name, content):
        query = {"uploadType": "media", "name": name}
        requests.post(f"{self.address}/upload/storage/v1/b/bucket/o", content, params=query).raise_for_status()

    def get(self, name):
        return requests.get(
            f"{self.address}/download/storage/v1/b/bucket/o/{urllib.parse.quote(name, '')}?alt=media"
        ).content

    def names(self, prefix):
        listing = requests.get(f"{self.address}/storage/v1/b/bucket/o", params={"prefix": prefix}).json()
        return {item["name"] for item in listing.get("items", ())}


@pytest.fixture(scope="module")
def bucket(talker):
    bucket = Bucket(port := free_port())
    command = [sys.executable, "-m", "tests.pods.emulator", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(300):
                try:
                    bucket.names("")
                    break
                except requests.ConnectionError:
                    time.sleep(0.1)
            for path in talker.iterdir():
                bucket.put(f"model/{path.name}", path.read_bytes())
            yield bucket
        finally:
            server.kill()


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2])
def test_a_run_is_killed_and_resumes_with_nothing_on_a_disk(count, bucket, talker, tmp_path):
    remote = "--model_name=gs://bucket/model", "--storage_path=gs://bucket/runs", f"--tag=on_{count}"
    flags = cli.run_flags(
        talker, tmp_path, *remote, f"--compilation_cache=gs://bucket/compiled_{count}", "--save_seconds=0"
    )
    outcomes, _ = on_hosts(count, *flags, env=bucket.env, faults={0: "engine.policy:JaxPolicy.update:3:SIGKILL"})
    assert statuses(outcomes)[0] == -9
    assert f"runs/on_{count}/lease.json" in bucket.names("runs/")
    compiled = bucket.names(f"compiled_{count}/jit_decode")
    assert compiled

    outcomes, _ = on_hosts(count, *flags, "--json", env=bucket.env)
    assert statuses(outcomes) == [0] * count and "round 1 Solver: going on after step 1" in outcomes[0].err
    assert not [name for name in bucket.names(f"runs/on_{count}/") if "unfinished" in name or "lease" in name]

    (expected,) = cli.run(talker, tmp_path, "--json").data["rounds"]
    (summary,) = json.loads(bucket.get(f"runs/on_{count}/rounds_summary.json"))
    assert summary["solver"]["last"] == pytest.approx(expected["solver"]["last"], rel=1e-3, abs=1e-4)


@pytest.mark.slow
def test_an_export_in_a_bucket_replaces_the_last_one_and_leaves_the_users_files(bucket, two_rounds):
    def names_after(*flags):
        arguments = "export", *cli.stored_in(two_rounds[0]), "--output=gs://bucket/export", *flags
        assert statuses(on_hosts(1, *arguments, env=bucket.env)[0]) == [0]
        return {name.removeprefix("export/") for name in bucket.names("export/")}

    assert "adapter_config.json" in names_after()
    bucket.put("export/train_config.json", b"{}")
    names = names_after("--merge")
    assert names >= {"config.json", "model.safetensors", "train_config.json"}
    assert not [name for name in names if name.startswith(("adapter", ".")) or name.endswith(".bak")]


@pytest.mark.slow
def test_two_runs_at_once_and_then_two_hosts_share_the_base_evaluation_in_a_bucket(bucket, talker, tmp_path):
    own = cli.write_rows(tmp_path / "own.jsonl", [{"prompt": f"Describe {n}?", "answer": n} for n in range(5)])

    def run(name, hosts=1):
        flags = f"--eval_tasks={own}", "--eval_max_tokens=32", "--eval_cache=gs://bucket/evaluations"
        assert (
            statuses(on_hosts(hosts, *cli.run_flags(talker, tmp_path / name, *flags), env=bucket.env)[0]) == [0] * hosts
        )
        return [(entry["round"], entry["stage"]) for entry in json.loads((tmp_path / name / "ledger.json").read_text())]

    with ThreadPoolExecutor() as threads:
        assert any((0, "eval") in stages for stages in list(threads.map(run, ["first", "second"])))
    assert (0, "eval") not in run("third", hosts=2)
    assert cli.contents(tmp_path / "third/base") == cli.contents(tmp_path / "first/base")


def test_a_bucket_that_cannot_be_written_is_named_before_weights_load(bucket, talker, tmp_path):
    (outcome,), _ = on_hosts(1, *cli.run_flags(talker, tmp_path, "--storage_path=gs://absent/runs"), env=bucket.env)
    assert outcome.is_refusal("Cannot write to gs://absent/runs") and "Loading" not in outcome.err


@pytest.mark.slow
def test_weights_in_a_bucket_have_the_identity_of_a_local_copy_to_the_last_bit(bucket, talker):
    for path in talker.iterdir():
        bucket.put(f"edited/{path.name}", path.read_bytes())
    weights = (talker / "model.safetensors").read_bytes()
    bucket.put("edited/model.safetensors", weights[:-1] + bytes([weights[-1] ^ 1]))
    program = """
import sys
from gzero_jax.io import checksums
from gzero_jax.pretrained import model
for name in sys.argv[1:]:
    print(model.PretrainedModel.open(name).digests["version of the weights"])
    checksums._crc32c = None  # A bucket is not to be read.
"""
    command = [sys.executable, "-c", program, talker, "gs://bucket/model", "gs://bucket/edited"]
    local, copied, edited = subprocess.check_output(command, env=os.environ | bucket.env).splitlines()
    assert local == copied != edited


def test_a_folder_of_documents_is_read_from_a_bucket(bucket):
    for name in ("notes/a.md", "notes/sub/b.txt", "notes/c.png", "notes_old/d.md"):
        bucket.put(name, name.encode())
    program = """from gzero_jax.io import documents, files
print(*(f"{each.source}={each.text}" for each in documents.read_documents(files.as_path("gs://bucket/notes/"))))"""
    done = subprocess.run([sys.executable, "-c", program], env=os.environ | bucket.env, capture_output=True, text=True)
    assert done.stdout == "a.md=notes/a.md sub/b.txt=notes/sub/b.txt\n", done.stderr
