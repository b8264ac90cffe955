"""The `align` command. Each subcommand is a module in `COMMANDS`, and imports torch lazily."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence

from align.cli import check, evaluate, export, generate, reward, select, serve, sft, train
from align.cli.options import parse_overrides
from align.errors import UserError
from align.utils.malloc import disable_malloc_trimming

COMMANDS = [check, train, evaluate, select, export, generate, serve, reward, sft]
# With libgomp's default of 300,000, a waiting thread spins through the time slice that the thread
# it waits for needs, whenever another process shares the cores.
OPENMP_SPIN_COUNT = 3000


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="align", description="Train the whole trade-off between a language model's rewards."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        command.register_command(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if "OMP_WAIT_POLICY" not in os.environ:  # libgomp reads both when torch is imported
        os.environ.setdefault("GOMP_SPINCOUNT", str(OPENMP_SPIN_COUNT))
    parser = make_parser()
    arguments, extra_arguments = parser.parse_known_args(argv)
    if extra_arguments and arguments.overrides is None:
        parser.error(f"unrecognized arguments: {' '.join(extra_arguments)}")

    def run_subcommand() -> None:
        arguments.overrides = parse_overrides(extra_arguments)
        disable_malloc_trimming()
        arguments.run(arguments)

    return run_with_exit_status(run_subcommand)


def run_with_exit_status(command: Callable[[], object]) -> int:
    """Run a command. A UserError, OSError or interrupt prints one message and no traceback."""
    try:
        command()
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Interrupted.", file=sys.stderr)
        return getattr(interrupt, "status", 130)
    return 0
