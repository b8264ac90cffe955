import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

from align.run.directory import RunDirectory
from align.utils.files import read_jsonl
from tests import exact_model
from tests.utils import (
    make_reward_overrides,
    read_exported_weights,
    read_front,
    run_command,
    run_failing_command,
    run_training,
)

THREE_ROUNDS = {"warmup_steps": 2, "rounds": 3, "steps_per_round": 4}


def test_every_step_logs_one_record_with_per_slot_metrics(config_file):
    records = read_jsonl(run_training(config_file()) / "metrics.jsonl")

    assert [(record["step"], record["round"]) for record in records] == list(
        enumerate([0, 0, 1, 1, 2, 2], 1)
    )
    assert records[0]["preferences"] == {"count_a": [0.5], "count_b": [0.5]}
    for key in ["reward", "kl", "length", "cut_off_rate", "clip_fraction", "explained_variance"]:
        assert [len(record[key]) for record in records] == [1, 1, 4, 4, 4, 4]
    assert 0 < sum(records[-1]["phase_seconds"].values()) <= records[-1]["seconds"]


def test_front_records_last_trained_preferences(config_file):
    run = run_training(config_file(front=THREE_ROUNDS))
    last_weights = read_jsonl(run / "metrics.jsonl")[-1]["preferences"]["count_b"]

    assert [point["preference"]["count_b"] for point in read_front(run)["points"]] == last_weights
    assert last_weights != pytest.approx([0, 1 / 3, 2 / 3, 1], abs=1e-3)


@pytest.mark.parametrize("route", ["grid", "hyper"])
def test_each_cooldown_round_halves_actor_learning_rates(config_file, route):
    learning_rates = []
    front = {"route": route, "rounds": 3, "steps_per_round": 1, "cooldown_rounds": 2}
    with register_optimizer_step_pre_hook(
        lambda optimizer, *_: learning_rates.append(
            [group["lr"] for group in optimizer.param_groups]
        )
    ):
        run_training(config_file(front=front))
    critic_multipliers, *actor_multipliers = (
        np.transpose(learning_rates) / np.array(learning_rates[0])[:, None]
    )

    assert critic_multipliers.tolist() == [1] * 5
    assert np.array_equal(
        actor_multipliers, [[1, 1, 1, 0.5, 0.25]] * (2 if route == "hyper" else 1)
    )


@pytest.mark.parametrize("handover", [True, False])
def test_handover_changes_inner_slots_at_zero_learning_rate(config_file, handover):
    path = config_file(front={"handover": handover, "rounds": 1, "steps_per_round": 8})
    before = load_file(RunDirectory(run_training(path)).list_checkpoints()[0])["route.ups_SP"]
    with register_optimizer_step_pre_hook(
        lambda optimizer, *_: optimizer.param_groups[1].update(lr=0)
    ):
        after = load_file(
            RunDirectory(run_training(path, "--front.rounds", 2)).list_checkpoints()[0]
        )["route.ups_SP"]

    assert (after != before).any(dim=1).tolist() == [False, handover, handover, False]


def test_preferences_are_invariant_to_reward_scale(config_file, tmp_path):
    path = config_file(front=THREE_ROUNDS)
    auto_scale_flags = "--objectives.count_b.scale", "auto"
    original = read_front(run_training(path, *auto_scale_flags))
    run_training(
        path,
        *auto_scale_flags,
        *make_reward_overrides("count_b_rescaled"),
        "--output_dir",
        tmp_path / "rescaled",
    )
    rescaled = read_front(tmp_path / "rescaled")

    assert original["points"][1]["preference"]["count_b"] != pytest.approx(1 / 3, abs=1e-3)
    assert rescaled["scales"]["count_b"] == pytest.approx(100 * original["scales"]["count_b"])
    for original_point, rescaled_point in zip(original["points"], rescaled["points"], strict=True):
        assert rescaled_point["preference"] == pytest.approx(original_point["preference"], abs=1e-6)
        assert rescaled_point["scores"]["count_b"] == pytest.approx(
            100 * original_point["scores"]["count_b"] + 7
        )


