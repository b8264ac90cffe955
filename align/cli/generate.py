"""`align generate RUN --input FILE --output FILE (--preference ... | --position T | --slot N)`."""

import argparse
from pathlib import Path
from typing import Any

from align.cli.options import (
    add_command,
    add_device_argument,
    add_point_arguments,
    add_run_argument,
    disable_library_logging,
    parse_point,
)
from align.cli.read_options import add_read_arguments, parse_read_options
lazy from align.run.trained_front import TrainedFront
lazy from align.serving.batch_inference import generate_file


def register_command(commands: Any) -> None:
    summary = "generate a completion for each row of a file at one preference; rerun to resume"
    parser = add_command(commands, "generate", summary)
    add_run_argument(parser)
    parser.add_argument("--input", metavar="FILE", type=Path, required=True, help="the examples")
    parser.add_argument(
        "--output", metavar="FILE", type=Path, required=True, help="JSONL, CSV or TSV"
    )
    add_point_arguments(parser)
    add_device_argument(parser)
    add_read_arguments(parser)
    sampling = parser.add_argument_group("sampling, by default as in the run's evaluation")
    sampling.add_argument("--temperature", metavar="T", type=float, help="0 is greedy")
    sampling.add_argument("--max-new-tokens", metavar="N", type=int)
    sampling.add_argument("--seed", metavar="N", type=int)
    parser.set_defaults(run=run_command)


def run_command(arguments: argparse.Namespace) -> None:
    settings = parse_point(arguments)
    settings |= {key: getattr(arguments, key) for key in ("temperature", "max_new_tokens", "seed")}
    disable_library_logging()

    counts = generate_file(
        TrainedFront(arguments.run_directory),
        arguments.input,
        arguments.output,
        arguments.device,
        parse_read_options(arguments),
        **settings,
    )
    print(f"{arguments.output} has all {counts.total} non-empty rows.")
    if counts.without_source:
        print(f"{counts.without_source} have no source text, and so no completion.")
    if counts.truncated:
        print(f"{counts.truncated} prompts were truncated to fit the prompt, as in training.")
