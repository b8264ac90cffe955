"""Times `type: judge` against a loopback server that takes a fixed time for each request.

python -m scripts.bench_judge [--completions 384] [--latency 0.2] [--concurrency 32]
"""

import argparse
import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import torch

from reward_models.interface import RewardInput
from reward_models.manager import RewardManager
from reward_models.specs import JudgeSpec


class JudgeHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: JudgeServer

    def do_POST(self) -> None:
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.text: str = self.body["messages"][-1]["content"]
        self.server.respond(self)

    def handle(self) -> None:
        with suppress(ConnectionError):  # the client has timed out
            super().handle()

    def send_json(self, status: int, body: Any, headers: dict[str, str] | None = None) -> None:
        content = json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": str(len(content))} | (headers or {})).items():
            self.send_header(name, value)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(content)

    def send_reply(self, text: str | None) -> None:
        message = {"role": "assistant", "content": text}
        self.send_json(200, {"choices": [{"message": message, "finish_reason": "stop"}]})

    def log_message(self, *_: Any) -> None:
        pass


class JudgeServer(ThreadingHTTPServer):
    request_queue_size = 512
    respond: Callable[[JudgeHandler], None]


@contextmanager
def serve_judge(respond: Callable[[JudgeHandler], None]) -> Iterator[str]:
    """Yield the base URL of a server that calls `respond` for each request."""
    with JudgeServer(("127.0.0.1", 0), JudgeHandler) as server:
        server.respond = respond
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--completions", type=int, default=384)
    parser.add_argument("--latency", type=float, default=0.2, help="seconds for each request")
    parser.add_argument("--concurrency", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()

    def respond(handler: JudgeHandler) -> None:
        time.sleep(arguments.latency)
        handler.send_reply(f"Rating: {handler.text.split()[-1]}")

    expected = list(range(arguments.completions))
    inputs = [RewardInput("Count. " * 200, "", f"Answer {i}", [], {}) for i in expected]
    with serve_judge(respond) as url:
        template = "Rate this.\n\n{prompt}\n\n{completion}"
        spec = JudgeSpec(url=url, model="judge", input=template, concurrency=arguments.concurrency)
        reward_manager = RewardManager({"judge": spec}, torch.device("cpu"))
        for _ in range(arguments.repeats):
            start = time.perf_counter()
            scores_NK = reward_manager.compute_scores(inputs)
            print(f"{len(inputs)} completions in {time.perf_counter() - start:.2f} s")
            assert scores_NK[:, 0].tolist() == expected


if __name__ == "__main__":
    main()
