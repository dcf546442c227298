"""A mock of a judge's endpoint."""

import collections
import contextlib
import http.server
import json
import threading
import time

import pytest

from gzero_jax.evals.judges import endpoint

KEY = "sk-not-a-real-key"


class Mock(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        text = body["messages"][0]["content"]
        with server.lock:
            server.times[text].append(time.monotonic())
            server.asked.append((self.path, body))
            server.keys.add(self.headers["Authorization"])
            server.busy += 1
            server.most_busy = max(server.most_busy, server.busy)
        time.sleep(0.005)
        with server.lock:
            server.busy -= 1
        if not (reply := server.refuses(body)):
            is_trial = "two and two" in text and server.passes_trial
            reply = "A" if is_trial else server.judge(text, len(server.times[text]))
        if isinstance(reply, str):
            reply = {"choices": [{"message": {"content": reply}}]}
        content = reply if isinstance(reply, bytes) else json.dumps(KEY if isinstance(reply, int) else reply).encode()
        with contextlib.suppress(OSError):
            self.send_response(reply if isinstance(reply, int) else 200)
            self.send_header("Retry-After", "1" if reply == 429 else "soon")
            self.end_headers()
            for _ in range(server.padding(text)):  # As some routers keep a connection open.
                self.wfile.write(b" ")
                time.sleep(0.05)
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("G_ZERO_JUDGE_KEY", KEY)
    monkeypatch.setattr(endpoint, "FIRST_WAIT_SECONDS", 0.002)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        vars(server).update(lock=threading.Lock(), times=collections.defaultdict(list), keys=set(), busy=0, most_busy=0)
        vars(server).update(asked=[], refuses=lambda body: None, padding=lambda text: 0)
        server.passes_trial, server.flag = True, f"--judge_url=http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()
