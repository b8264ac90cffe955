import platform
import subprocess
import sys

import pytest

from tests.utils import ROOT, run_module

# glibc maps a large block separately, and unmaps it when it is freed, unless M_MMAP_MAX is 0.
PROGRAM = """
import sys, psutil, align
from align.utils.malloc import disable_malloc_trimming

def is_memory_returned():
    block = b"x" * 2**28
    before = psutil.Process().memory_info().rss
    del block
    return before - psutil.Process().memory_info().rss > 2**27

llm = align.load(sys.argv[1])
print(is_memory_returned())
disable_malloc_trimming()
print(is_memory_returned())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_loading_a_run_leaves_the_allocator_unchanged(trained_run):
    command = [sys.executable, "-c", PROGRAM, trained_run()]

    assert subprocess.check_output(command, cwd=ROOT, text=True).split() == ["True", "False"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs libgomp")
def test_commands_limit_openmp_spinning_before_torch_is_imported(tmp_path, monkeypatch):
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    arguments = "align", "export", "missing", "--slot", 0, "--to", "exported"
    process = run_module(tmp_path, *arguments, OMP_DISPLAY_ENV="VERBOSE")

    assert "GOMP_SPINCOUNT = '3000'" in process.stderr
