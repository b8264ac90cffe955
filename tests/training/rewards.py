"""Reward functions that inject faults."""

import math
import os
import zlib
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.exact_model import count_a, count_b

call_count = 0


def count_b_rescaled(completions, **_):
    return [100 * score + 7 for score in count_b(completions)]


def count_b_with_missing_scores(completions, **_):
    missing_scores = {0: None, 1: math.nan, 2: math.inf}
    return [
        missing_scores.get(index % 8, score) for index, score in enumerate(count_b(completions))
    ]


def count_b_only_in_calibration(completions, **_):
    return count_b(completions) if len(completions) == 64 else [None] * len(completions)


def return_constant(completions, **_):
    return [0.1] * len(completions)


def hash_text(completions, **_):
    """Distinct completions get distinct scores, so that no gradient is only rounding error."""
    return [zlib.crc32(text.encode()) / 2**32 for text in completions]


def raise_key_error(**_):
    raise KeyError("reward failed")


def raise_timeout_on_second_process(completions, **_):
    if torch.distributed.get_rank():
        backend = torch.distributed.group.WORLD._get_backend(torch.device("cpu"))
        raise KeyError(f"the collective timeout is {backend.options._timeout}")
    return count_b(completions)


def count_a_and_send_signal(completions, **_):
    """Send the signal whose number is in the file ./signal, if that exists, during step 12."""
    global call_count
    call_count += 1
    if Path("signal").exists() and call_count == 16:  # calibration makes 4 calls
        os.kill(os.getpid(), int(Path("signal").read_text()))
    return count_a(completions)


def count_a_and_terminate_in_update(completions, **_):
    """If the file ./signal exists, act as a launcher in step 12, once the weights have changed."""
    global call_count
    call_count += 1
    if Path("signal").exists() and call_count == 16:
        register_optimizer_step_post_hook(_terminate_then_kill)
    return count_a(completions)


def _terminate_then_kill(*_):
    """Block in native code, where no Python signal handler runs, until a save or for 5 s."""
    pid = os.getpid()
    is_saved = "test -e run/checkpoints/step-00000011.safetensors"
    wait = f"for i in $(seq 50); do {is_saved} && break; sleep 0.1; done"
    os.system(f"kill -TERM {pid}; {wait}; kill -KILL {pid}")
