"""Trains a reward model on preference pairs. The output directory is a `classifier` objective."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, set_seed
from trl import RewardConfig, RewardTrainer

from align.errors import UserError
from align.training.trl_utils import (
    TrainingSchedule,
    create_output_directory,
    make_trainer_config,
    replace_printer_callback,
    run_trainer,
)
from align.utils.loading import load_tokenizer
from reward_models.input_formatter import INPUT_CONFIG_KEY, RewardInputFormatter
from reward_models.labels import TRAINED_SOURCES_FILE, LabelledExample, get_reward_inputs
from reward_models.model_runner import get_max_length, load_model, wrap_load_errors
from reward_models.specs import ClassifierSpec

# Neither uses {prompt}, because the prompt template differs between runs.
ENCODER_INPUT = ("{source}", "{completion}")
DECODER_INPUT = ("{source}\n\nTL;DR: {completion}{eos_token}",)


def train_reward_model(
    spec: ClassifierSpec,
    pairs: Sequence[LabelledExample],
    schedule: TrainingSchedule,
    device: torch.device,
    output_directory: Path,
) -> None:
    create_output_directory(output_directory)
    set_seed(schedule.seed)  # initializes the new head
    model, tokenizer = _load_initial_model(spec)
    templates = spec.input or (ENCODER_INPUT if tokenizer.sep_token else DECODER_INPUT)
    max_tokens = get_max_length(model, tokenizer)
    max_tokens = min(spec.max_tokens or max_tokens, max_tokens)
    formatter = RewardInputFormatter(templates, tokenizer, max_tokens)
    encoding, truncated_count = formatter.encode_inputs(get_reward_inputs(pairs))
    input_ids = encoding["input_ids"]
    print(f"Truncated {truncated_count} of {len(input_ids)} inputs to {max_tokens} tokens")

    setattr(model.config, INPUT_CONFIG_KEY, templates)
    tokenizer.model_max_length = max_tokens
    trainer = RewardTrainer(
        model,
        make_trainer_config(RewardConfig, model, schedule, device, output_directory),
        train_dataset=Dataset.from_dict(
            {"chosen_ids": input_ids[0::2], "rejected_ids": input_ids[1::2]}
        ),
        processing_class=tokenizer,
    )
    run_trainer(replace_printer_callback(trainer), output_directory)
    tokenizer.save_pretrained(output_directory)
    source_hashes = sorted({pair.source_hash for pair in pairs})
    (output_directory / TRAINED_SOURCES_FILE).write_text("\n".join(source_hashes) + "\n")


def _load_initial_model(spec: ClassifierSpec) -> tuple[Any, Any]:
    with wrap_load_errors(spec.model):
        model, missing_keys = load_model(
            AutoModelForSequenceClassification,
            spec,
            dtype=torch.float32,
            num_labels=1,
            ignore_mismatched_sizes=True,  # a head with other labels is replaced
        )
        tokenizer = load_tokenizer(
            spec.model,
            revision=spec.revision,
            trust_remote_code=spec.trust_remote_code,
            # TRL's batches have no token_type_ids, so the saved tokenizer must return none.
            model_input_names=["input_ids", "attention_mask"],
        )
    for key in missing_keys:
        if key.startswith(f"{model.base_model_prefix}.") and ".pooler." not in key:
            raise UserError(f"--model {spec.model} has no weights for {key}. Use a complete model.")
    if not (tokenizer.pad_token or tokenizer.eos_token):
        raise UserError(f"{spec.model} has no pad or EOS token. Add one to its tokenizer.")
    return model, tokenizer
