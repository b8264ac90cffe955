"""`align check CONFIG [--gpu-memory GIB] [--section.key VALUE ...]`."""

import argparse
from typing import Any

from align.cli.options import add_command, add_config_argument, disable_library_logging
from align.errors import UserError
from align.recipe import load_config
lazy from align.training.dry_run import check_config


def register_command(commands: Any) -> None:
    summary = "check the data and the rewards, and estimate time and memory, before training"
    usage = "align check CONFIG [--gpu-memory GIB] [--section.key VALUE ...]"
    parser = add_command(commands, "check", summary, overrides=True, usage=usage)
    add_config_argument(parser)
    parser.add_argument(
        "--gpu-memory",
        metavar="GIB",
        type=float,
        help="only estimate whether the run fits a GPU of this size, without loading weights",
    )
    parser.set_defaults(run=run_check)


def run_check(arguments: argparse.Namespace) -> None:
    if arguments.gpu_memory is not None and not arguments.gpu_memory > 0:
        raise UserError(f"--gpu-memory {arguments.gpu_memory} must be a positive number of GiB.")
    config = load_config(arguments.config, arguments.overrides)
    disable_library_logging()
    check_config(config, arguments.gpu_memory)
