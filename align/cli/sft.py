"""`align sft CONFIG [--to DIR] [--section.key VALUE ...]`."""

import argparse
import shlex
from pathlib import Path
from typing import Any

from align.cli.options import (
    add_command,
    add_config_argument,
    add_schedule_arguments,
    disable_library_logging,
    get_single_device,
)
from align.recipe import load_config
lazy from align.training.sft import train_sft
lazy from align.training.trl_utils import TrainingSchedule


def register_command(commands: Any) -> None:
    parser = add_command(
        commands,
        "sft",
        "fine-tune an adapter on target completions, to initialize a front",
        overrides=True,
        epilog="Any setting of `align train` can follow, as --section.key VALUE.",
    )
    add_config_argument(parser)
    parser.add_argument("--to", metavar="DIR", type=Path, help="default: OUTPUT_DIR/sft")
    add_schedule_arguments(parser, learning_rate=2e-4)
    parser.set_defaults(run=run_command)


def run_command(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides)
    output_directory = (arguments.to or config.output_dir / "sft").resolve()
    disable_library_logging()

    schedule = TrainingSchedule(
        arguments.epochs, arguments.learning_rate, arguments.batch_size, config.seed
    )
    train_sft(config, schedule, get_single_device(config.runtime.threads), output_directory)
    print(f"Saved an adapter for {config.model.name}. Initialize a front from it with:")
    scope_flag = "" if config.lora.scope == "all" else " --lora.scope all"
    print(f"  --model.adapter {shlex.quote(str(output_directory))}{scope_flag}")
