"""The server under invalid requests, a full queue, client disconnects and SIGTERM."""

import http.client
import json
import re
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import openai
import pytest

import align
from align.serving.config import ServerConfig
from align.serving.server import Server
from tests.utils import run_command, start_module

VALID_BODY = {
    "model": "front",
    "messages": [{"role": "user", "content": "Hello"}],
    "temperature": 0,
}
LONG_BODY = VALID_BODY | {"max_tokens": 1000, "temperature": 1, "seed": 0, "n": 1}

INVALID_CASES = [
    (b"{oops", 400, "not JSON"),
    (b"\xff\xfe", 400, "not JSON"),
    (b"[]", 400, "The body"),
    (b"[" * 100_000, 400, "recursion"),
    (b'{"model": "front", "messages": [{"role": "user", "content": "\\ud800"}]}', 400, "not JSON"),
    (b'{"model": "front", "position": NaN}', 400, "not JSON"),
    (b" " * (2**20 + 1), 413, "exceeds 1048576 bytes"),
    ({"model": "gpt"}, 404, "no model gpt"),
    ({"messages": []}, 400, "messages"),
    ({"messages": [{"role": "tool", "content": "x"}]}, 400, "messages.0.role"),
    ({"messages": [{"role": "user", "content": "word " * 5000}]}, 400, "tokens, and the limit"),
    ({"messages": [{"role": "user", "content": "x" * 500_000}]}, 400, "characters, and the limit"),
    ({"preference": {"count_e": -1, "count_t": 2}}, 400, "not a valid weight"),
    ({"preference": {"count": 1}}, 400, "Did you mean"),
    ({"preference": {}}, 400, "above 0"),
    ({"preference": {"count_e": 1}, "position": 0}, 400, "not both"),
    ({"model": "slot-0", "position": 1}, 400, "Use the model front"),
    ({"position": 1.5}, 400, "from 0 to 1"),
    ({"position": "0.5"}, 400, "position"),
    ({"max_tokens": 0}, 400, "max_tokens"),
    ({"max_tokens": 10**30}, 400, "limited to 1024"),
    ({"n": 65}, 400, "n: "),
    ({"stop": [""]}, 400, "stop"),
    ({"stop": list("abcde")}, 400, "stop: List should have at most 4"),
    ({"columns": dict.fromkeys(range(9999), ())}, 400, "more than 64 entries"),
    ({"logit_bias": {"5": 1}}, 400, "logit_bias is not supported"),
    ({"top_logprobs": 2}, 400, "needs logprobs: true"),
    ({"logprobs": True, "top_logprobs": 21}, 400, "top_logprobs: "),
    ({"top_k": -2}, 400, "top_k: "),
    ({"presence_penalty": 2.5}, 400, "presence_penalty: "),
    ({"frequency_penalty": -3}, 400, "frequency_penalty: "),
    ({"repetition_penalty": 0}, 400, "repetition_penalty: "),
    ({"template": True, "columns": {"title": "x"}}, 400, "takes the columns"),
    ({"template": True, "chat_template_kwargs": {"enable_thinking": True}}, 400, "the run's own"),
    ({"chat_template_kwargs": {"chat_template": "x"}}, 400, "not a chat template variable"),
]


def send_request(url, body=None, path="/v1/chat/completions", **headers):
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)
    content = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, content, headers)
    return connection


def fetch_response(url, *arguments, **headers):
    with closing(send_request(url, *arguments, **headers)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def get_completion(url):
    status, text = fetch_response(url, VALID_BODY)
    assert status == 200, text
    return json.loads(text)["choices"][0]["message"]["content"]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def block_engine(client):
    """Block the engine inside the next forward pass, as a very long prefill would."""
    release = threading.Event()
    hook = client.llm.policy.model.model.model.register_forward_pre_hook(
        lambda *_: release.wait() and None
    )
    try:
        yield
    finally:
        release.set()
        hook.remove()


def test_invalid_requests_get_errors_and_do_not_affect_valid_ones(client):
    expected = get_completion(client.url)
    with ThreadPoolExecutor(8) as pool:
        futures = [
            (
                pool.submit(
                    fetch_response,
                    client.url,
                    VALID_BODY | body if isinstance(body, dict) else body,
                ),
                pool.submit(get_completion, client.url),
            )
            for body, _, _ in INVALID_CASES
        ]

    for (invalid, valid), (_, status, message) in zip(futures, INVALID_CASES, strict=True):
        error = json.loads(invalid.result()[1])["error"]
        assert (invalid.result()[0], message in error["message"]) == (status, True), error
        assert error.keys() == {"message", "type", "param", "code"}
        assert valid.result() == expected
    assert (
        fetch_response(client.url, iter([b" " * 2**16] * 17))[0] == 413
    )  # with no declared length
    assert (
        fetch_response(client.url, {"model": "front", "prompt": [400]}, "/v1/completions")[0] == 400
    )
    assert "error" in json.loads(fetch_response(client.url, None, "/v1/embeddings")[1])


def test_blocked_engine_serves_health_and_429_on_full_queue(serve, trained_run):
    client = serve(trained_run(), max_batch=1, max_queue=1)
    with block_engine(client):
        connections = [send_request(client.url, VALID_BODY) for _ in range(2)]
        wait_until(lambda: client.llm.engine.scheduler.get_num_unfinished_requests() == 2)
        assert fetch_response(client.url, None, "/health")[0] == 200
        with pytest.raises(openai.RateLimitError):
            client.chat.completions.create(**VALID_BODY)

    for connection in connections:
        with closing(connection):
            assert connection.getresponse().status == 200
    assert (
        'align_requests_total{status="429"} 1.0' in fetch_response(client.url, None, "/metrics")[1]
    )


def test_requests_that_total_the_capacity_are_accepted(serve, trained_run):
    client = serve(trained_run(), max_batch=4, max_queue=0)
    engine = client.llm.engine
    counts = []

    def record_counts(method):
        def wrapper(*arguments):
            method(*arguments)
            counts.append(engine.scheduler.get_num_unfinished_requests())

        return wrapper

    engine.model_runner.run_prefill = record_counts(engine.model_runner.run_prefill)
    engine.model_runner.run_decode = record_counts(engine.model_runner.run_decode)
    body = VALID_BODY | {"max_tokens": 1}
    assert fetch_response(client.url, body | {"n": 4})[0] == 200
    wait_until(lambda: len(counts) == 2)
    assert counts == [4, 0]  # before the scheduler clears `prefilling`, and before rows are freed
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: fetch_response(client.url, body)[0], range(40))) == {200}


