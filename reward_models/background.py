"""Runs slow scoring on daemon threads, which do not delay the process's exit after Ctrl-C."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from typing import Any


@cache  # one loop for all calls, since an async client is bound to the loop that first used it
def get_event_loop(name: str) -> asyncio.AbstractEventLoop:
    """Return the running loop of this name. Code that blocks one loop does not delay another."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=name, daemon=True).start()
    return loop


def submit_call[Result](function: Callable[..., Result], *arguments: Any) -> Future[Result]:
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run_function() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    return future
