"""Runs a TRL trainer on one device, without telemetry, into an empty output directory."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import constants
from transformers import PrinterCallback, TrainerCallback

from align.errors import UserError
from align.utils.files import require_empty_directory
from align.utils.loading import resolve_dtype

# Activation checkpointing takes a third more time, and only a larger model needs the memory.
ACTIVATION_CHECKPOINTING_MIN_PARAMETERS = 100_000_000


class TrainingSchedule(NamedTuple):
    epochs: float
    learning_rate: float
    batch_size: int
    seed: int


class ProgressCallback(TrainerCallback):
    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (loss := kwargs["logs"].get("loss")) is not None:
            print(f"step {state.global_step}/{state.max_steps}  loss {loss:.3f}", flush=True)


def create_output_directory(output_directory: Path) -> None:
    require_empty_directory(output_directory)
    output_directory.mkdir(parents=True, exist_ok=True)


def make_trainer_config(
    config_class: Any,
    model: Any,
    schedule: TrainingSchedule,
    device: torch.device,
    output_directory: Path,
    is_checkpointed: bool | None = None,
) -> Any:
    """Return the TRL config for examples that are already tokenized and truncated."""
    constants.HF_HUB_DISABLE_TELEMETRY = True  # the environment variable is read only on import
    is_gpu = device.type == "cuda"
    if is_checkpointed is None:
        is_checkpointed = model.num_parameters() > ACTIVATION_CHECKPOINTING_MIN_PARAMETERS
    trainer_config = config_class(
        output_dir=str(output_directory),
        num_train_epochs=schedule.epochs,
        learning_rate=schedule.learning_rate,
        per_device_train_batch_size=schedule.batch_size,
        per_device_eval_batch_size=schedule.batch_size,
        seed=schedule.seed,
        max_length=None,  # with a limit, TRL drops long pairs and truncates targets
        pad_to_multiple_of="auto" if is_gpu else None,
        use_cpu=device.type == "cpu",
        bf16=resolve_dtype(device) == torch.bfloat16,
        dataloader_pin_memory=is_gpu,
        report_to="none",
        save_strategy="no",
        logging_steps=0.1,
        disable_tqdm=True,
        activation_checkpointing=is_checkpointed and model.supports_gradient_checkpointing,
    )
    trainer_config._n_gpu = min(
        trainer_config.n_gpu, 1
    )  # TRL raises an error if several are visible
    return trainer_config


def replace_printer_callback(trainer: Any) -> Any:
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(ProgressCallback)
    return trainer


def run_trainer(trainer: Any, output_directory: Path) -> None:
    trainer.train()
    if not all(weight.isfinite().all() for weight in trainer.model.parameters()):
        raise UserError("the trained weights contain NaN or inf. Lower --learning-rate.")
    create_output_directory(output_directory)  # another process may have written to it since
    trainer.model.save_pretrained(output_directory)
