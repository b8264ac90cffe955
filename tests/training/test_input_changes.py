"""A run continues only with the data, base weights and rewards that it started with."""

import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from align.data.hashes import hash_source
from align.run.directory import RunDirectory
from align.training.input_changes import find_changed_rewards
from align.utils.files import read_jsonl
from tests import exact_model
from tests.utils import read_front, run_command, run_failing_command, run_training

ONE_STEP = {"warmup_steps": 0, "rounds": 1, "steps_per_round": 1}
NOISE_FUNCTIONS = {
    "none": lambda rng, count: np.zeros(count),
    "normal": lambda rng, count: rng.normal(0, 0.5, count),
    "rare failure": lambda rng, count: -100.0 * (rng.random(count) < 0.02),
    "missing": lambda rng, count: np.where(rng.random(count) < 0.3, np.nan, 0),
}


def is_change_detected(noise, change, seed, count=64):
    rng = np.random.default_rng(seed)
    scores_N = rng.normal(size=count)

    def add_noise(values_N):
        return (values_N + NOISE_FUNCTIONS[noise](rng, count))[:, None]

    saved_N1 = add_noise(scores_N)
    return bool(
        find_changed_rewards(saved_N1, lambda: add_noise(change(scores_N)), np.full(1, 0.01))
    )


@pytest.mark.parametrize("noise", NOISE_FUNCTIONS)
def test_noise_and_rounding_are_not_a_change(noise):
    assert not any(is_change_detected(noise, np.float16, seed) for seed in range(5))


@pytest.mark.parametrize("noise", ["none", "normal", "missing"])
@pytest.mark.parametrize("change", [np.negative, lambda s: s + 0.5, lambda s: 2 * s])
def test_change_is_detected_despite_noise(noise, change):
    assert is_change_detected(noise, change, seed=0)


def test_deterministic_change_of_one_score_is_detected():
    assert is_change_detected("none", lambda s: s + np.array([1, 0]), seed=0, count=2)


def test_changed_reward_is_refused_by_name_but_fixed_or_noisy_one_resumes(
    config_file, tmp_path, capsys
):
    def write_reward(name, expression):
        """A file is imported once per process, so each version has its own directory."""
        (tmp_path / name).mkdir()
        (tmp_path / name / "reward.py").write_text(
            "import random\nrng = random.Random(__file__)\n"
            "def score(completions, trainer_state, **_):\n"
            f"    return [{expression} for c in completions]\n"
        )
        return "--objectives.count_b.function", f"{tmp_path / name}/reward.py:score"

    path = config_file(front=ONE_STEP | {"rounds": 2})
    noisy_score = "c.count('b') + rng.gauss(0, 0.2)"
    crashing = write_reward("crashing", f"1 / 0 if trainer_state.global_step else {noisy_score}")
    changed = write_reward("changed", "100 * c.count('b')")

    assert "ZeroDivisionError" in run_failing_command(capsys, path, *crashing)
    assert "the scores of objectives.count_b for 64" in run_failing_command(capsys, path, *changed)
    fixed = write_reward("fixed", noisy_score)
    assert "Resuming after step 1" in run_command(capsys, "train", path, *fixed)
    assert "the scores of objectives.count_b for 64" in run_failing_command(capsys, path, *changed)


def test_finished_run_compares_data_and_weights_by_content(exact_model_directory, tmp_path, capsys):
    model = shutil.copytree(exact_model_directory, tmp_path / "model")
    path = exact_model.write_config(tmp_path, str(model), front=ONE_STEP)
    shutil.rmtree(run_training(path) / "checkpoints")
    moved = (tmp_path / "posts.jsonl").rename(tmp_path / "moved.jsonl")

    assert "data cannot be compared" in run_command(capsys, "train", path)
    assert "finished already" in run_command(capsys, "train", path, "--data.train", moved)
    (tmp_path / "posts.jsonl").write_text(moved.read_text() + '{"post": "abcabcabc"}\n')
    assert "posts.jsonl have changed" in run_failing_command(capsys, path)
    weights = load_file(model / "model.safetensors")
    save_file({key: 2 * tensor for key, tensor in weights.items()}, model / "model.safetensors")
    assert "weights of model.name have changed" in run_failing_command(capsys, path)


def test_sources_that_the_initial_adapter_was_trained_on_are_not_held_out(
    config_file, exact_model_directory, tmp_path
):
    exact_model.save_initial_adapter(tmp_path / "start", exact_model_directory)
    trained_path = tmp_path / "start/trained.txt"
    trained_path.write_text("\n".join(map(hash_source, exact_model.SOURCES[::2])))
    path = config_file(model={"adapter": "start"}, front=ONE_STEP)
    run_training(path)
    trained_path.unlink()
    run = run_training(path, "--front.rounds", 2)
    heldout_sources = {row["post"] for row in read_jsonl(run / "heldout.jsonl")}

    assert heldout_sources < set(exact_model.SOURCES[1::2])
    assert read_front(run)["data"]["heldout"] == len(heldout_sources) < 24
    assert all(RunDirectory(run).was_trained_on(exact_model.SOURCES[::2]))
