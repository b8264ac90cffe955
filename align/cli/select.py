"""`align select RUN --maximize NAME --at-least NAME=VALUE [--json]`."""

import argparse
import shlex
import sys
from typing import Any

from align.cli.options import add_command, add_run_argument, parse_numbers
lazy from align.api.selection import select
lazy from align.run.directory import RunDirectory
lazy from align.utils.files import to_json
lazy from align.utils.formatting import format_number, format_path_argument

EPILOG = """
A NAME is an objective, or one of kl, length, cut_off_rate, copy_rate and repetition. Values are in
raw units, and a slot must meet them with 95% confidence. If an objective has the name of such a
measure, constrain scores.NAME or measures.NAME. The scores are those of the latest report.
"""


def register_command(commands: Any) -> None:
    summary = "select the best measured point under constraints"
    parser = add_command(commands, "select", summary, epilog=EPILOG)
    add_run_argument(parser)
    parser.add_argument("--maximize", metavar="NAME", help="by default, the first of --order")
    for flag in ("--at-least", "--at-most"):
        parser.add_argument(flag, metavar="NAME=VALUE", nargs="+", action="extend", default=[])
    parser.add_argument("--order", metavar="NAME,NAME", help="objectives, the most important first")
    parser.add_argument(
        "--no-training-constraints", action="store_true", help="omit the config's constraints"
    )
    parser.add_argument("--eval", metavar="NAME", help="use the results of an `eval --data`")
    parser.add_argument("--json", action="store_true", help="print the point as in front.json")
    parser.set_defaults(run=run_command)


def run_command(arguments: argparse.Namespace) -> None:
    order = [name.strip() for name in arguments.order.split(",")] if arguments.order else []
    at_least, at_most = (
        parse_numbers(flag, ",".join(texts)) if texts else {}
        for flag, texts in (("--at-least", arguments.at_least), ("--at-most", arguments.at_most))
    )
    run = arguments.run_directory
    selected = select(
        run,
        arguments.maximize,
        at_least=at_least,
        at_most=at_most,
        order=order,
        eval_name=arguments.eval,
        use_training_constraints=not arguments.no_training_constraints,
    )
    if count := selected.skipped_count:
        print(f"Skipped {count} examples that are in the training set.", file=sys.stderr)
    for diagnostic in selected.diagnostics:
        print(f"! {diagnostic.text}", file=sys.stderr)
    point = selected.point
    rejections = [
        f"Passed over slot-{rejected.slot} ({selected.maximized} {format_number(rejected.mean)}): "
        f"{rejected.describe_reason()}."
        for rejected in selected.rejected
    ]
    if arguments.json:
        print(*rejections, selected.origin, sep="\n", file=sys.stderr)
        print(to_json(point.to_dict(), indent=1))
        return
    preference = ",".join(f"{name}={weight:.3g}" for name, weight in point.preference.items())
    print(f"{point.name} ({preference}) is the best point:")
    print(f"  {selected.maximized} {format_number(selected.mean)}")
    for constraint in selected.constraints:
        print(f"  {constraint.describe_slot(selected.slot)}")
    # The snapshot of a read-only run is outside it, and is deleted on exit.
    export_path = selected.run_path if selected.run_path.is_relative_to(run) else run
    command = ["align", "export", format_path_argument(export_path)]
    command += ["--slot", str(selected.slot)]
    command += ["--eval", arguments.eval] if arguments.eval else []
    selected_run = RunDirectory(selected.run_path)
    directory = format_path_argument(f"{selected_run.name}-slot-{selected.slot}")
    print(*rejections, selected.origin, "Export it with:", sep="\n")
    print(f"  {shlex.join([*command, '--to', directory])}")
    if selected_run.read_config().lora.scope == "response":
        print("That adapter is for PEFT only. For vLLM, SGLang or llama.cpp, convert it instead:")
        print(f"  {shlex.join([*command, '--scope', 'all', '--to', f'{directory}-lora'])}")
