"""`align export RUN --to DIR (--preference NAME=W,... | --position T | --slot N) [--merge]`."""

import argparse
from pathlib import Path
from typing import Any

from align.cli.options import (
    add_command,
    add_device_argument,
    add_number_argument,
    add_point_arguments,
    add_run_argument,
    disable_library_logging,
    parse_point,
)
from align.cli.read_options import add_read_arguments, parse_read_options
from align.exporter.options import DEFAULT_MAX_KL, DEFAULT_MAX_STEPS
lazy from align.api.adapters import export
lazy from align.exporter.model_card import (
    describe_conversion,
    describe_quantization,
    describe_verification,
)
lazy from align.utils.formatting import format_number


def register_command(commands: Any) -> None:
    parser = add_command(commands, "export", "write the PEFT adapter for any point of a front")
    add_run_argument(parser)
    parser.add_argument("--to", metavar="DIR", type=Path, required=True, help="a new directory")
    add_point_arguments(parser)
    add = parser.add_argument
    add(
        "--scope",
        choices=("all", "response"),
        help="all converts a response-scope run to an ordinary LoRA; by default the run's",
    )
    add("--merge", action="store_true", help="write a whole float32 model; implies --scope all")
    add("--eval", metavar="NAME", help="report the scores of an `eval --data`")
    add("--push-to-hub", metavar="REPO_ID", help="also upload it, to a private repository")
    add("--public", action="store_true", help="upload to a public repository")
    group: Any = parser.add_argument_group("converting a response-scope run")
    group.add_argument(
        "--data", metavar="FILE", type=Path, help="prompts to distill on; by default the run's"
    )
    add_number_argument(
        group, "--max-kl", DEFAULT_MAX_KL, "held-out nats per completion from the original"
    )
    add_number_argument(group, "--max-steps", DEFAULT_MAX_STEPS, "optimizer steps")
    add_device_argument(group)
    add_read_arguments(parser)
    parser.set_defaults(run=run_command)


def run_command(arguments: argparse.Namespace) -> None:
    point = parse_point(arguments)
    disable_library_logging()
    names = "scope", "merge", "push_to_hub", "public", "data", "max_kl", "max_steps", "device"
    record = export(
        arguments.run_directory,
        arguments.to,
        **point,
        **{name: getattr(arguments, name) for name in names},
        eval_name=arguments.eval,
        read_options=parse_read_options(arguments),
    )
    description = "a merged model" if arguments.merge else f"an adapter of rank {record.rank}"
    print(f"Wrote {description} for {record.format_preference()} to {arguments.to}")
    if record.conversion:
        print(describe_conversion(record.conversion))
        if measured := record.conversion.measured:
            scores = (f"{name} {format_number(score)}" for name, score in measured.scores.items())
            print(f"It scores {', '.join(scores)}.")
    print(f"{describe_verification(record)} README.md shows its use.")
    print(f"Scores{' of the original' * bool(record.conversion)}: {record.scores_origin}")
    for finding in record.findings:
        print(f"! {finding}")
    if record.quantization:
        print(describe_quantization(record))
    if record.scope == "response":
        print(
            "It is an activated LoRA: load it with PEFT. vLLM and SGLang cannot serve it, so for "
            "them export with --scope all."
        )