def test_second_sigint_aborts_stalled_client(trained_run):
    server = Server(align.load(trained_run()), ServerConfig(), None)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=(listener,))
        thread.start()
        with closing(send_request(url, LONG_BODY | {"n": 64, "stream": True})):
            connections = server.http_server.server_state.connections
            wait_until(lambda: any(c.transport.get_write_buffer_size() for c in list(connections)))
            server.handle_signal(signal.SIGINT, None)
            thread.join(0.5)
            assert thread.is_alive()
            server.handle_signal(signal.SIGINT, None)
            thread.join(10)
            assert not thread.is_alive()


@pytest.mark.parametrize("stream", [False, True])
def test_disconnect_aborts_request(serve, trained_run, stream):
    client = serve(trained_run(), max_batch=1, max_queue=1)
    scheduler = client.llm.engine.scheduler
    with block_engine(client):
        connections = [send_request(client.url, LONG_BODY | {"stream": stream}) for _ in range(2)]
        wait_until(
            lambda: scheduler.get_num_unfinished_requests() == 2 and len(scheduler.waiting) == 1
        )
        requests = [*scheduler.prefilling, *scheduler.waiting]
        for connection in connections:
            connection.close()
        wait_until(lambda: all(request.is_aborted for request in requests))
        assert scheduler.get_num_unfinished_requests() == 1
    wait_until(lambda: not scheduler.get_num_unfinished_requests())

    assert [len(request.output_token_ids) for request in requests] == [1, 0]
    assert get_completion(client.url)
    assert (
        'align_requests_total{status="499"} 2.0' in fetch_response(client.url, None, "/metrics")[1]
    )


def test_partial_body_is_dropped(client):
    send_request(client.url, b'{"model"', **{"Content-Length": "100"}).close()

    assert get_completion(client.url)


def test_server_recovers_from_failed_step(client):
    expected = get_completion(client.url)
    with client.llm.policy.model.model.model.register_forward_pre_hook(lambda *_: 1 / 0):
        assert fetch_response(client.url, VALID_BODY)[0] == 500
        with pytest.raises(openai.APIError, match="Generation failed"):
            list(client.chat.completions.create(**VALID_BODY, stream=True))

    assert get_completion(client.url) == expected


def test_api_key_is_required_except_for_playground_and_health(serve, trained_run):
    client = serve(trained_run(), api_key="secret")

    for path in ("/v1/models", "/v1/front", "/metrics"):
        assert fetch_response(client.url, None, path, Authorization="Bearer wröng")[0] == 401
    assert fetch_response(client.url, VALID_BODY)[0] == 401
    assert (
        fetch_response(client.url, None, "/health")[0]
        == fetch_response(client.url, None, "/")[0]
        == 200
    )
    assert client.chat.completions.create(**VALID_BODY).choices


def test_cross_origin_request_is_rejected_without_api_key(client):
    assert fetch_response(client.url, VALID_BODY, Host="rebound.example")[0] == 403
    assert fetch_response(client.url, VALID_BODY, Origin="https://page.example")[0] == 403
    assert fetch_response(client.url, VALID_BODY, Origin="null")[0] == 403


def test_serve_rejects_public_host_without_key_and_port_in_use(trained_run, capsys, monkeypatch):
    monkeypatch.delenv("ALIGN_API_KEY", raising=False)
    for host in ("0.0.0.0", "::", ""):
        assert "API key" in run_command(capsys, "serve", trained_run(), "--host", host, status=2)
    with socket.create_server(("127.0.0.1", 0)) as occupied:
        port = occupied.getsockname()[1]
        assert "cannot listen" in run_command(
            capsys, "serve", trained_run(), "--port", port, status=2
        )


def test_serve_imports_no_reward_and_drains_on_sigterm(run_copy):
    config = run_copy / "config.yaml"
    config.write_text(config.read_text().replace("tests.letter_count_task", "gone"))
    with start_module(run_copy, "align", "serve", run_copy, "--port", 0) as server:
        try:
            url = re.search(r"http://[\d.:]+", server.stdout.readline())[0]
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
            chunks = client.chat.completions.create(
                **LONG_BODY | {"n": 4, "max_tokens": 300}, stream=True
            )
            next(chunks)
            server.send_signal(signal.SIGTERM)

            assert sum(chunk.choices[0].finish_reason is not None for chunk in chunks) == 4
            assert server.wait(30) == 0
        finally:
            server.kill()