def test_missing_scores_are_excluded_and_counted(config_file):
    run = run_training(config_file(), *make_reward_overrides("count_b_with_missing_scores"))
    record = read_jsonl(run / "metrics.jsonl")[-1]

    assert record["missing_scores"] == {"count_a": [0] * 4, "count_b": [24] * 4}
    assert np.isfinite(record["reward"]).all()
    assert read_exported_weights(run).isfinite().all()
    assert "lack a score" in (run / "report.html").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            make_reward_overrides("count_b_only_in_calibration"),
            "objectives.count_b returned no finite score in 3 consecutive steps",
        ),
        (make_reward_overrides("raise_key_error"), "KeyError: 'reward failed'"),
        (
            (*make_reward_overrides("return_constant"), "--objectives.count_b.scale", "auto"),
            "Set objectives.count_b.scale",
        ),
    ],
)
def test_failing_reward_stops_run_with_specific_error(config_file, capsys, flags, message):
    assert message in run_failing_command(capsys, config_file(), *flags)


def test_initial_adapter_is_reference_policy_and_part_of_every_export(
    config_file, exact_model_directory, tmp_path
):
    exact_model.save_initial_adapter(tmp_path / "start", exact_model_directory)
    run = run_training(config_file(model={"adapter": "start"}, ppo={"learning_rate": 1e-9}))
    evaluator = exact_model.ExactEvaluator(run)
    initial_logprobs_BN = evaluator.compute_adapter_logprobs(tmp_path / "start")

    assert read_jsonl(run / "metrics.jsonl")[0]["kl"] == pytest.approx([0], abs=1e-5)
    assert exact_model.compute_kl(initial_logprobs_BN, evaluator.reference_BN) > 0.1
    for adapter in ("adapters/slot-2", "adapters/start"):
        assert evaluator.compute_adapter_logprobs(adapter) == pytest.approx(
            initial_logprobs_BN, abs=1e-3
        )


@pytest.mark.parametrize("route", ["grid", "hyper"])
def test_raising_rounds_resumes_finished_run(config_file, tmp_path, route):
    path = config_file(front=THREE_ROUNDS | {"route": route, "scalarization": "chebyshev"})
    run_training(path, "--output_dir", tmp_path / "uninterrupted")
    run_training(path, "--front.rounds", 1)
    run = run_training(path)

    assert torch.equal(
        read_exported_weights(run), read_exported_weights(tmp_path / "uninterrupted")
    )
    assert read_front(run) == read_front(tmp_path / "uninterrupted")


def test_copied_run_trains_in_place_and_keeps_its_finished_front(trained_run, run_copy, capsys):
    def read_files(run):
        paths = (path for path in run.rglob("[!.]*") if "checkpoints" not in path.parts)
        return {path.relative_to(run): path.read_bytes() for path in paths if path.is_file()}

    original_files = read_files(trained_run())
    run_command(capsys, "train", run_copy / "config.yaml", "--front.rounds", 3)
    archive = run_copy / "history/step-00000009"

    assert read_front(run_copy)["steps"] == 13
    assert read_files(trained_run()) == read_files(archive) == original_files
    assert "slot-" in run_command(capsys, "select", archive, "--maximize", "count_e")


def test_finished_run_is_not_modified(config_file, capsys):
    path = config_file()
    run = run_training(path)

    def read_mtimes():
        return {file: file.stat().st_mtime_ns for file in run.rglob("[!.]*") if file.is_file()}

    before = read_mtimes()
    run_training(path)
    run_training(run / "config.yaml")
    assert "ppo.kl_coef=0.5, not 0.4" in run_failing_command(capsys, path, "--ppo.kl_coef", 0.4)
    assert "front.rounds=2, not 1" in run_failing_command(capsys, path, "--front.rounds", 1)
    with (path.parent / "posts.jsonl").open("a") as data_file:
        data_file.write('{"post": "abcabcabc"}\n')
    assert "have changed" in run_failing_command(capsys, path, "--front.rounds", 3)
    with RunDirectory(run).acquire_lock():
        assert "another process is training" in run_failing_command(capsys, path)
    assert read_mtimes() == before


def test_user_files_are_not_overwritten(config_file, tmp_path, capsys):
    (tmp_path / "config.yaml").write_text("user file")

    assert "would be overwritten" in run_failing_command(
        capsys, config_file(), "--output_dir", tmp_path
    )
    assert (tmp_path / "config.yaml").read_text() == "user file"


def test_failed_resume_with_more_rounds_leaves_run_usable(config_file, tmp_path, capsys):
    path = config_file()
    rewards_path = tmp_path / "exact_model.py"  # a resume requires the same file name
    front = read_front(run_training(path))
    rewards_path.write_text("def count_b(**_):\n    raise KeyError\n")

    assert "KeyError" in run_failing_command(
        capsys,
        path,
        "--front.rounds",
        50,
        "--objectives.count_b.function",
        f"{rewards_path}:count_b",
    )
    assert read_front(run_training(path)) == front
