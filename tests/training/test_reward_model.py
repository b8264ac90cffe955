import io
import json
import shutil
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import pytest
import torch
import transformers

from align.cli import main
from reward_models.classifier import ClassifierReward
from reward_models.interface import RewardInput
from reward_models.specs import ClassifierSpec

# The rejected completion is the longer one, and every tenth source exceeds the model's limit.
SOURCES = [f"post {n}" + " post" * (300 if n % 10 == 0 else 0) for n in range(30)]
PAIRS = [
    {"Post": spelling, "chosen": "good", "rejected": "poor poor"}
    for source in SOURCES
    for spelling in (source, source.capitalize() + " ")
]
TRAINING_FLAGS = ["--epochs", "4", "--learning-rate", "1e-2", "--max-tokens", "48"]


class TrainingResult(NamedTuple):
    model_directory: Path
    output: str
    batches: list[dict]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def run_reward_train(model, data, output_directory, *argv):
    return main(
        ["reward", "train", "--model", model, "--data", data, "--to", str(output_directory), *argv]
    )


def get_input_ids(classifier, source, completion):
    batches = classifier.prepare_inputs([RewardInput("another prompt", source, completion, [], {})])
    return batches.inputs[0]["input_ids"][0].tolist()


@pytest.fixture(scope="module", params=["bert_base", "tiny_model", "gpt2_reward"])
def training_result(request, tmp_path_factory):
    """The model's directory after a move, the command's output, and the training batches."""
    output_directory = tmp_path_factory.mktemp("reward")
    batches = []

    def record_batch(module, _, inputs, output):
        if module.training and type(module).__name__.endswith("ForSequenceClassification"):
            batches.append(inputs)

    base_model = request.getfixturevalue(request.param)
    data = write_rows(output_directory / "pairs.jsonl", PAIRS)
    hook = torch.nn.modules.module.register_module_forward_hook(record_batch, with_kwargs=True)
    with hook, redirect_stdout(io.StringIO()) as stdout:
        assert run_reward_train(base_model, data, output_directory / "judge", *TRAINING_FLAGS) == 0
    model_directory = shutil.move(output_directory / "judge", output_directory / "moved")
    return TrainingResult(model_directory, stdout.getvalue(), batches)


@pytest.fixture
def classifier(training_result):
    return ClassifierReward(
        ClassifierSpec(model=str(training_result.model_directory)),
        torch.device("cpu"),
        torch.float32,
    )


def test_trained_model_beats_length_baseline(training_result):
    lines = [line.split() for line in training_result.output.splitlines()]
    metrics = {cells[0]: cells[1] for cells in lines}

    assert "48 training and 12 held-out pairs" in training_result.output
    assert (metrics["judge"], metrics["prefer-longer"]) == ("1.000", "0.000")
    assert huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY


def test_scoring_inputs_match_training_inputs(training_result, classifier):
    output_directory, _, batches = training_result
    training_inputs = {
        tuple(ids[mask.bool()].tolist())
        for batch in batches
        for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    }
    scoring_inputs = {
        source: {
            tuple(get_input_ids(classifier, row["Post"], row[side]))
            for row in PAIRS[2 * index : 2 * index + 2]
            for side in ("chosen", "rejected")
        }
        for index, source in enumerate(SOURCES)
    }
    training_sources = [source for source in SOURCES if scoring_inputs[source] & training_inputs]

    assert len(training_sources) == 24
    assert training_inputs == set().union(*(scoring_inputs[source] for source in training_sources))
    assert max(map(len, training_inputs)) == 48

    encoded = classifier.prepare_inputs([RewardInput("", SOURCES[0], "good", [], {})])
    stock_model = transformers.AutoModelForSequenceClassification.from_pretrained(output_directory)
    expected = stock_model(
        input_ids=torch.tensor([get_input_ids(classifier, SOURCES[0], "good")])
    ).logits
    assert encoded.inputs[0].keys() == batches[0].keys() - {"use_cache"}
    assert classifier.compute_scores(encoded).item() == pytest.approx(expected.item(), abs=1e-5)


def test_long_source_is_truncated_and_completion_is_kept(classifier):
    ids = get_input_ids(classifier, SOURCES[0], "good poor good")

    assert classifier.runner.tokenizer.decode(ids, skip_special_tokens=True).endswith(
        "good poor good"
    )


def test_audit_skips_training_sources(training_result, tmp_path, capsys):
    data = write_rows(tmp_path / "pairs.jsonl", PAIRS[::-1])
    model_directory = str(training_result.model_directory)

    assert main(["reward", "audit", model_directory, "--data", data, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["trained_on"], result["examples"], result["posts"]) == (48, 12, 6)


def test_trained_model_escapes_braces_and_special_tokens(classifier):
    tokenizer = classifier.runner.tokenizer
    special_tokens = set(tokenizer.all_special_tokens) - {"[UNK]"}

    def get_special_tokens(text):
        tokens = tokenizer.convert_ids_to_tokens(get_input_ids(classifier, text, text))
        return [token for token in tokens if token in special_tokens]

    for text in [*special_tokens, "{eos_token}", "{source"]:
        assert get_special_tokens(text) == get_special_tokens("post")


def test_custom_columns_and_template_are_used_and_head_is_replaced(bart_reward, tmp_path):
    data = tmp_path / "pairs.csv"
    output_directory = tmp_path / "judge"
    data.write_text("Body;title;A;B\n" + "".join(f"post {n};t;good;poor\n" for n in range(5)))
    argv = ["--source-column", "body", "--chosen-column", "a", "--rejected-column", "b"]
    argv += ["--input", "{title}\\n{completion}"]

    assert run_reward_train(bart_reward, str(data), output_directory, *argv) == 0
    config = json.loads((output_directory / "config.json").read_text())
    assert (config["objective_input"], len(config["id2label"])) == (["{title}\n{completion}"], 1)


@pytest.mark.parametrize(
    ("rows", "argv", "message"),
    [
        (PAIRS[:2], [], "leaves none to train on"),
        (PAIRS, ["--chosen-column", "choosen"], "Did you mean chosen?"),
        ([{"body": "a", "chosen": "b", "rejected": "c"}], [], "--source-column"),
        ([{"post": "a", "chosen": [{"role": "user"}], "rejected": "c"}], [], "as one string"),
        ([{"post": "a", "chosen": "b", "rejected": "b"}], [], "identical completions"),
        (PAIRS, ["--max-tokens", "4"], "even without its source"),
        (PAIRS, ["--learning-rate", "1e30"], "Lower --learning-rate"),
    ],
)
def test_invalid_input_is_reported_and_saves_no_model(
    bert_base, tmp_path, capsys, rows, argv, message
):
    data = write_rows(tmp_path / "pairs.jsonl", rows)

    assert run_reward_train(bert_base, data, tmp_path / "out", *argv) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("out/*"))


def test_non_empty_output_directory_is_not_modified(bert_base, tmp_path, capsys):
    assert run_reward_train(bert_base, write_rows(tmp_path / "pairs.jsonl", PAIRS), tmp_path) == 2
    assert "is not empty" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["pairs.jsonl"]
