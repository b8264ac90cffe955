"""The benchmarks' components. No test asserts on a duration."""

import csv
import json

import numpy as np
import pytest
import transformers

from align.errors import UserError
from align.utils.files import read_jsonl, write_jsonl
from scripts.bench_precision import measure_logprob_gaps
from scripts.benchmark.flops import count_step_flops
from scripts.benchmark.kernel_profile import Interval, compute_busy_ms
from scripts.benchmark.ours import StepTimer
from scripts.benchmark.workload import Workload
from scripts.compare import METHODS, build_method_config, compare_methods, compare_over_seeds
from scripts.compare_scope import compare_scopes
from scripts.random_models import POLICIES

WORKLOAD = Workload(
    model="tiny", slots=3, batch_size=4, minibatch_size=2, answer_tokens=5, warmup=1, steps=1
)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("workload")
    WORKLOAD.write_inputs(directory)
    return directory


@pytest.mark.parametrize("route", ["grid", "hyper"])
def test_timed_step_covers_every_phase(inputs, route):
    _, step = StepTimer(WORKLOAD, inputs, "all", route, WORKLOAD.slots).time_steps()

    assert {
        f"{phase}_seconds" for phase in ("sample", "reference", "score", "update")
    } < step.keys()
    assert step["answer_tokens"] == pytest.approx(5, abs=0.5)


def test_counted_flops_match_a_manual_count_of_the_full_workload(tmp_path):
    transformers.Qwen2Config(**POLICIES["qwen2.5-0.5b"][1]).save_pretrained(tmp_path / "policy")
    transformers.GPT2Config().save_pretrained(tmp_path / "quality")
    bart = transformers.BartConfig(d_model=768, encoder_layers=6, decoder_layers=6)
    bart.save_pretrained(tmp_path / "faithfulness")
    flops = [count_step_flops(Workload(), tmp_path, scope, 230) for scope in ("all", "response")]

    assert flops == pytest.approx([760e12, 175e12], rel=0.02)


def test_overlapping_kernels_count_once_as_busy_time():
    kernels = [Interval(5, 6, "c"), Interval(0, 3, "a"), Interval(1, 2, "b"), Interval(2, 4, "b")]

    assert compute_busy_ms(kernels) == 5


def test_initial_ratio_is_near_one_in_bfloat16(inputs):
    assert measure_logprob_gaps(WORKLOAD, inputs, "response")["ours"] < 0.01


def test_comparison_uses_equal_rollout_budgets_and_writes_one_report(config_file):
    path = config_file(front={"slots": 3, "warmup_steps": 3})
    compare_methods(str(path), {}, None, only=["surf"])
    compare_methods(str(path), {}, None)
    logs = [read_jsonl(path.parent / "run" / name / "metrics.jsonl") for name in METHODS]
    summary = json.loads((path.parent / "run/surf/evaluation.json").read_text())

    assert [sum(len(step["reward"]) for step in log) for log in logs] == [3 + 4 * 3] * 4
    assert logs[0][:3] == logs[1][:3] == logs[2][:3]  # even the timings: the warm-up is shared
    assert [f["name"] for f in summary["fronts"]] == [
        "surf",
        "soup",
        "published",
        "uniform",
        "hyper",
    ]


def test_comparison_over_seeds_keeps_each_finished_result(config_file):
    path = config_file(front={"slots": 3, "warmup_steps": 3, "rounds": 1, "steps_per_round": 1})
    output_directory = path.parent / "run"
    output_directory.mkdir()
    (output_directory / "seed-1").touch()  # so that the second seed fails
    with pytest.raises((UserError, OSError)):
        compare_over_seeds(str(path), {}, [0, 1], ["uniform", "surf"])
    rows = list(csv.DictReader((output_directory / "comparison.csv").read_text().splitlines()))
    front = json.loads((output_directory / "seed-0/uniform/front.json").read_text())

    assert [(row["seed"], row["method"]) for row in rows] == [("0", "surf"), ("0", "uniform")]
    assert float(rows[1]["spacing_cv"]) == pytest.approx(front["metrics"]["spacing_cv"])
    assert (output_directory / "comparison.svg").exists()


def test_method_configs_set_handover_and_cooldown():
    def get_settings(name, **overrides):
        front = build_method_config("paper", {"front.warmup_steps": 642} | overrides, name).front
        return front.handover, front.wait_for_ends, front.cooldown_rounds

    assert get_settings("published") == (False, False, 0)
    assert {*map(get_settings, ["surf", "hyper"])} == {(True, True, 4)}
    assert get_settings("uniform") == (False, True, 4)
    assert get_settings("surf", **{"front.handover": False, "front.rounds": 15}) == (False, True, 4)
    assert get_settings("surf", **{"front.rounds": 7}) == (True, True, 2)


def test_only_a_shipped_warmup_is_rounded_up_to_a_multiple_of_the_slots():
    configs = [build_method_config("paper", {}, n) for n in ("surf", "hyper")]

    assert [config.front.warmup_steps for config in configs] == [642, 107]
    with pytest.raises(UserError, match="Try 12"):
        build_method_config("paper", {"front.warmup_steps": 7}, "surf")


def test_comparison_rejects_three_objectives(config_file):
    path = config_file(rewards=("count_a", "count_b", "count_c"), front={"slots": 3})

    with pytest.raises(UserError, match=r"two objectives, and .* has 3"):
        compare_methods(str(path), {}, None)


def test_only_the_evaluation_data_needs_targets(config_file, tmp_path):
    path = config_file(front={"slots": 2, "warmup_steps": 0, "rounds": 1, "steps_per_round": 1})
    write_jsonl(tmp_path / "new.jsonl", [{"post": "cab" * n, "gist": "a"} for n in (3, 4)])
    compare_methods(str(path), {}, tmp_path / "new.jsonl", target_column="gist")
    (summary,) = tmp_path.glob("run/surf/evals/*/evaluation.json")

    assert "rougeL" in json.loads(summary.read_text())["points"][0]["judges"]


def test_scopes_are_compared_at_equal_steps_and_equal_time(config_file):
    results = list(compare_scopes(str(config_file()), {}, steps=2))
    all_scope, equal_steps, equal_time = results

    assert [result.scope for result in results] == ["all", "response", "response"]
    assert all_scope.steps == equal_steps.steps == 2 <= equal_time.steps
    assert equal_time.seconds >= all_scope.seconds
    assert np.abs(all_scope.rollout_results.kl_SB - equal_steps.rollout_results.kl_SB).max() > 1e-3
