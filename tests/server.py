"""A real server on a thread of the test process."""

import socket
import threading
from contextlib import contextmanager

import openai

from align.serving.config import ServerConfig
from align.serving.server import Server


@contextmanager
def start_server(llm, api_key=None, port=0, **limits):
    server = Server(llm, ServerConfig(**limits), api_key)
    with socket.create_server(("127.0.0.1", port)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=(listener,))
        thread.start()
        try:
            with openai.OpenAI(
                base_url=f"{url}/v1",
                api_key=api_key or "none",
                max_retries=0,
                timeout=60,
                _strict_response_validation=True,  # against the types generated from OpenAI's spec
            ) as client:
                client.url = url
                client.llm = llm
                yield client
        finally:
            server.stop()
            thread.join()
