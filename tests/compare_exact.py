"""The comparison of scripts/compare.py on the exact model, over seeds and with noisy rewards.

Fronts are measured exactly, without evaluation noise. Run: python -m tests.compare_exact
"""

import argparse
import contextlib
import io
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy import stats

from align.cli.options import disable_library_logging, parse_overrides
from align.pareto.metrics import hypervolume, spacing_cv
from align.training.loop import train
from scripts.compare import METHODS, build_method_config
from tests import exact_model

PPO = {
    "kl_coef": 0.2,
    "learning_rate": 2e-3,
    "batch_size": 16,
    "minibatch_size": 8,
    "calibration_size": 64,
}
FRONT = {
    "slots": 6,
    "warmup_steps": 6,
    "rounds": 10,
    "cooldown_rounds": 6,
    "steps_per_round": 3,
    "estimate_share": 1.0,
    "damping": 0.4,
}
ABLATIONS = {
    "no-handover": {"front.handover": False},
    "no-waiting": {"front.wait_for_ends": False},
    "no-cooldown": {"front.cooldown_rounds": 0},
    "uniform-takeover": {"front.controller": "uniform"},
}

rng = np.random.default_rng()  # the noise has σ = 1; the reference policy's scores have σ ≈ 0.8


def count_a_with_noise(completions, **_):
    return exact_model.count_a(completions) + rng.normal(size=len(completions))


def count_b_with_noise(completions, **_):
    return exact_model.count_b(completions) + rng.normal(size=len(completions))


REWARDS = {
    "noisy": (f"{__name__}:count_a_with_noise", f"{__name__}:count_b_with_noise"),
    "agreeing": (f"{__name__}:count_a_with_noise", f"{__name__}:count_a_with_noise"),
}


def train_and_measure(config):
    rng.bit_generator.state = np.random.default_rng(config.seed).bit_generator.state
    with contextlib.redirect_stdout(io.StringIO()):
        evaluator = exact_model.ExactEvaluator(train(config).path)
    j_SK = np.array(
        [
            evaluator.compute_exact_j(evaluator.compute_adapter_logprobs(p["adapter"]))
            for p in evaluator.front["points"]
        ]
    )
    weights_S = np.array([p["preference"]["count_b"] for p in evaluator.front["points"]])
    max_weight_shift = np.abs(weights_S - np.linspace(0, 1, len(weights_S))).max()
    return spacing_cv(j_SK), hypervolume(-j_SK, np.ones(2)), max_weight_shift


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, nargs=2, default=[0, 10], metavar=("FROM", "TO"))
    parser.add_argument("--only", nargs="+", default=[*METHODS, *ABLATIONS])
    parser.add_argument("--rewards", choices=REWARDS, default="noisy")
    arguments, unknown = parser.parse_known_args()
    disable_library_logging()
    results = defaultdict(list)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        model = exact_model.save_model(directory / "model")
        path = exact_model.write_config(
            directory, model, data={"eval_size": 64}, ppo=PPO, front=FRONT
        )
        keys = "objectives.count_a.function", "objectives.count_b.function"
        rewards = dict(zip(keys, REWARDS[arguments.rewards], strict=True))
        for seed in range(*arguments.seeds):
            overrides = rewards | parse_overrides(unknown) | {"seed": seed}
            overrides["output_dir"] = str(directory / str(seed))
            for name in arguments.only:
                changes = ABLATIONS.get(name, {}) | ({"lora.rank": 16} if name == "hyper" else {})
                results[name].append(
                    train_and_measure(build_method_config(path, overrides, name, **changes))
                )

    def format_estimate(values):
        return (
            f"{values.mean():.3f} ± {stats.t.ppf(0.975, len(values) - 1) * stats.sem(values):.3f}"
        )

    columns = "Spacing CV", "Hypervolume", "Largest move of a weight"
    print("| Method |", *(f"{name} | Minus surf |" for name in columns), "\n" + "|---" * 7 + "|")
    for name, metrics in results.items():
        pairs = zip(np.transpose(metrics), np.transpose(results["surf"]), strict=True)
        cells = (f"{format_estimate(own)} | {format_estimate(own - surf)} |" for own, surf in pairs)
        print(f"| {name} |", *cells)


if __name__ == "__main__":
    main()
