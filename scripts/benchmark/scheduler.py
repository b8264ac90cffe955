"""Runs parts as concurrent processes that share one GPU and are timed one at a time."""

import math
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any

import psutil

from scripts.benchmark.processes import kill_tree, resume_processes, suspend_tree
from scripts.benchmark.worker import Message

PROJECT_ROOT = Path(__file__).resolve().parents[2]
CUDA_CONTEXT_GIB = 0.6  # of each process, outside the allocator's cap
LOG_TAIL_LINES = 30
POLL_SECONDS = 0.1

Record = dict[str, Any]


@dataclass(frozen=True)
class Part:
    """`target` names a generator, as module:function. The dicts it yields update the record."""

    name: str
    target: str
    arguments: dict[str, Any] = field(default_factory=dict)
    memory_gib: float = 0.0  # reserved on the GPU, and the cap of the part's allocator
    after: Sequence[str] = ()  # earlier parts that must have ended, successfully or not
    environment: dict[str, str] = field(default_factory=dict)
    timeout: float = math.inf  # in active seconds
    exclusive_timeout: float = math.inf  # after which the other parts resume


class Job:
    """A part's process. It imports its modules at once, and then waits for admission."""

    def __init__(self, part: Part, log_path: Path, environment: dict[str, str]) -> None:
        self.part = part
        self.log_path = log_path
        self.active_seconds = 0.0
        self.is_admitted = False
        self.blocked_on: Message | None = None
        self.connection, child_connection = Pipe()
        descriptor = child_connection.fileno()
        code = f"from scripts.benchmark.worker import run_part; run_part({descriptor})"
        with child_connection, log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-c", code],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                pass_fds=[descriptor],
                process_group=0,
            )
        self.send_reply((part.target, part.arguments))

    def send_reply(self, payload: Any = None) -> None:
        self.blocked_on = None
        with suppress(OSError):  # the process has died, which the next poll reports
            self.connection.send(payload)

    def kill(self) -> None:
        if self.process.returncode is None:
            kill_tree(self.process.pid)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)  # the orphans of a crashed process
        self.process.wait()
        self.connection.close()


