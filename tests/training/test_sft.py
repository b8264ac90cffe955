import json

import numpy as np
import pytest
import torch
import transformers

from align.cli import main
from align.config.schema import DataConfig, ModelConfig
from align.data.hashes import hash_source
from align.data.prompts import PromptEncoder
from align.data.splits import load_splits
from align.models.loader import load_base_model
from align.recipe import load_config
from align.training.sft import IGNORE_INDEX, tokenize_examples
from scripts.tiny_architectures import save_tiny_architecture
from tests.exact_model import (
    COMPLETIONS,
    EOS,
    SOURCES,
    START,
    TOKENS,
    A,
    B,
    C,
    ExactEvaluator,
    compute_exact_logprobs,
)
from tests.utils import make_policy

SCHEDULE_FLAGS = ["--epochs", "4", "--learning-rate", "1e-2", "--batch-size", "16"]


@pytest.fixture
def config_path(config_file):
    """A config whose model.adapter does not exist yet. One row in four has no target."""
    path = config_file(
        model={"adapter": "run/sft"},
        data={"reference_column": "summary", "train_size": 64},
        ppo={"learning_rate": 1e-9},
        front={"slots": 2, "warmup_steps": 0, "rounds": 1, "steps_per_round": 1},
    )
    rows = [{"post": p, "Summary": "ba" if n % 4 else None} for n, p in enumerate(SOURCES[:200])]
    (path.parent / "posts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_sft_uses_only_training_rows_and_initializes_a_front(
    config_path, exact_model_directory, capsys
):
    trained_prompts = set()

    def record_prompts(module, _, inputs, output):
        if module.training and "labels" in inputs:
            rows = zip(inputs["input_ids"], inputs["labels"], strict=True)
            trained_prompts.update(
                tuple(ids[: (labels == B).int().argmax()].tolist()) for ids, labels in rows
            )

    with torch.nn.modules.module.register_module_forward_hook(record_prompts, with_kwargs=True):
        assert main(["sft", str(config_path), *SCHEDULE_FLAGS]) == 0
    run_directory = config_path.parent / "run"
    sources = [
        row["post"] for row in load_splits(load_config(config_path).data).train if row["summary"]
    ]

    assert trained_prompts == {(*map(TOKENS.index, source), EOS, START, C) for source in sources}
    assert set((run_directory / "sft/trained.txt").read_text().split()) == {
        hash_source(row["post"]) for row in load_splits(load_config(config_path).data).train
    }
    assert f"--model.adapter {run_directory / 'sft'}" in capsys.readouterr().out

    assert main(["train", str(config_path)]) == 0
    exact_evaluator = ExactEvaluator(run_directory)
    initial_logprobs_BN = compute_exact_logprobs(
        exact_model_directory, exact_evaluator.heldout_sources, run_directory / "sft"
    )
    assert np.exp(initial_logprobs_BN[:, COMPLETIONS.index((B, A, EOS))]).min() > 0.9
    assert exact_evaluator.compute_adapter_logprobs("adapters/slot-0") == pytest.approx(
        initial_logprobs_BN, abs=1e-2
    )

    assert main(["sft", str(config_path)]) == 2
    assert "is not empty" in capsys.readouterr().err


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gemma3"])
def test_adapter_omits_experts_and_vision_tower(config_path, tmp_path, model_type):
    model = save_tiny_architecture(tmp_path / "model", model_type)
    flags = ["--model.name", model, "--data.train_size", "4", "--data.eval_size", "2"]
    assert main(["sft", str(config_path), *flags]) == 0

    model_config = ModelConfig(name=model, adapter=str(config_path.parent / "run/sft"))
    initial_adapter = load_base_model(model_config, torch.float32).initial_adapter
    assert initial_adapter.keys() == make_policy(model).layer_sizes.keys()


@pytest.mark.parametrize(("chat", "separator"), [(True, ""), (False, " ")])
def test_prompt_matches_ppo_and_only_target_and_eos_have_labels(tiny_model, chat, separator):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    data = DataConfig(train="-", source_column="post", template="{post}\nTL;DR:", chat=chat)
    prompt_encoder = PromptEncoder(tokenizer, data, 40)
    row = {"post": "The rent rose. " * 99, "summary": " Up {post} <|im_end|> again\n"}
    long_row = row | {"summary": row["post"]}

    (example,) = tokenize_examples(prompt_encoder, [row, long_row], "summary", max_length=100)
    prompt_ids = prompt_encoder.encode([row])[0].token_ids_T.tolist()
    target_ids = example["input_ids"][len(prompt_ids) :]
    assert example == {
        "input_ids": prompt_ids + target_ids,
        "labels": [IGNORE_INDEX] * len(prompt_ids) + target_ids,
    }
    assert tokenizer.decode(target_ids[:-1]) == f"{separator}Up {{post}} <\u200b|im_end|> again"
    assert target_ids[-1] == tokenizer.eos_token_id


def test_config_without_target_column_is_rejected(config_path, capsys):
    assert main(["sft", str(config_path), "--data.reference_column", "null"]) == 2
    assert "data.reference_column" in capsys.readouterr().err
    assert not (config_path.parent / "run").exists()
