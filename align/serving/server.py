"""The server process: it serves a run until a signal, then drains the unfinished requests."""

import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn

from align.run.trained_front import TrainedFront
from align.serving.app import make_app
from align.serving.config import ServerConfig
from align.serving.llm import FrontLLM

SHUTDOWN_TIMEOUT_SECONDS = 300  # so that a client that never reads cannot block the exit


class Server:
    """HTTP runs on its own thread, and the model on the thread that loaded it. Running the model
    on another would start a second pool of OpenMP workers, and halve the throughput."""

    def __init__(self, llm: FrontLLM, server_config: ServerConfig, api_key: str | None) -> None:
        self.engine = llm.engine
        self.engine.scheduler.max_batch_size = server_config.max_batch
        app = make_app(llm, server_config, api_key)
        self.http_server = uvicorn.Server(
            uvicorn.Config(
                app,
                log_config=None,
                access_log=False,
                timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
            )
        )

    def run(self, listener: socket.socket) -> None:
        with ThreadPoolExecutor(1, "http") as pool:
            http_future = pool.submit(self.http_server.run, [listener])
            http_future.add_done_callback(lambda _: self.engine.scheduler.close())
            try:
                self.engine.run_busy_loop()
            finally:
                self.stop()
            http_future.result()

    def stop(self) -> None:
        self.http_server.should_exit = True

    def handle_signal(self, signal_number: int, _: Any) -> None:
        """Drain the requests on the first signal, and abort them on a further SIGINT."""
        if not self.http_server.should_exit:
            self.stop()
            print("Finishing the running requests. Press Ctrl-C to abort them.", file=sys.stderr)
        elif signal_number == signal.SIGINT:
            # uvicorn's force_exit still waits for every connection to close.
            connections: list[Any] = list(self.http_server.server_state.connections)
            for connection in connections:
                connection.loop.call_soon_threadsafe(connection.transport.abort)


def run_warmup(llm: FrontLLM, max_batch_size: int) -> None:
    """torch.compile specializes on one row or several, and on a whole or sliced KV cache. Trigger
    those compilations before the first request."""
    batch_sizes = (1, 2, 3, max_batch_size, 1, 2, 3) if llm.policy.device_config.compiler else (1,)
    for batch_index, batch_size in enumerate(batch_sizes):
        for word_count in (4, 40):
            texts = (
                f"{batch_index} {i} " + "and " * (word_count + i % 5) for i in range(batch_size)
            )
            prompts = dict(enumerate(llm.prompt_encoder.make_dummy_prompts(texts)))
            list(llm.complete_prompts(prompts, slot=0, max_new_tokens=3, stop=()))


def run_server(
    trained_front: TrainedFront,
    listener: socket.socket,
    server_config: ServerConfig,
    api_key: str | None,
    device: str | None,
) -> None:
    llm = FrontLLM(trained_front, device)
    run_warmup(llm, server_config.max_batch)
    server = Server(llm, server_config, api_key)
    host, port, *_ = listener.getsockname()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, server.handle_signal)
    listener.listen()
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    name = trained_front.run.name
    print(f"Serving {name}: the playground is at {url}, the API at {url}/v1", flush=True)
    server.run(listener)
