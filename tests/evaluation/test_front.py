import numpy as np
import pytest

from align.utils.files import read_jsonl
from tests.exact_model import ExactEvaluator, compute_kl
from tests.utils import read_front, run_training

FRONT_SETTINGS = {"rounds": 2, "steps_per_round": 10}


def test_front_metrics_match_stored_scores(config_file):
    run = run_training(config_file(front=FRONT_SETTINGS, ppo={"missing_eos_penalty": 0.3}))
    front = read_front(run)
    records = read_jsonl(run / "answers.jsonl")

    def to_vector(by_name):
        return np.array([by_name[name] for name in front["objectives"]])

    for point in front["points"]:
        texts = [record["completion"] for record in records if record["point"] == point["name"]]
        assert point["scores"]["count_a"] == pytest.approx(np.mean([t.count("a") for t in texts]))
        standardized = (to_vector(point["scores"]) - to_vector(front["means"])) / to_vector(
            front["scales"]
        )
        costs = 0.3 * point["cut_off_rate"] + 0.5 * point["kl"]
        assert to_vector(point["j"]) == pytest.approx(standardized - costs)
    j_SK = np.array([to_vector(point["j"]) for point in front["points"]])
    chords = np.linalg.norm(np.diff(j_SK, axis=0), axis=1)
    grid = np.stack(np.meshgrid(*[np.arange(-3, 3, 0.005)] * 2), axis=-1)
    area = (grid[:, :, None] < j_SK).all(axis=3).any(axis=2).sum() * 0.005**2
    assert front["metrics"]["spacing_cv"] == pytest.approx(chords.std() / chords.mean())
    assert front["metrics"]["gap_ratio"] == pytest.approx(chords.max() / chords.min())
    assert front["metrics"]["hypervolume"] == pytest.approx(area, rel=0.01)
    assert front["trade_off"] is True


def test_greedy_scoring_reports_kl_of_sampled_policy(config_file):
    path = config_file(front=FRONT_SETTINGS, data={"eval_size": 200}, generation={"temperature": 0})
    exact = ExactEvaluator(run_training(path))
    point = exact.front["points"][0]

    assert point["kl"] == pytest.approx(
        compute_kl(exact.compute_adapter_logprobs(point["adapter"]), exact.reference_BN), abs=0.2
    )


def test_report_flags_missing_trade_off(config_file):
    path = config_file()
    run = run_training(path, "--objectives.count_b.function", "tests.exact_model:count_a")

    assert "no trade-off" in (run / "report.html").read_text()
    assert [point["preference"]["count_b"] for point in read_front(run)["points"]] == pytest.approx(
        [0, 1 / 3, 2 / 3, 1]
    )
