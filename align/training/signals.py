"""On SIGTERM or SIGINT, saves the last finished step at once, and stops when the step ends."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Self

from align.errors import UserError

logger = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
SIGNAL_NOTICE = (
    b"\nSaving the last finished step, then finishing this one. Press Ctrl-C again to exit now.\n"
)


class TrainingInterrupt(KeyboardInterrupt):
    def __init__(self, signal_number: int, step: int) -> None:
        super().__init__(
            f"Stopped after step {step} and saved a checkpoint. Run the same command to resume."
        )
        self.status = 128 + signal_number  # the exit status

    def _render_traceback_(self) -> list[str]:
        """Return the lines that IPython shows in place of a traceback."""
        return [str(self)]


class SignalHandler:
    """Calls `save` in a thread, since a launcher may kill the process before the step ends.

    A Python signal handler would not run until the main thread returns from native code.
    """

    def __init__(self, save: Callable[[], None]) -> None:
        self.save = save
        self.signal_number = 0  # 0 until a signal arrives
        self.stack = ExitStack()

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():  # `signal` requires it
            return self
        reader, writer = map(self.stack.enter_context, socket.socketpair())
        writer.setblocking(False)
        thread = threading.Thread(target=self._save_on_signal, args=(reader,), daemon=True)
        thread.start()
        self.stack.callback(thread.join)
        self.stack.callback(writer.shutdown, socket.SHUT_WR)
        self.stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
        for number in STOP_SIGNALS:
            self.stack.callback(signal.signal, number, signal.signal(number, self._record_signal))
        return self

    def __exit__(self, *_: object) -> None:
        self.stack.close()

    def _save_on_signal(self, reader: socket.socket) -> None:
        while signal_byte := reader.recv(1):
            try:
                if signal_byte[0] in STOP_SIGNALS:
                    self.save()
            except UserError as error:  # the main thread saves again when the step ends
                logger.info(error)

    def _record_signal(self, signal_number: int, _: object) -> None:
        # Launchers and schedulers repeat SIGTERM, so only a further SIGINT exits immediately.
        if self.signal_number and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal_number = signal_number
        with suppress(OSError):  # the same SIGINT may have terminated the pipe's reader
            os.write(2, SIGNAL_NOTICE)
