"""The GPU tests, with their cases in parallel."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from scripts.benchmark.scheduler import PROJECT_ROOT

OUTCOMES = {"failure": "failed", "error": "failed", "skipped": "skipped"}


def read_cases(junit_path: Path) -> dict[str, dict[str, Any]]:
    cases = {}
    for element in ElementTree.parse(junit_path).iter("testcase"):
        lines = element.findtext("system-out", "").splitlines()
        output_lines = [line for line in lines if line.strip() and not line.startswith("---")]
        case: dict[str, Any] = {"outcome": "passed", "printed": output_lines[-3:]}
        for child in element:
            if child.tag in OUTCOMES:
                case |= {
                    "outcome": OUTCOMES[child.tag],
                    "message": child.get("message", "")[-1500:],
                }
        cases[element.attrib["name"]] = case
    return cases


def run_tests(
    directory: Path, worker_count: int, is_gpu: bool, fused_kernels: bool
) -> Iterator[dict[str, Any]]:
    directory.mkdir()
    junit_path = directory / "junit.xml"
    # loadgroup gives consecutive cases to different workers, and the longest cases are consecutive.
    flags = f"-p xdist.plugin -p no:cacheprovider -n {worker_count} --dist loadgroup -v -rP"
    command = [
        *(sys.executable, "-m", "pytest", *flags.split()),
        *("-o", "junit_logging=system-out", f"--junitxml={junit_path}"),
        f"--basetemp={directory / 'cases'}",
        *sorted(map(str, PROJECT_ROOT.glob("tests/test_gpu*.py"))),
    ]
    environment = os.environ | {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TEST_FUSED_KERNELS": str(fused_kernels),
    }
    status = subprocess.run(command, cwd=PROJECT_ROOT, env=environment).returncode
    cases = read_cases(junit_path) if junit_path.exists() else {}
    outcomes = [case["outcome"] for case in cases.values()]
    counts = {f"{name}_count": outcomes.count(name) for name in ("passed", "failed", "skipped")}
    yield counts | {"cases": cases}
    if status:
        raise RuntimeError(f"pytest exited with status {status}.")
    if is_gpu and not counts["passed_count"]:
        raise RuntimeError("Every GPU test was skipped. Put nvidia-smi on the PATH.")
