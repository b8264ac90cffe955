import asyncio
import json
import sys
import threading
from functools import partial

import numpy as np
import pytest
import torch
import yaml

from align.errors import RewardError
from align.utils.files import write_jsonl
from reward_models.interface import RewardInput
from reward_models.manager import RewardManager
from reward_models.specs import PythonSpec
from tests.exact_model import SOURCES
from tests.utils import run_training

INPUTS = [RewardInput("Prompt", "Source", text, [1], {}) for text in ("a", "abc")]
EVENT_LOOPS = set()


def score_progress(prompts, completions, completion_ids, trainer_state, log_metric, log_extra):
    for text in completions:
        log_metric("length", len(text))
    log_extra("upper", [text.upper() for text in completions])
    return [trainer_state.global_step / trainer_state.max_steps] * len(completions)


def score_step(completions, **kwargs):
    return [kwargs["trainer_state"].global_step] * len(completions)


async def score_loop_count(completions, **_):
    await asyncio.sleep(0)
    EVENT_LOOPS.add(asyncio.get_running_loop())
    return [len(EVENT_LOOPS)] * len(completions)


async def score_exit(**_):
    sys.exit(3)


def score_extremes(**_):
    return [-1e300, 1e20]


def make_manager(*functions):
    specs = {f.__name__: PythonSpec(function=f"{__file__}:{f.__name__}") for f in functions}
    return RewardManager(specs, torch.device("cpu"))


def test_reward_receives_trl_arguments():
    manager = make_manager(score_progress, score_step)
    manager.set_progress(2, 8)

    assert manager.compute_scores(INPUTS).tolist() == [[0.25, 2]] * 2
    assert manager.get_logged_metrics() == {"length": 2}
    reward = manager.python_rewards["objectives.score_progress"]
    assert reward.logged_columns == {"upper": ["A", "ABC"]}
    manager.set_progress(3, 8)
    assert manager.get_logged_metrics() == {}


def test_async_reward_runs_on_one_loop_even_inside_another():
    manager = make_manager(score_loop_count)

    async def compute_scores():
        return manager.compute_scores(INPUTS)

    with pytest.raises(RewardError, match="raised SystemExit: 3"):
        make_manager(score_exit).compute_scores(INPUTS)
    assert manager.compute_scores(INPUTS).tolist() == [[1], [1]]
    assert asyncio.run(compute_scores()).tolist() == [[1], [1]]


def test_score_of_extreme_magnitude_is_missing():
    scores = make_manager(score_extremes).compute_scores(INPUTS)

    assert scores[:, 0] == pytest.approx([np.nan, 1e20], nan_ok=True)


def compute_scores(function, inputs=INPUTS, **settings):
    specs = {"reward": PythonSpec(function=function, **settings)}
    return RewardManager(specs, torch.device("cpu")).compute_scores(inputs)[:, 0].tolist()


def test_conversation_is_passed_as_copies_of_messages():
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    inputs = [item._replace(messages=messages, is_conversational=True) for item in INPUTS]

    def score_messages(prompts, completions):
        assert completions[1] == [{"role": "assistant", "content": "abc"}]
        return [len(prompt.pop(0).pop("content")) for prompt in prompts]

    assert compute_scores(score_messages, inputs) == [9, 9]
    assert messages[0] == {"role": "system", "content": "Be brief."}


def test_synchronous_function_runs_on_the_calling_thread():
    def score_thread(completions):
        return [threading.current_thread() is threading.main_thread()] * len(completions)

    assert compute_scores(score_thread) == [1, 1]
    assert compute_scores(score_thread, threaded=True) == [0, 0]


def test_interrupt_cancels_slow_objectives():
    started, cancelled = threading.Event(), threading.Event()

    async def stall_scoring():
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    def raise_interrupt():
        assert started.wait(30)
        raise KeyboardInterrupt

    specs = {f.__name__: PythonSpec(function=f) for f in (stall_scoring, raise_interrupt)}
    with pytest.raises(KeyboardInterrupt):
        RewardManager(specs, torch.device("cpu")).compute_scores(INPUTS)
    assert cancelled.wait(30)


class AsyncScorer:
    async def __call__(self, completions, factor=2):
        return [factor * len(text) for text in completions]


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (AsyncScorer(), "AsyncScorer"),
        (partial(AsyncScorer(), factor=2), "AsyncScorer"),
        (lambda completions: AsyncScorer()(completions), "lambda"),
    ],
)
def test_callable_is_saved_as_its_name(function, name):
    saved = PythonSpec(function=function).model_dump(mode="json")["function"]

    assert compute_scores(function) == [2, 6]
    assert saved == f"<callable>:{name}"
    with pytest.raises(RewardError, match=f"{name} was passed from Python"):
        compute_scores(saved)


def test_factory_without_arguments_is_reported():
    with pytest.raises(RewardError, match="Set `arguments`"):
        compute_scores("trl.rewards:get_repetition_penalty_reward")


def test_trl_format_reward_reads_plain_completions():
    inputs = [INPUTS[0]._replace(completion=text) for text in ("<think>a</think>b", "b")]

    assert compute_scores("trl.rewards:think_format_reward", inputs) == [1, 0]


@pytest.mark.parametrize("is_conversational", [False, True])
def test_trl_rewards_train_unchanged(config_file, is_conversational):
    arguments = {
        "think_format_reward": None,
        "get_repetition_penalty_reward": {"ngram_size": 1},
        "get_soft_overlong_punishment": {"max_completion_len": 3, "soft_punish_cache": 2},
    }
    objectives = {
        name: {"type": "python", "function": f"trl.rewards:{name}", "arguments": value, "scale": 1}
        for name, value in arguments.items()
    }
    front = {"slots": 3, "warmup_steps": 0, "rounds": 1, "steps_per_round": 2}
    path = config_file(rewards=[], objectives=objectives, front=front)
    if is_conversational:
        settings = yaml.safe_load(path.read_text())
        settings["data"] = {"train": "conversations.jsonl", "eval_size": 8}
        path.write_text(yaml.safe_dump(settings))
        rows = ({"prompt": [{"role": "user", "content": text}]} for text in SOURCES[:100])
        write_jsonl(path.parent / "conversations.jsonl", rows)
    run = run_training(path)

    for line in (run / "metrics.jsonl").read_text().splitlines():
        assert json.loads(line)["missing_scores"] == {name: [0, 0, 0] for name in arguments}
