"""Arguments and parsers that several subcommands share."""

import argparse
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

lazy import datasets
lazy import torch
lazy import transformers

from align.config.parser import normalize_key
from align.errors import UserError
from align.recipe import list_recipes
lazy from align.utils.distributed import DistributedContext

UNTYPED_SETTINGS = ("data.chat_template_kwargs.", "evaluation.metric_arguments.")


def add_command(
    commands: Any, name: str, summary: str, overrides: bool = False, **kwargs: Any
) -> argparse.ArgumentParser:
    """With `overrides`, unrecognized flags are parsed as config overrides."""
    kwargs.setdefault("description", f"{summary[0].upper()}{summary[1:]}.")
    parser = commands.add_parser(name, help=summary, allow_abbrev=False, **kwargs)
    parser.set_defaults(overrides={} if overrides else None)
    return parser


def add_config_argument(parser: argparse.ArgumentParser) -> None:
    recipes = ", ".join(list_recipes())
    parser.add_argument("config", metavar="CONFIG", help=f"a YAML file, or one of: {recipes}")


def add_run_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run_directory", metavar="RUN", type=Path, help="a run directory, finished or not"
    )


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", help="cpu, cuda or cuda:N; by default a GPU if one is available"
    )


def add_point_arguments(parser: argparse.ArgumentParser, is_extra_point: bool = False) -> None:
    """With `is_extra_point`, the point is optional, and in addition to the slots."""
    group = parser.add_mutually_exclusive_group(required=not is_extra_point)
    group.add_argument("--preference", metavar="NAME=W,...", help="weights by objective")
    group.add_argument("--position", metavar="T", type=float, help="from 0 to 1 along the front")
    if not is_extra_point:
        group.add_argument("--slot", metavar="N", type=int, help="the index of an evaluated point")


def add_schedule_arguments(parser: argparse.ArgumentParser, learning_rate: float) -> None:
    add_number_argument(parser, "--epochs", 1.0, "passes over the data")
    add_number_argument(
        parser, "--learning-rate", learning_rate, "the initial rate, which decays to 0"
    )
    add_number_argument(parser, "--batch-size", 8, "examples per optimizer step")


def add_number_argument(
    parser: argparse.ArgumentParser, flag: str, default: float, description: str
) -> None:
    # argparse prints this function's name in its error message.
    def positive_number(text: str) -> float:
        if not 0 < (value := type(default)(text)) < math.inf:
            raise ValueError
        return value

    help_text = f"{description} (default {default:g})"
    parser.add_argument(flag, metavar="N", type=positive_number, default=default, help=help_text)


def get_single_device(threads: int | None = None) -> torch.device:
    return DistributedContext.require_single_process(threads).device


def parse_point(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments of `TrainedFront.resolve_preference`."""
    text = arguments.preference
    weights = None if text is None else parse_numbers("--preference", text)
    point = {"preference": weights, "position": arguments.position}
    return point | ({"slot": arguments.slot} if "slot" in arguments else {})


def parse_numbers(flag: str, text: str) -> dict[str, float]:
    try:
        pairs = [(n.strip(), float(w)) for n, w in (pair.split("=") for pair in text.split(","))]
    except ValueError as error:
        raise UserError(
            f"cannot parse {flag} {text}. Write it like quality=0.3,faithfulness=0.7."
        ) from error
    if len(dict(pairs)) < len(pairs):
        raise UserError(f"{flag} {text} repeats an objective. Specify one value for each.")
    return dict(pairs)


def parse_overrides(argv: Sequence[str]) -> dict[str, Any]:
    """Parse `--key VALUE` and `--key=VALUE`. Lists, mappings and null are written as JSON."""
    overrides = {}
    remaining = iter(argv)
    for flag in remaining:
        key, equals, text = flag.removeprefix("--").partition("=")
        value = text if equals else next(remaining, None)
        if not flag.startswith("--") or value is None:
            raise UserError(f"expected --section.key VALUE, as in --front.slots 4, but got {flag}.")
        key = normalize_key(key)
        parsed_value = _parse_value(value, has_type=not key.startswith(UNTYPED_SETTINGS))
        if parsed_value == value and key.endswith((".stop", ".template", ".input")):
            parsed_value = value.replace("\\n", "\n")  # a shell does not expand the escape
        overrides[key] = parsed_value
    return overrides


def _parse_value(text: str, has_type: bool) -> Any:
    """With `has_type`, numbers and booleans stay strings, which pydantic converts to that type."""
    try:
        value = json.loads(text)
    except ValueError:
        return text
    return text if has_type and isinstance(value, int | float) else value


def disable_library_logging() -> None:
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # the loaders check for missing weights themselves
