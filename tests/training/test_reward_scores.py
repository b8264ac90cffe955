import json
from pathlib import Path

import pytest
import torch

from tests import exact_model
from tests.utils import read_exported_weights, read_front, run_training


def count_b_with_outlier(completions, log_metric, trainer_state, outlier=-1e3, **_):
    log_metric("step", trainer_state.global_step)
    return [outlier, *exact_model.count_b(completions)[1:]]


def count_b_with_larger_outlier(**kwargs):
    return count_b_with_outlier(**kwargs, outlier=-1e20)


def count_b_with_first_score(completions, **_):
    """Replace the first calibration score with the value in ./score.json, and delete that file."""
    scores = exact_model.count_b(completions)
    if (path := Path("score.json")).exists():
        scores[0] = json.loads(path.read_text())
        path.unlink()
    return scores


def train_with_reward(directory, model_directory, function_name):
    directory.mkdir()
    objectives = {"count_b": {"type": "python", "function": f"{__file__}:{function_name}"}}
    return run_training(exact_model.write_config(directory, model_directory, objectives=objectives))


def test_calibration_outlier_gives_same_front_as_omitting_it(
    tmp_path, exact_model_directory, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    runs = []
    for score in ("null", "-1000"):
        Path("score.json").write_text(score)
        runs.append(
            train_with_reward(tmp_path / score, exact_model_directory, "count_b_with_first_score")
        )
    expected, actual = map(read_front, runs)

    assert "".join(capsys.readouterr()).count("omit 1 of 256 scores as outliers") == 1
    assert torch.equal(*map(read_exported_weights, runs))
    for key in ("means", "scales", "points", "metrics"):
        assert actual[key] == expected[key]


def test_magnitude_of_outlier_does_not_reach_training(tmp_path, exact_model_directory):
    runs = [
        train_with_reward(tmp_path / name, exact_model_directory, name)
        for name in ("count_b_with_outlier", "count_b_with_larger_outlier")
    ]
    fronts = [read_front(run) for run in runs]
    summaries = [json.loads((run / "evaluation.json").read_text()) for run in runs]
    last_record = json.loads((runs[0] / "metrics.jsonl").read_text().splitlines()[-1])

    assert 0.3 < fronts[0]["scales"]["count_b"] < 1.5
    assert torch.equal(*map(read_exported_weights, runs))
    for key in ("scales", "rounds", "metrics"):
        assert fronts[0][key] == fronts[1][key]
    assert summaries[0]["fronts"][0]["j"] == summaries[1]["fronts"][0]["j"]
    assert last_record["reward_metrics"] == pytest.approx({"step": 5})
