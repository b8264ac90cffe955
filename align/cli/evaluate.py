"""`align eval RUN [--data FILE] [--preference NAME=W,... | --position T] [--against RUN ...]`."""

import argparse
import shlex
from pathlib import Path
from typing import Any

from align.cli.options import (
    add_command,
    add_point_arguments,
    add_run_argument,
    disable_library_logging,
    parse_point,
)
from align.cli.read_options import add_read_arguments, parse_read_options
lazy from align.api.evaluation import evaluate
lazy from align.utils.formatting import format_path_argument

EPILOG = """
With --preference or --position, that point is scored beside the slots, into RUN/evals/.
Settings follow as in `align train`, such as --evaluation.judges.nli.type entailment
--evaluation.judges.nli.model facebook/bart-large-mnli, or --evaluation.metrics bleu.
"""


def register_command(commands: Any) -> None:
    summary = (
        "score a run against the reference policy, the soup and other runs, and write the report"
    )
    parser = add_command(commands, "eval", summary, overrides=True, epilog=EPILOG)
    add_run_argument(parser)
    parser.add_argument(
        "--data", metavar="FILE", type=Path, help="examples to use instead of the held-out set"
    )
    add_point_arguments(parser, is_extra_point=True)
    parser.add_argument("--against", metavar="RUN", nargs="+", action="extend", default=[])
    add_read_arguments(parser)
    parser.set_defaults(run=run_command)


def run_command(arguments: argparse.Namespace) -> None:
    point = parse_point(arguments)
    disable_library_logging()
    evaluation = evaluate(
        arguments.run_directory,
        arguments.data,
        **point,
        against=arguments.against,
        overrides=arguments.overrides,
        read_options=parse_read_options(arguments),
    )
    if flags := [f"--{key}={getattr(arguments, key)}" for key in point if point[key] is not None]:
        flags += [f"--eval={evaluation.name}"] if arguments.data else []
        run = format_path_argument(evaluation.run_path)
        command = shlex.join(["align", "export", run, *flags, "--to", "DIR"])
        print(f"To export this point with these scores:\n  {command}")
    elif evaluation.name:
        run = f"{evaluation.run_path} as the run, and " if evaluation.summary.checkpoint else ""
        print(f"To select a point on these examples, pass {run}--eval {evaluation.name}")
