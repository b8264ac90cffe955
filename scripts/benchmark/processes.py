"""Signals to a process and all of its descendants."""

from contextlib import suppress

import psutil


def suspend_tree(pid: int) -> list[psutil.Process]:
    """Return the suspended processes. A parent stops first, so no new child is missed."""
    processes = []
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        process.suspend()
        processes.append(process)
        for child in process.children():
            processes += suspend_tree(child.pid)
    return processes


def resume_processes(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.resume()


def kill_tree(pid: int) -> None:
    for process in suspend_tree(pid):
        with suppress(psutil.NoSuchProcess):
            process.kill()
