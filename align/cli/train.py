"""`align train CONFIG [--section.key VALUE ...]`."""

import argparse
import json
from typing import Any

from align.api.training import train
from align.cli.options import add_command, add_config_argument, disable_library_logging
from align.config.parser import iterate_config_fields
from align.recipe import load_config


def register_command(commands: Any) -> None:
    parser = add_command(
        commands,
        "train",
        "train a front, or resume one",
        overrides=True,
        usage="align train CONFIG [--section.key VALUE ...]",
        description="Train a front. Run the same command again to resume.",
        epilog=_format_settings_help(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_config_argument(parser)
    parser.set_defaults(run=run_train)


def run_train(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides)
    disable_library_logging()
    train(config)


def _format_settings_help() -> str:
    lines = ["settings (lists and null are written as JSON):"]
    for key, field in iterate_config_fields():
        default = field.get_default(call_default_factory=True)
        default_text = "required" if field.is_required() else f"default {json.dumps(default)}"
        lines += [f"  --{key} ({default_text})", f"      {field.description}"]
    return "\n".join(lines)
