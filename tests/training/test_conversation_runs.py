"""Every command, on a run that is trained on conversations."""

import json
import re
import shutil

import peft
import pytest
import torch
import transformers
import yaml

import align
from align.cli import main
from align.utils.files import read_jsonl, write_jsonl
from tests import exact_model
from tests.letter_count_task import SOURCES
from tests.utils import read_exported_weights, read_front, run_command, run_export, run_training

SYSTEM = {"role": "system", "content": "Be brief."}
CONVERSATIONS = [
    [
        {"role": "user", "content": source * 9 if index < 5 else source[:20]},
        {"role": "assistant", "content": "<b>Go on.</b>"},
        {"role": "user", "content": f"Why {index % 7}?"},
    ]
    for index, source in enumerate(SOURCES[:24])
]


def count_letter(letter, prompts, completions):
    assert all(prompt[0] == SYSTEM and prompt[-1]["role"] == "user" for prompt in prompts)
    return [completion[0]["content"].count(letter) for completion in completions]


def count_e(prompts, completions, **_):
    return count_letter("e", prompts, completions)


def count_t(prompts, completions, **_):
    return count_letter("t", prompts, completions)


@pytest.fixture(scope="module")
def config_path(tmp_path_factory, tiny_model):
    directory = tmp_path_factory.mktemp("conversations")
    target = [{"role": "assistant", "content": "It rained."}]
    write_jsonl(directory / "a.jsonl", ({"chat": c, "target": target} for c in CONVERSATIONS))
    columns = {"source_column": "chat", "reference_column": "target", "system": SYSTEM["content"]}
    sizes = {"batch_size": 8, "minibatch_size": 8, "calibration_size": 16, "max_new_tokens": 8}
    settings = {
        "output_dir": str(directory / "run"),
        "model": {"name": tiny_model},
        "data": {"train": "a.jsonl", "eval_size": 8, "max_prompt_tokens": 90, **columns},
        "objectives": {
            name: {"type": "python", "function": f"{__name__}:{name}"}
            for name in ("count_e", "count_t")
        },
        "lora": {"rank": 2},
        "ppo": sizes | {"learning_rate": 1e-2, "epochs": 1},
        "generation": {"temperature": 0},
        "front": {"slots": 2, "warmup_steps": 0, "rounds": 1, "steps_per_round": 2},
    }
    (directory / "front.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    return directory / "front.yaml"


@pytest.fixture(scope="module")
def run(config_path):
    return run_training(config_path)


def test_conversations_train_exactly_as_the_text_that_they_render_to(config_file, tmp_path):
    rows = [{"post": s, "prompt": exact_model.make_conversation(s)} for s in exact_model.SOURCES]
    write_jsonl(tmp_path / "train.jsonl", rows[24:200])
    write_jsonl(tmp_path / "eval.jsonl", rows[:24])
    weights = []
    for column in ("post", "prompt"):
        data = {"train": "train.jsonl", "eval": "eval.jsonl", "source_column": column}
        run = run_training(config_file(data=data | {"template": f"{{{column}}}"}))
        weights.append(read_exported_weights(run))
        shutil.rmtree(run)

    assert torch.equal(*weights)


def test_check_counts_dropped_turns_and_omits_summarization(config_path, capsys):
    output = run_command(capsys, "check", config_path)

    assert "5 conversations lost their oldest turns, 5 turns in total" in output
    assert "system\n  Be brief." in output
    assert "an empty completion" in output
    assert not re.search("Summarize|copied", output)


def test_report_shows_turns_and_no_summary_metrics(run):
    page = (run / "report.html").read_text().partition("<script>")[0]
    point = json.loads((run / "evaluation.json").read_text())["points"][0]

    assert "<small>system</small>Be brief." in page
    assert "<small>assistant</small>&lt;b&gt;Go on." in page
    assert not re.search("copied|rouge", page)
    assert (point["judges"], "copy_rate" in point["measures"]) == ({}, False)
    assert read_front(run)["data"]["cut"] == 5
    assert "Summarize" not in (run / "config.yaml").read_text()


def test_run_resumes_and_evaluates_without_trained_conversations(
    config_path, run, tmp_path, capsys
):
    run = shutil.copytree(run, tmp_path / "run")
    arguments = "train", config_path, "--output_dir", run
    run_command(capsys, *arguments, "--front.rounds", 2)
    flags = "--data", config_path.with_name("a.jsonl"), "--evaluation.metrics", "rouge"
    output = run_command(capsys, "eval", run, *flags)

    assert "Skipped 16 examples that are in the training set" in output
    assert "rougeL" in output
    assert "data.system=" in run_command(capsys, *arguments, "--data.system", "Other.", status=2)


def test_every_interface_gives_the_completion_of_peft(run, serve, tmp_path, monkeypatch):
    directory = run_export(run, "--slot", 1)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)

    def generate_with_peft(messages):
        inputs = tokenizer.apply_chat_template(
            [SYSTEM, *messages], add_generation_prompt=True, return_tensors="pt"
        )
        token_ids = model.generate(**inputs, do_sample=False, max_new_tokens=8)[0]
        return tokenizer.decode(token_ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    long, short = CONVERSATIONS[0], CONVERSATIONS[7]
    expected = [generate_with_peft(long[2:]), generate_with_peft(short)]
    create = serve(run).chat.completions.create
    replies = [
        create(model="slot-1", messages=long, extra_body={"template": True}),
        create(model="slot-1", messages=short),
    ]
    write_jsonl(tmp_path / "in.jsonl", [{"chat": long}, {"chat": short}])
    flags = ["--input", str(tmp_path / "in.jsonl"), "--output", str(tmp_path / "out.jsonl")]
    assert main(["generate", str(run), "--slot", "1", *flags]) == 0
    front = align.load(run)
    monkeypatch.chdir(directory)
    code = re.search(r"```python\n(.*?)```", (directory / "README.md").read_text(), re.DOTALL)[1]
    code = code.replace("history = []", f"history = {short[:2]}")
    exec(code.replace("'...'", repr(short[2]["content"])), namespace := {})

    assert expected[0] != expected[1]
    assert [reply.choices[0].message.content for reply in replies] == expected
    assert replies[0].source_was_cut
    assert [row["completion"] for row in read_jsonl(tmp_path / "out.jsonl")] == expected
    assert front.generate([long, short], slot=1) == expected
    assert [front.generate(value, slot=1) for value in (long[2]["content"], short)] == expected
    assert namespace["text"] == expected[1]


def test_sft_takes_an_assistant_message_as_target(config_path, tmp_path, capsys):
    output = run_command(capsys, "sft", config_path, "--to", tmp_path / "sft", "--epochs", 1)

    assert "Training on 16 targets; 0 missing or too long" in output
