"""scripts/bench_front.py on the exact model. No test asserts on a duration."""

import json

import numpy as np
import pytest

from align.errors import UserError
from align.recipe import load_config
from align.utils.files import read_jsonl, write_jsonl
from scripts.bench_front import run_benchmark
from scripts.front_benchmark.curves import Budget, CurvePoint, compare_with_peer
from scripts.front_benchmark.peer import make_reward_functions
from scripts.front_benchmark.scorer import AdapterScorer
from tests.exact_model import EOS, A, B

# Each stage of the peer then has one batch of rollouts, and our run has one round.
EXHAUSTED_BUDGET = Budget(1e-6, "cpu")
PPO = {"batch_size": 8, "minibatch_size": 4, "num_generations": 2, "calibration_size": 16}
FRONT = {"slots": 2, "warmup_steps": 1, "rounds": 1, "steps_per_round": 1}


def test_curves_share_one_evaluation_and_resume(config_file, capsys):
    path = config_file(ppo=PPO, front=FRONT, lora={"scope": "response"})
    curves_path = path.parent / "run/curves.jsonl"
    run_benchmark(str(path), {}, EXHAUSTED_BUDGET, 2)
    points = read_jsonl(curves_path)
    front = json.loads((path.parent / "run/ours-0.001/front.json").read_text())

    assert [(point["method"], point["completion_count"]) for point in points] == [
        ("ours", 16 + 2 * 16),
        *(("sum_then_normalize", 2 * 16 * count) for count in (1, 2)),
        *(("normalize_then_sum", 2 * 16 * count) for count in (1, 2)),
    ]
    assert points[0]["hypervolume"] == pytest.approx(front["metrics"]["hypervolume"], rel=1e-4)
    assert all(np.abs(point["kl_S"]).min() > 0 for point in points)
    assert points[1]["kl_S"] != points[3]["kl_S"]
    assert curves_path.with_suffix(".svg").exists()
    assert "The peer's best" in capsys.readouterr().out

    write_jsonl(curves_path, points[:-1])  # as if it was killed while it scored the last point
    run_benchmark(str(path), {}, EXHAUSTED_BUDGET, 2)
    assert read_jsonl(curves_path) == points
    with pytest.raises(UserError, match="other values for peer"):
        run_benchmark(str(path), {"peer.beta": "0"}, EXHAUSTED_BUDGET, 2)


def test_peer_rewards_are_standardized_scores_minus_the_eos_penalty(config_file):
    scorer = AdapterScorer(load_config(config_file(ppo=PPO | {"missing_eos_penalty": 0.5})))
    normalizer = scorer.calibrate_rewards()[0]._replace(
        means_K=np.array([1.0, 0.0]), scales_K=np.array([1.0, 2.0])
    )
    inputs = {"prompts": ["0", "1"], "completion_ids": [[A, EOS], [A, B, B]]}
    rewards = [function(**inputs) for function in make_reward_functions(scorer, normalizer)]

    assert rewards == [[0, -0.5], [0, 0.5]]


def test_our_first_point_is_compared_with_the_best_point_of_either_aggregation():
    def make_point(method, seconds, hypervolume):
        return CurvePoint(method, 1e-3, 0, 2 * seconds, seconds, 0, hypervolume, 0, [], [], [])

    peer = [make_point("sum_then_normalize", 90, 2), make_point("normalize_then_sum", 80, 3)]
    ours = [make_point("ours", *values) for values in ((5, 2.5), (10, 3), (20, 4))]

    assert "8.0 times the CPU time" in list(compare_with_peer(ours + peer))[-1]
    assert "We do not reach it" in list(compare_with_peer(ours[:1] + peer))[-1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"peer.betta": "0"}, "peer.betta is not in GRPOConfig"),
        ({"constraints.length.at_most": 2}, "no equivalent of constraints"),
    ],
)
def test_unequal_settings_are_refused(config_file, overrides, message):
    with pytest.raises(UserError, match=message):
        run_benchmark(str(config_file()), overrides, EXHAUSTED_BUDGET, 1)