class Scheduler:
    """Parts are admitted in order, as their `memory_gib` fits in `gpu_gib` (None on a CPU).

    `on_update` gets a part's name and new values each time that its record changes.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        log_directory: Path,
        on_update: Callable[[str, Record], None],
        gpu_gib: float | None,
        max_process_count: int,
    ) -> None:
        self.pending = deque(parts)
        self.log_directory = log_directory
        self.on_update = on_update
        self.gpu_gib = gpu_gib
        self.max_process_count = max_process_count
        self.jobs: list[Job] = []
        self.exclusive_job: Job | None = None
        self.exclusive_deadline = math.inf
        self.suspended: list[psutil.Process] = []
        self.elapsed_seconds = 0.0
        self.start_time = time.monotonic()

    def run(self, timeout: float) -> None:
        """Run every part. Those that have not ended after `timeout` seconds are killed."""
        self.log_directory.mkdir(parents=True, exist_ok=True)
        try:
            while (self.jobs or self.pending) and self.elapsed_seconds < timeout:
                if not self.exclusive_job:
                    self._start_jobs()
                    self._grant_exclusive()
                wait([job.connection for job in self.jobs], POLL_SECONDS)
                self._advance_clocks()
                for job in list(self.jobs):
                    self._poll_job(job)
            error = f"The run reached its timeout of {timeout:.0f} s."
            for job in list(self.jobs):
                self._end_job(job, "timeout", error)
            for part in self.pending:
                self.on_update(part.name, {"status": "timeout", "error": error})
        finally:
            for job in self.jobs:
                job.kill()

    def _get_reservation_gib(self, part: Part) -> float:
        if self.gpu_gib is None or not part.memory_gib:
            return 0.0
        return min(part.memory_gib + CUDA_CONTEXT_GIB, self.gpu_gib)

    def _make_environment(self, part: Part) -> dict[str, str]:
        environment = os.environ | {"PYTHONUNBUFFERED": "1"} | part.environment
        paths = [str(PROJECT_ROOT), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        if self.gpu_gib and part.memory_gib:
            # Unlike set_per_process_memory_fraction, the variable also caps subprocesses.
            cap = f"per_process_memory_fraction:{min(1, part.memory_gib / self.gpu_gib):.6f}"
            inherited = environment.pop("PYTORCH_CUDA_ALLOC_CONF", None)
            settings = [inherited or environment.get("PYTORCH_ALLOC_CONF"), cap]
            environment["PYTORCH_ALLOC_CONF"] = ",".join(filter(None, settings))
        return environment

    def _start_jobs(self) -> None:
        while self.pending and len(self.jobs) < self.max_process_count:
            part = self.pending.popleft()
            log_path = self.log_directory / f"{part.name}.log"
            self.jobs.append(Job(part, log_path, self._make_environment(part)))
        unfinished = {job.part.name for job in self.jobs}
        reserved_gib = sum(self._get_reservation_gib(j.part) for j in self.jobs if j.is_admitted)
        for job in self.jobs:
            if job.is_admitted or not unfinished.isdisjoint(job.part.after):
                continue
            total_gib = reserved_gib + self._get_reservation_gib(job.part)
            if total_gib <= (self.gpu_gib or 0):
                reserved_gib = total_gib
                job.is_admitted = True
                self.on_update(job.part.name, {"status": "running", "start": self.elapsed_seconds})
        for job in self.jobs:
            if job.is_admitted and job.blocked_on is Message.ADMIT:
                job.send_reply()

    def _grant_exclusive(self) -> None:
        job = next((job for job in self.jobs if job.blocked_on is Message.ACQUIRE), None)
        if job is None:
            return
        for other in self.jobs:
            if other is not job:
                self.suspended += suspend_tree(other.process.pid)
        self._advance_clocks()
        self.exclusive_job = job
        self.exclusive_deadline = self.elapsed_seconds + job.part.exclusive_timeout
        job.send_reply()

    def _release_exclusive(self, job: Job) -> None:
        if job is self.exclusive_job:
            resume_processes(self.suspended)
            self.suspended = []
            self.exclusive_job = None

    def _advance_clocks(self) -> None:
        interval = time.monotonic() - self.start_time - self.elapsed_seconds
        self.elapsed_seconds += interval
        for job in self.jobs:
            if job.blocked_on is None and self.exclusive_job in (None, job):
                job.active_seconds += interval

    def _poll_job(self, job: Job) -> None:
        has_exited = job.process.poll() is not None
        try:
            if job.connection.poll():
                return self._handle_message(job, *job.connection.recv())
        except (EOFError, OSError):  # fmt: skip
            job.kill()
            has_exited = True
        if has_exited:
            self._end_job(job, "failed", f"Exited with status {job.process.returncode}.")
        elif job.active_seconds > job.part.timeout:
            self._end_job(job, "timeout", f"Exceeded {job.part.timeout:.0f} active seconds.")
        elif job is self.exclusive_job and self.elapsed_seconds > self.exclusive_deadline:
            self._release_exclusive(job)
            warning = f"Other parts resumed after {job.part.exclusive_timeout:.0f} s of its timing."
            self.on_update(job.part.name, {"warning": warning})
        return None

    def _handle_message(self, job: Job, message: Message, payload: Any) -> None:
        match message:
            case Message.ADMIT | Message.ACQUIRE:
                job.blocked_on = message
            case Message.RELEASE:
                self._release_exclusive(job)
                job.send_reply()
            case Message.CLOCK:
                job.send_reply(job.active_seconds)
            case Message.RESULT:
                self.on_update(job.part.name, payload)
                job.send_reply()
            case Message.EXIT:
                self._end_job(job, "failed" if payload else "passed", payload)

    def _end_job(self, job: Job, status: str, error: str | None) -> None:
        job.kill()
        self.jobs.remove(job)
        self._release_exclusive(job)
        record = {
            "status": status,
            "end": self.elapsed_seconds,
            "active_seconds": job.active_seconds,
        }
        if error:
            lines = job.log_path.read_text(errors="replace").splitlines()
            record |= {"error": error, "log_tail": lines[-LOG_TAIL_LINES:]}
        self.on_update(job.part.name, record)
