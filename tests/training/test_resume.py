"""Kills, signals, full disks and corrupt files lose at most the steps since a checkpoint."""

import os
import shutil
import signal
import time

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from align.report.progress import has_final_report
from align.run.directory import RunDirectory
from align.utils.files import read_jsonl
from tests import forked
from tests.utils import (
    make_reward_overrides,
    read_exported_weights,
    read_front,
    run_command,
    run_failing_command,
    run_training,
)

THREE_ROUNDS = {"warmup_steps": 2, "rounds": 3, "steps_per_round": 4}
KILL_COUNT = int(os.environ.get("KILLS", 12))


def assert_runs_equal(run, expected_run):
    assert torch.equal(read_exported_weights(run), read_exported_weights(expected_run))
    assert read_front(run) == read_front(expected_run)
    assert [record["reward"] for record in read_jsonl(run / "metrics.jsonl")] == [
        record["reward"] for record in read_jsonl(expected_run / "metrics.jsonl")
    ]


@pytest.fixture
def cooldown_rounds():
    """The cooldown counts back from the last round, so tests that raise front.rounds use 0."""
    return 2


@pytest.fixture
def resume_paths(config_file, tmp_path, cooldown_rounds):
    """A config file, its output_dir, and an uninterrupted run of the same config."""
    path = config_file(front=THREE_ROUNDS | {"cooldown_rounds": cooldown_rounds})
    run_training(path, "--output_dir", tmp_path / "uninterrupted")
    return path, tmp_path / "run", tmp_path / "uninterrupted"


def test_random_kills_leave_results_bitwise_identical(resume_paths, tmp_path):
    path, _, expected_run = resume_paths
    forked.start_command(tmp_path, "--help").join()
    start_time = time.monotonic()
    forked.start_command(tmp_path, "train", path, "--output_dir", "timed").join()
    seconds = time.monotonic() - start_time
    rng = np.random.default_rng(0)
    kill_count = 0
    kills_during_save = 0
    run_count = 0
    while kill_count < KILL_COUNT:
        run = tmp_path / f"killed-{run_count}"
        arguments = "train", path, "--output_dir", run, "--runtime.checkpoint_minutes", 0
        while kill_count < KILL_COUNT:
            process = forked.start_command(tmp_path, *arguments)
            process.join(rng.uniform(0, 0.7 * seconds))
            while kill_count % 2 and process.is_alive() and not any(run.rglob(".*.partial")):
                pass
            process.kill()
            process.join()
            assert process.exitcode in (0, -signal.SIGKILL), (tmp_path / "stderr").read_text()
            kill_count += process.exitcode != 0
            kills_during_save += any(run.rglob(".*.partial"))
            if has_final_report(RunDirectory(run)):
                break
        run_training(path, "--output_dir", run)
        assert_runs_equal(run, expected_run)
        run_count += 1
    print(f"{kill_count=} {kills_during_save=} {run_count=}")

    assert kills_during_save >= KILL_COUNT // 10


@pytest.mark.parametrize(
    ("signal_number", "exit_status", "resumed_step"),
    [(signal.SIGTERM, 143, 12), (signal.SIGINT, 130, 12), (signal.SIGKILL, -9, 10)],
)
def test_catchable_signal_saves_current_step(
    resume_paths, tmp_path, capsys, signal_number, exit_status, resumed_step
):
    path, run, expected_run = resume_paths
    reward_flags = make_reward_overrides("count_a_and_send_signal", "count_a")
    (tmp_path / "signal").write_text(str(int(signal_number)))
    process = forked.start_command(tmp_path, "train", path, *reward_flags)
    process.join()

    assert process.exitcode == exit_status
    assert ("Stopped after step 12" in (tmp_path / "stderr").read_text()) == (exit_status > 0)
    assert f"Resuming after step {resumed_step}" in run_command(
        capsys, "train", path, *reward_flags
    )
    assert_runs_equal(run, expected_run)
    assert len(list(run.glob("checkpoints/step-*"))) == 2


def test_sigterm_saves_last_finished_step_before_the_current_one_ends(
    resume_paths, tmp_path, capsys
):
    path, run, expected_run = resume_paths
    reward_flags = make_reward_overrides("count_a_and_terminate_in_update", "count_a")
    (tmp_path / "signal").touch()
    process = forked.start_command(tmp_path, "train", path, *reward_flags)
    process.join()

    assert process.exitcode == -signal.SIGKILL
    assert "Resuming after step 11" in run_command(capsys, "train", path, *reward_flags)
    assert_runs_equal(run, expected_run)


