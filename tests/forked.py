"""Runs a command in a subprocess, forked from a server that has preloaded the slow imports."""

import multiprocessing
import os
import resource
import sys

from align.cli import main

FORKSERVER = multiprocessing.get_context("forkserver")
FORKSERVER.set_forkserver_preload(
    ["align.training.loop", "datasets", "peft", "transformers.models.qwen2.modeling_qwen2"]
)


def start_command(directory, *arguments, max_file_bytes=None):
    """Start `align` in `directory`, with its standard error in the file `stderr` there."""
    process = FORKSERVER.Process(
        target=_run_command, args=(directory, list(map(str, arguments)), max_file_bytes)
    )
    process.start()
    return process


def _run_command(directory, arguments, max_file_bytes):
    os.chdir(directory)
    os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    sys.exit(main(arguments))
