import json
import socket
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import numpy as np
import pytest
import torch

from align.cli import main
from align.errors import RewardError
from reward_models.interface import RewardInput
from reward_models.manager import RewardManager
from reward_models.specs import HttpSpec

TOKEN = "open/sesame"


class RewardHandler(BaseHTTPRequestHandler):
    """Runs one of `server.responders` per request, and then scores completions by length."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((request, self.headers["Authorization"]))
        scores = [len(text) or None for text in request["completions"]]
        with suppress(ConnectionError):
            if self.server.responders:
                self.server.responders.pop(0)(self)
            else:
                make_responder(200, json.dumps({"scores": scores}))(self)

    def log_message(self, *_):
        pass


def make_responder(status, body="", **headers):
    def respond(handler):
        handler.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            handler.send_header(name.replace("_", "-"), value)
        handler.end_headers()
        handler.wfile.write(body.encode())

    return respond


def delay_response(handler):
    time.sleep(0.5)


def send_body_slowly(handler):
    make_responder(200, Content_Length=500)(handler)
    for _ in range(500):
        time.sleep(0.01)
        handler.wfile.write(b" ")


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", TOKEN + "\n")
    with ThreadingHTTPServer(("127.0.0.1", 0), RewardHandler) as server:
        server.requests = []
        server.responders = []
        server.url = f"http://127.0.0.1:{server.server_port}/score"
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def compute_scores(url, completions=("abc",), **settings):
    spec = HttpSpec(url=url, **{"backoff": 0} | settings)
    inputs = [RewardInput("Sum: é", "é", text, [], {"id": 7, "email": "x"}) for text in completions]
    return RewardManager({"judge": spec}, torch.device("cpu")).compute_scores(inputs)[:, 0]


def test_requests_are_batched_with_only_configured_columns(server):
    scores = compute_scores(server.url, ["a", "", "{id}</s>"], batch_size=2, columns=["id"])

    assert scores == pytest.approx([1, np.nan, 8], nan_ok=True)
    last_request = {"prompts": ["Sum: é"], "sources": ["é"], "completions": ["{id}</s>"]}
    assert server.requests[1:] == [(last_request | {"columns": {"id": [7]}}, None)]


def test_transient_failures_are_retried(server):
    truncated_response = make_responder(200, '{"sco', Content_Length=99)
    server.responders = [
        make_responder(503, Retry_After="soon"),
        make_responder(429),
        truncated_response,
        lambda _: None,
    ]

    assert compute_scores(server.url) == [3]
    assert len(server.requests) == 5


def test_retries_back_off_until_the_limit(server):
    server.responders = [make_responder(500, "out of memory")] * 9
    start = time.monotonic()

    with pytest.raises(RewardError, match=r"judge: after 3 retries.*500.*out of memory"):
        compute_scores(server.url, retries=3, backoff=0.02)
    assert len(server.requests) == 4
    assert time.monotonic() - start > (0 + 2 + 4) * 0.02


@pytest.mark.parametrize("responder", [delay_response, send_body_slowly])
def test_slow_service_times_out(server, responder):
    server.responders = [responder]

    with pytest.raises(RewardError, match=r"exceeded timeout=0\.1 s"):
        compute_scores(server.url, timeout=0.1, retries=0)


def test_unreachable_service_is_reported():
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        with pytest.raises(RewardError, match="cannot be reached"):
            compute_scores(f"http://127.0.0.1:{unused_socket.getsockname()[1]}")


@pytest.mark.parametrize(
    ("responder", "message"),
    [
        (make_responder(401, f"bad token {TOKEN}"), "valid token"),
        (make_responder(307, Location=f"/elsewhere/{TOKEN}"), "Redirects are not followed"),
        (make_responder(200, f"<p>{TOKEN}</p>"), "must return JSON like"),
        (make_responder(200, '{"scores": ["0.5"]}'), "must return JSON like"),
        (make_responder(200, '{"scores": [1, 2]}'), "2 scores for 1 completions"),
        (make_responder(200, " " * 2**21), "over 1048576 bytes"),
    ],
)
def test_invalid_response_is_not_retried_and_hides_the_token(server, responder, message):
    server.responders = [responder]

    with pytest.raises(RewardError, match=message) as exc_info:
        compute_scores(server.url, token_env="JUDGE_TOKEN")
    assert [header for _, header in server.requests] == [f"Bearer {TOKEN}"]
    assert "sesame" not in str(exc_info.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"url": "http://me:sesame@{host}/"}, "no user, password or query"),
        ({"url": "http://me:open/sesame@{host}/"}, "no user, password or query"),
        ({"url": "http://{host}/?key=sesame"}, "no user, password or query"),
        ({"url": "{host}/score"}, "expected a URL like"),
        ({"token_env": "hf_sesame"}, "not the token"),
        ({"token": "sesame"}, "token_env"),
        ({"token_env": "UNSET_JUDGE_TOKEN"}, "is not set"),
        ({"token_env": "TWO_LINES"}, "invalid header characters"),
    ],
)
def test_misplaced_secret_is_rejected_and_not_printed(
    server, config_file, capsys, monkeypatch, settings, message
):
    monkeypatch.setenv("TWO_LINES", "open\nsesame")
    url = settings.get("url", server.url).format(host=f"127.0.0.1:{server.server_port}")
    judge = {"type": "http", **settings, "url": url}
    config = config_file(rewards=["count_a"], objectives={"judge": judge})

    assert main(["train", str(config)]) == 2
    output = "".join(capsys.readouterr())
    assert message in output
    assert "sesame" not in output
    assert not server.requests


def test_training_with_http_reward_does_not_store_the_token(server, config_file, capsys):
    judge = {"type": "http", "url": server.url, "token_env": "JUDGE_TOKEN"}
    front = {"slots": 2, "warmup_steps": 0, "rounds": 1, "steps_per_round": 1}
    config = config_file(rewards=["count_a"], objectives={"judge": judge}, front=front)

    assert main(["train", str(config)]) == 0
    assert {header for _, header in server.requests} == {f"Bearer {TOKEN}"}
    assert "sesame" not in "".join(capsys.readouterr())
    for path in (config.parent / "run").rglob("*.*"):
        assert b"sesame" not in path.read_bytes()
