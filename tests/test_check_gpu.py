"""The scheduler of scripts/check_gpu.py, with real processes, and the script on a CPU."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from scripts.benchmark.scheduler import PROJECT_ROOT, Part, Scheduler
from scripts.benchmark.worker import exclusive


def wait_until(predicate):
    while not predicate():
        time.sleep(0.01)


def yield_cap():
    yield {"cap": os.environ.get("PYTORCH_ALLOC_CONF")}


def raise_error():
    yield {"partial": 1}
    print("log line")
    raise ValueError("invalid input")


def run_child_until(pid_path, exit_path):
    child = subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"])
    pid_path.with_suffix(".partial").write_text(f"{os.getpid()} {child.pid}")
    pid_path.with_suffix(".partial").rename(pid_path)
    wait_until(exit_path.exists)
    yield {}


def observe_suspension(pid_path, exit_path, should_crash):
    wait_until(pid_path.exists)
    processes = [psutil.Process(int(pid)) for pid in pid_path.read_text().split()]
    with exclusive():
        exit_path.touch()
        wait_until(lambda: all(p.status() == psutil.STATUS_STOPPED for p in processes))
        yield {"suspended_count": len(processes)}
        if should_crash:
            os.kill(os.getpid(), signal.SIGKILL)


def wait_while_exclusive(pid_path, exit_path):
    wait_until(pid_path.exists)
    other_pid = int(pid_path.read_text().split()[0])
    with exclusive():
        exit_path.touch()
        wait_until(lambda: not psutil.pid_exists(other_pid))
    yield {}


def make_part(name, function, arguments=None, **settings):
    return Part(name, f"tests.test_check_gpu:{function.__name__}", arguments or {}, **settings)


def run_parts(tmp_path, parts, timeout=120, gpu_gib=None, max_process_count=8):
    """Return the final records, and the (name, status) updates in order."""
    records = {}
    events = []

    def update_record(name, values):
        records.setdefault(name, {}).update(values)
        events.append((name, values.get("status", "result")))

    Scheduler(parts, tmp_path / "logs", update_record, gpu_gib, max_process_count).run(timeout)
    return records, events


@pytest.fixture
def paths(tmp_path):
    return {"pid_path": tmp_path / "pids", "exit_path": tmp_path / "exit"}


def test_failing_part_keeps_its_results_and_other_parts_continue(tmp_path):
    parts = [make_part("bad", raise_error), make_part("good", yield_cap, after=["bad"])]
    records, events = run_parts(tmp_path, parts)

    assert events == [
        *[("bad", "running"), ("bad", "result"), ("bad", "failed")],
        *[("good", "running"), ("good", "result"), ("good", "passed")],
    ]
    assert records["bad"]["partial"] == 1
    assert records["bad"]["error"] == "ValueError: invalid input"
    assert "log line" in records["bad"]["log_tail"]


def test_timeouts_end_one_part_and_then_the_running_and_pending_parts(tmp_path, paths):
    parts = [
        make_part("limited", run_child_until, paths, timeout=0),
        make_part("running", run_child_until, paths),
        make_part("pending", yield_cap),
    ]
    records, _ = run_parts(tmp_path, parts, timeout=2, max_process_count=1)

    assert [record["status"] for record in records.values()] == ["timeout"] * 3
    assert "active seconds" in records["limited"]["error"]


@pytest.mark.parametrize("should_crash", [False, True])
def test_exclusive_section_suspends_and_resumes_other_process_trees(tmp_path, paths, should_crash):
    parts = [
        make_part("other", run_child_until, paths),
        make_part("timed", observe_suspension, paths | {"should_crash": should_crash}),
    ]
    records, _ = run_parts(tmp_path, parts)

    assert records["timed"]["suspended_count"] == 2
    assert records["timed"]["status"] == ("failed" if should_crash else "passed")
    assert records["other"]["status"] == "passed"


def test_other_parts_resume_after_the_exclusive_timeout(tmp_path, paths):
    parts = [
        make_part("other", run_child_until, paths),
        make_part("timed", wait_while_exclusive, paths, exclusive_timeout=0.1),
    ]
    records, _ = run_parts(tmp_path, parts)

    assert records["other"]["status"] == records["timed"]["status"] == "passed"
    assert "Other parts resumed" in records["timed"]["warning"]


def test_parts_are_admitted_and_capped_by_their_memory(tmp_path):
    sizes_gib = {"half": 40, "oversized": 100, "quarter": 20}
    parts = [make_part(name, yield_cap, memory_gib=gib) for name, gib in sizes_gib.items()]
    records, events = run_parts(tmp_path, parts, gpu_gib=80)

    assert events[:2] == [("half", "running"), ("quarter", "running")]
    assert [name for name, _ in events[-3:]] == ["oversized"] * 3
    assert [float(records[name]["cap"].rpartition(":")[2]) for name in sizes_gib] == [0.5, 1, 0.25]


def test_script_times_and_profiles_a_step_on_cpu(tmp_path):
    flags = f"--model tiny --parts response --output {tmp_path}"
    command = [sys.executable, "-m", "scripts.check_gpu", *flags.split()]
    process = subprocess.run(command, cwd=PROJECT_ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    response = results["parts"]["response"]

    assert len(response["every_step"]) == len(response["compilations"]) == 3 + 5
    assert response["profile"]["update"]["kernel_count"] > 0
    assert results["summary"]["response"]["matmul_share"] > 0
    assert "== sample" in (tmp_path / "profile-response.txt").read_text()
    assert (tmp_path / "logs/response.log").exists()
