"""Supervised fine-tuning of an adapter on target completions, to initialize PPO."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path

import peft
import pyarrow
import torch
from datasets import Dataset
from transformers import set_seed
from trl import SFTConfig, SFTTrainer

from align.config.schema import Config
from align.data.arrow_file import ArrowFile
from align.data.chat import REASONING_END, REASONING_START
from align.data.columns import normalize_column_names
from align.data.conversations import get_target_text
from align.data.hashes import format_hashes
from align.data.prompts import PromptEncoder, describe_dropped_turns
from align.data.skipped_rows import format_skipped_rows
from align.data.splits import load_splits
from align.data.table import BATCH_ROW_COUNT, Row
from align.errors import UserError
from align.models.adapted import find_adapted_layers
from align.models.loader import get_context_length, get_max_prompt_length, load_base_model
from align.run.directory import RunDirectory
from align.training.trl_utils import (
    TrainingSchedule,
    create_output_directory,
    make_trainer_config,
    replace_printer_callback,
    run_trainer,
)
from align.utils.files import write_text
from align.utils.loading import resolve_dtype
from align.utils.progress import track_progress

IGNORE_INDEX = -100  # the label of a token that the loss ignores

TokenizedExample = dict[str, list[int]]
EXAMPLE_SCHEMA = pyarrow.schema(
    dict.fromkeys(["input_ids", "labels"], pyarrow.list_(pyarrow.int32()))
)


def train_sft(
    config: Config, schedule: TrainingSchedule, device: torch.device, output_directory: Path
) -> None:
    column = config.data.reference_column
    if column is None:
        raise UserError("align sft needs targets. Set data.reference_column to their column.")
    create_output_directory(output_directory)
    splits = load_splits(config.data)
    print(format_skipped_rows(splits.skipped_rows))
    # The output becomes model.adapter, so it must be trained on the base model alone.
    base = load_base_model(config.model.model_copy(update={"adapter": None}), resolve_dtype(device))
    max_length = get_context_length(base.model.config)
    prompt_encoder = PromptEncoder(base.tokenizer, config.data, get_max_prompt_length(base, config))
    train_rows = normalize_column_names(splits.train, [column], config.data.train)
    train, target_lengths = _store_examples(
        tokenize_examples(prompt_encoder, train_rows, column, max_length)
    )
    heldout_rows = normalize_column_names(splits.heldout, [column], config.data.train)
    heldout, _ = _store_examples(
        tokenize_examples(prompt_encoder, heldout_rows, column, max_length)
    )
    if not train:
        raise UserError(
            f"no training row has a {column} that fits the model. Check data.reference_column."
        )
    _print_dataset_info(target_lengths, len(splits.train), config.ppo.max_new_tokens)

    set_seed(schedule.seed)  # initializes the adapter
    lora_config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        revision=base.revision,
        r=config.lora.rank,
        lora_alpha=config.lora.alpha,  # type: ignore[arg-type]
        # Not all-linear: it includes experts and a vision tower, which model.adapter refuses.
        target_modules=find_adapted_layers(base.model.to(device)),
    )
    trainer = SFTTrainer(
        base.model,
        make_trainer_config(
            SFTConfig,
            base.model,
            schedule,
            device,
            output_directory,
            config.runtime.activation_checkpointing,
        ),
        train_dataset=train,
        eval_dataset=heldout,
        processing_class=base.tokenizer,
        peft_config=lora_config,
    )
    replace_printer_callback(trainer)
    old_loss = trainer.evaluate()["eval_loss"] if heldout else None
    run_trainer(trainer, output_directory)
    # A run that starts from this adapter must not count these sources as held out.
    hashes = format_hashes(splits.trained_hashes)
    write_text(RunDirectory(output_directory).trained_sources_path, hashes)
    if heldout:
        new_loss = trainer.evaluate()["eval_loss"]
        print(f"Loss on {len(heldout)} held-out targets: {old_loss:.3f} -> {new_loss:.3f}")


def tokenize_examples(
    prompt_encoder: PromptEncoder, rows: Sequence[Row], column: str, max_length: int
) -> Iterator[TokenizedExample]:
    """Append the target and its end of turn to PPO's prompt ids. Only those tokens have labels.

    Rows with no target, or with more than `max_length` tokens in total, are skipped.
    """
    tokenizer = prompt_encoder.tokenizer
    renderer = prompt_encoder.renderer
    end_of_turn_id = renderer.end_of_turn_id if renderer else None
    dropped_turn_counts = []
    for prompt in prompt_encoder.iterate_prompts(track_progress(rows, "Tokenizing examples")):
        dropped_turn_counts.append(prompt.dropped_turn_count)
        if not isinstance(target := prompt.row[column], str | list | None):
            raise UserError(f"data.reference_column={column} must be text, not {target!r:.60}.")
        if not (text := _format_target(prompt_encoder, get_target_text(prompt.row, column))):
            continue
        needs_space = not prompt_encoder.config.chat and not prompt.text[-1:].isspace()
        target_ids = tokenizer.encode(f" {text}" if needs_space else text, add_special_tokens=False)
        target_ids.append(tokenizer.eos_token_id if end_of_turn_id is None else end_of_turn_id)
        if len(input_ids := prompt.token_ids_T.tolist() + target_ids) <= max_length:
            labels = [IGNORE_INDEX] * len(prompt.token_ids_T) + target_ids
            yield {"input_ids": input_ids, "labels": labels}
    for line in describe_dropped_turns(dropped_turn_counts):
        print(line)


def _store_examples(examples: Iterable[TokenizedExample]) -> tuple[Dataset | None, list[int]]:
    """Return a memory-mapped data set, or None without examples, and each target's token count."""
    file = ArrowFile()
    lengths = []
    for batch in batched(examples, BATCH_ROW_COUNT):  # noqa: B911
        file.append_batch(pyarrow.RecordBatch.from_pylist(list(batch), EXAMPLE_SCHEMA))
        lengths += [len(item["labels"]) - item["labels"].count(IGNORE_INDEX) for item in batch]
    return Dataset(file.read_table(), fingerprint="unused") if lengths else None, lengths


def _format_target(prompt_encoder: PromptEncoder, target: str) -> str:
    """Escape a target. With thinking on, it follows a reasoning block, which may be empty."""
    renderer = prompt_encoder.renderer
    escape = prompt_encoder.escape
    if not (renderer and target.strip()):
        return escape(target).strip()
    has_block = renderer.strips_reasoning() and REASONING_END in target
    if not (renderer.requests_reasoning or has_block):
        return escape(target).strip()
    reasoning, _, answer = target.rpartition(REASONING_END)
    reasoning = reasoning.strip().removeprefix(REASONING_START).strip()
    start = "" if renderer.opens_reasoning else f"{REASONING_START}\n"
    return f"{start}{escape(reasoning)}\n{REASONING_END}\n\n{escape(answer).strip()}"


def _print_dataset_info(lengths: Sequence[int], row_count: int, max_new_tokens: int) -> None:
    print(f"Training on {len(lengths)} targets; {row_count - len(lengths)} missing or too long")
    if long_count := sum(length > max_new_tokens for length in lengths):
        print(
            f"{long_count} targets exceed ppo.max_new_tokens={max_new_tokens}. Raise it, or "
            "PPO will truncate completions of that length."
        )