@pytest.mark.parametrize("cooldown_rounds", [0])
def test_full_disk_preserves_checkpoints(resume_paths, tmp_path):
    path, run, expected_run = resume_paths
    run_training(path, "--front.rounds", 1)
    saved = {file: file.read_bytes() for file in run.glob("checkpoints/*")}
    process = forked.start_command(tmp_path, "train", path, max_file_bytes=100_000)
    process.join()
    message = (tmp_path / "stderr").read_text()

    assert process.exitcode == 2
    assert "cannot write" in message
    assert "free some space" in message
    assert {file: file.read_bytes() for file in run.glob("checkpoints/*")} == saved
    assert_runs_equal(run_training(path), expected_run)


CORRUPTIONS = {
    "truncated": lambda content: content[: len(content) // 2],
    "empty": lambda content: b"",
    "flipped bit": lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
    "changed metadata": lambda content: content.replace(b'step\\": 10', b'step\\": 11'),
}


@pytest.mark.parametrize("cooldown_rounds", [0])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_checkpoint_is_reported_and_previous_one_is_loaded(
    resume_paths, capsys, corruption
):
    path, run, expected_run = resume_paths
    newest = run_training(path, "--front.rounds", 2) / "checkpoints/step-00000010.safetensors"
    newest.write_bytes(CORRUPTIONS[corruption](newest.read_bytes()))
    output = run_command(capsys, "train", path)

    assert f"{newest} is corrupt" in output
    assert "Resuming after step 6" in output
    assert_runs_equal(run, expected_run)


def test_run_without_valid_checkpoint_is_not_modified(config_file, capsys):
    path = config_file()
    run = run_training(path)
    front = read_front(run)
    for file in run.glob("checkpoints/*"):
        file.write_bytes(b"")

    assert "every checkpoint" in run_failing_command(capsys, path, "--front.rounds", 3)
    assert read_front(run) == front


def test_warmup_from_matches_own_warmup(resume_paths, tmp_path, capsys):
    path, run, expected_run = resume_paths
    source_flags = "--front.controller", "uniform", "--front.slots", 3, "--front.rounds", 1
    run_training(path, *source_flags, "--output_dir", tmp_path / "source")
    warmup_flags = "--front.warmup_from", tmp_path / "source"

    assert "lora.rank=8, not 4" in run_failing_command(
        capsys, path, *warmup_flags, "--lora.rank", 4
    )
    assert "have changed" in run_failing_command(
        capsys, path, *warmup_flags, "--data.eval_size", 30
    )
    assert "does not exist" in run_failing_command(capsys, path, "--front.warmup_from", tmp_path)
    assert "step 2/" not in run_command(capsys, "train", path, *warmup_flags)
    assert_runs_equal(run, expected_run)


def test_warmup_from_zero_step_warmup_reuses_calibration(config_file, tmp_path, capsys):
    path = config_file(front={"warmup_steps": 0})
    run_training(path, "--output_dir", tmp_path / "source")
    warmup_flags = "--front.warmup_from", tmp_path / "source"

    assert "warmup_steps=0, not 1" in run_failing_command(
        capsys, path, *warmup_flags, "--front.warmup_steps", 1
    )
    assert "Calibrating" not in run_command(capsys, "train", path, *warmup_flags)
    assert read_front(tmp_path / "run") == read_front(tmp_path / "source")


def test_tensorboard_tracker_logs_every_step(config_file, tmp_path, capsys):
    path = config_file()
    assert "not an installed tracker" in run_failing_command(
        capsys, path, "--runtime.trackers", "tensorbored"
    )
    run = run_training(path, "--runtime.trackers", "tensorboard")
    events = EventAccumulator(str(run / "trackers/run")).Reload().Scalars("scores.count_a/slot-0")
    logged = [record["scores"]["count_a"][0] for record in read_jsonl(run / "metrics.jsonl")]

    assert [event.value for event in events] == pytest.approx(logged)


def test_adapters_without_checkpoints_are_not_overwritten(config_file, capsys):
    path = config_file()
    run = run_training(path)
    shutil.rmtree(run / "checkpoints")
    (run / "front.json").unlink()

    assert "cannot resume" in run_failing_command(capsys, path)
