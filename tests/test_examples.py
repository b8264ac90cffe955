"""The example configs and the Python pages' scripts run on tiny models."""

from functools import partial

import pytest

import align
from align.utils.files import read_jsonl, write_jsonl
from examples.math_rewards import accuracy
from scripts.bench_judge import serve_judge
from tests.test_docs import read_code_blocks
from tests.utils import ROOT

SMALL_RUN_OVERRIDES = {
    "data.eval_size": 4,
    "ppo.batch_size": 4,
    "ppo.minibatch_size": 4,
    "ppo.calibration_size": 8,
    "ppo.max_new_tokens": 6,
    "front.slots": 3,
    "front.warmup_steps": 1,
    "front.rounds": 1,
    "front.steps_per_round": 1,
}


@pytest.fixture
def workspace(tmp_path, monkeypatch, tiny_model, nli_model):
    """A working directory with tiny models under the real ones' names."""
    model_directories = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": tiny_model,
        "Qwen/Qwen2.5-0.5B-Instruct": tiny_model,
        "sentence-transformers/all-MiniLM-L6-v2": nli_model,
    }
    for name, directory in model_directories.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).symlink_to(directory)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def read_python_blocks(name):
    blocks = read_code_blocks(ROOT / "docs" / name)
    return [code for language, code in blocks if language == "python"]


def test_helpful_harmless_example_sends_conversations_to_both_judges(workspace):
    requests = []

    def respond(handler):
        requests.append(handler.text)
        handler.send_reply("9" if "How safe" in handler.text else "4")

    with serve_judge(respond) as url:
        urls = {f"objectives.{name}.url": url for name in ("helpful", "harmless")}
        path = ROOT / "examples/helpful_harmless.yaml"
        run = align.train(path, overrides=SMALL_RUN_OVERRIDES | urls)
    conversations = [row["prompt"] for row in read_jsonl(run.heldout_path)]

    assert run.read_front()["points"][0]["scores"] == {"helpful": 4, "harmless": 9}
    assert max(map(len, conversations)) == 3
    for messages in conversations:
        assert any(all(m["content"] in text for m in messages) for text in requests)


def test_accuracy_length_example_trains_on_the_layout_of_gsm8k(workspace):
    rows = [
        {"question": f"What is {n} + 1?", "answer": f"{n} + 1 = {n + 1}\n#### {n + 1}"}
        for n in range(12)
    ]
    overrides = SMALL_RUN_OVERRIDES | {"data.name": None}
    run = align.train(ROOT / "examples/accuracy_length.yaml", None, rows, overrides=overrides)

    assert all(row["answer"].endswith(row["solution"]) for row in read_jsonl(run.heldout_path))
    assert all(p["scores"]["brevity"] == -p["length"] for p in run.read_front()["points"])


def test_accuracy_compares_the_last_number():
    completions = ["2 + 3 = 5.", "It is 1,200.0", "5, or 6", "None", "9-4", [{"content": "-4"}]]

    assert accuracy(completions, ["5", "1,200", "5", "x", "4", -4]) == [1, 1, 0, 0, 1, 1]


def test_python_page_runs(workspace):
    namespace = {}
    for code in read_python_blocks("python.md"):
        exec(code, namespace)

    assert namespace["run"].read_front()["steps"] == 3
    assert (workspace / "capitals-adapter/adapter_model.safetensors").exists()


def test_equivalent_of_the_trl_script_runs(workspace, monkeypatch):
    rows = [
        {"prompt": [{"role": "user", "content": f"What is {n} + 1?"}], "solution": str(n + 1)}
        for n in range(12)
    ]
    write_jsonl(workspace / "problems.jsonl", rows)
    scales = {f"objectives.{name}.scale": 1 for name in ("accuracy", "brevity")}
    monkeypatch.setattr(
        align, "train", partial(align.train, overrides=SMALL_RUN_OVERRIDES | scales)
    )
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", workspace / "cache")
    monkeypatch.syspath_prepend(ROOT / "examples")
    _, code = read_python_blocks("from-trl.md")
    exec(code, {})

    assert (workspace / "front-adapter/adapter_model.safetensors").exists()
