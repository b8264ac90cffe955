"""The real commands on a real GPU, with its defaults: bfloat16, compiled layers and CUDA graphs."""

import json
import os
import shutil
import subprocess
from contextlib import suppress

import numpy as np
import pytest

import align
from align.pareto.metrics import spacing_cv
from align.utils.files import read_jsonl, write_jsonl
from tests.exact_model import ExactEvaluator, compute_kl
from tests.training.test_optimum import DATA, FRONT, PPO
from tests.utils import start_module

pytestmark = pytest.mark.skipif(
    not (shutil.which("nvidia-smi") and os.environ["TEST_GPU"]),
    reason="needs a GPU",
)

TIMEOUT_SECONDS = 300
RUNTIME = {"fused_kernels": os.environ.get("TEST_FUSED_KERNELS", "False")}


def wait_for_output(process):
    """Wait in one-second intervals, so that a suspension by check_gpu.py counts as one second."""
    for _ in range(TIMEOUT_SECONDS):
        with suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=1)
    raise TimeoutError(f"{process.args} did not exit within {TIMEOUT_SECONDS} s.")


def run_on_gpu(directory, *arguments):
    with start_module(
        directory, *arguments, CUDA_VISIBLE_DEVICES=os.environ["TEST_GPU"]
    ) as process:
        try:
            stdout, stderr = wait_for_output(process)
        finally:
            process.kill()
    assert process.returncode == 0, stderr
    assert "Warning" not in stderr, stderr
    return stdout


@pytest.mark.parametrize("scope", ["all", "response"])
@pytest.mark.parametrize("route", ["grid", "hyper"])
def test_slots_reach_the_optimum_and_are_evenly_spaced(config_file, route, scope):
    lora = {"scope": scope} | ({"rank": 18} if route == "hyper" else {})
    path = config_file(
        data=DATA, ppo=PPO, front=FRONT | {"route": route}, lora=lora, runtime=RUNTIME
    )
    stdout = run_on_gpu(path.parent, "align", "train", path)
    exact_evaluator = ExactEvaluator(path.parent / "run")
    learned = [
        exact_evaluator.compute_adapter_logprobs(point["adapter"])
        for point in exact_evaluator.front["points"]
    ]
    optima = [
        exact_evaluator.compute_optimal_logprobs(point["preference"].values())
        for point in exact_evaluator.front["points"]
    ]
    distance = max(
        max(compute_kl(p, q), compute_kl(q, p)) for p, q in zip(learned, optima, strict=True)
    )
    cv = spacing_cv(np.array([exact_evaluator.compute_exact_j(logprobs) for logprobs in learned]))
    print(f"{route} {scope} {distance=:.3f} {cv=:.3f}")

    assert "cuda, in torch.bfloat16" in stdout
    assert distance <= 0.10
    assert cv <= 0.10


@pytest.mark.parametrize("scope", ["all", "response"])
def test_fused_kernels_are_as_accurate_as_plain_bfloat16(tmp_path, scope):
    errors = json.loads(run_on_gpu(tmp_path, "tests.compare_kernels", "cuda", scope))
    print(errors)

    for name, error in errors["fused"].items():
        assert error < min(0.05, 2 * errors["plain"][name])


def test_initial_ratio_is_one_at_nondefault_temperature(config_file):
    ppo = {"temperature": 0.7, "learning_rate": 1e-9, "epochs": 3}
    path = config_file(ppo=ppo, lora={"scope": "response"}, runtime=RUNTIME)
    run_on_gpu(path.parent, "align", "train", path)

    assert not np.any(
        [max(s["clip_fraction"]) for s in read_jsonl(path.parent / "run/metrics.jsonl")]
    )


@pytest.mark.parametrize(("route", "scope"), [("grid", "all"), ("hyper", "response")])
def test_greedy_float32_completions_match_cpu(trained_run, tmp_path, route, scope):
    run = shutil.copytree(trained_run(route, scope), tmp_path / "run")
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("dtype: null", "dtype: float32"))
    front = align.load(run)
    sources = [f"Post {index} " + "and more " * (index % 7) for index in range(70)]
    write_jsonl(tmp_path / "in.jsonl", ({front.config.data.source_column: p} for p in sources))
    flags = "--input in.jsonl --output out.jsonl --position 0.4 --temperature 0"
    run_on_gpu(tmp_path, "align", "generate", run, *flags.split())

    completions = [row["completion"] for row in read_jsonl(tmp_path / "out.jsonl")]
    assert completions == front.generate(sources, position=0.4, temperature=0)
