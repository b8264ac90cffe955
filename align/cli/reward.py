"""`align reward train` and `align reward audit`."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from align.cli.options import (
    add_command,
    add_number_argument,
    add_schedule_arguments,
    disable_library_logging,
    get_single_device,
)
from align.cli.read_options import add_read_arguments, parse_read_options
from align.config.schema import Config
from align.data.labelled import DEFAULT_SOURCE_COLUMNS, ColumnOverrides, load_labelled_dataset
from align.data.skipped_rows import format_skipped_rows
from align.errors import UserError, format_suggestion
from align.recipe import load_config
from reward_models.labels import split_by_source
from reward_models.specs import ClassifierSpec, ObjectiveSpec
lazy from align.evaluation.reward_audit import audit_datasets
lazy from align.training.reward_model import train_reward_model
lazy from align.training.trl_utils import TrainingSchedule
lazy from reward_models.audit import audit_objectives, format_audit_table
lazy from reward_models.manager import RewardManager


def register_command(commands: Any) -> None:
    parser = add_command(commands, "reward", "train a reward model, or audit objectives")
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    _register_train(actions)
    _register_audit(actions)


def _register_train(actions: Any) -> None:
    parser = add_command(actions, "train", "train a reward model on preference pairs")
    add = parser.add_argument
    add("--model", required=True, help="the initial encoder or decoder: a Hub id or a directory")
    add("--data", metavar="FILE", required=True, help="preference pairs: a file or a Hub id")
    add("--to", metavar="DIR", type=Path, required=True, help="a new or empty output directory")
    _add_column_arguments(parser)
    add_number_argument(parser, "--heldout", 0.2, "the fraction of sources to hold out")
    add_number_argument(parser, "--max-tokens", 1024, "the input limit, at most the model's")
    add_schedule_arguments(parser, learning_rate=2e-5)
    add("--seed", metavar="N", type=int, default=0, help="for the head and data order (default 0)")
    add("--input", metavar="TEMPLATE", nargs="+", help="a classifier objective's input templates")
    add("--trust-remote-code", action="store_true", help="run the model's custom Python code")
    parser.set_defaults(run=run_train)


def _register_audit(actions: Any) -> None:
    summary = "measure how well objectives agree with preference pairs or faithfulness labels"
    parser = add_command(actions, "audit", summary, overrides=True)
    add = parser.add_argument
    add("config", metavar="CONFIG", help="a YAML file, a recipe, or a classifier's directory")
    add("--data", metavar="FILE", nargs="+", required=True, help="labels: files or Hub ids")
    add("--objective", metavar="NAME", help="audit only this objective")
    add("--json", action="store_true", help="print one JSON object for each file")
    _add_column_arguments(parser)
    add("--summary-column", metavar="NAME", help="the labelled completion (default summary)")
    add("--label-column", metavar="NAME", help="true if it is faithful (default faithful)")
    parser.set_defaults(run=run_audit)


def _add_column_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    defaults = ", ".join(DEFAULT_SOURCE_COLUMNS)
    add("--split", default="train", help="the split of a data set (default train)")
    add("--source-column", metavar="NAME", help=f"the source (default: the first of {defaults})")
    add("--chosen-column", metavar="NAME", help="the preferred completion (default chosen)")
    add("--rejected-column", metavar="NAME", help="the other completion (default rejected)")
    add_read_arguments(parser, accepts_hub_ids=True)


def run_train(arguments: argparse.Namespace) -> None:
    if len(arguments.input or ()) > 2:
        raise UserError("--input takes one template, or two for a text pair. Quote each.")
    if not 0 <= arguments.seed < 2**32:
        raise UserError(f"--seed {arguments.seed} is out of range. Use 0 to {2**32 - 1}.")
    disable_library_logging()
    # An explicit chosen column restricts the file format to pairs.
    columns = ColumnOverrides(
        arguments.source_column, arguments.chosen_column or "chosen", arguments.rejected_column
    )
    read_options = parse_read_options(arguments)
    dataset = load_labelled_dataset(arguments.data, arguments.split, columns, options=read_options)
    train_pairs, heldout_pairs = split_by_source(dataset.examples, arguments.heldout)
    print(f"{len(train_pairs)} training and {len(heldout_pairs)} held-out pairs")
    print(format_skipped_rows(dataset.skipped_rows))

    options: dict[str, Any] = {"trust_remote_code": True} if arguments.trust_remote_code else {}
    templates: Any = arguments.input and [text.replace("\\n", "\n") for text in arguments.input]
    spec = ClassifierSpec(
        model=arguments.model, input=templates, max_tokens=arguments.max_tokens, **options
    )
    schedule = TrainingSchedule(
        arguments.epochs, arguments.learning_rate, arguments.batch_size, arguments.seed
    )
    output_directory = arguments.to.resolve()
    device = get_single_device()
    train_reward_model(spec, train_pairs, schedule, device, output_directory)

    objective: dict[str, Any] = {"type": "classifier", "model": str(output_directory), **options}
    print(f"Use it as an objective: {json.dumps(objective, ensure_ascii=False)}")
    reward_manager = RewardManager({output_directory.name: ClassifierSpec(**objective)}, device)
    print(format_audit_table(audit_objectives(reward_manager, heldout_pairs, "Held out")))


def run_audit(arguments: argparse.Namespace) -> None:
    config, specs = _select_objectives(arguments)
    disable_library_logging()
    columns = ColumnOverrides(
        source=arguments.source_column,
        chosen=arguments.chosen_column,
        rejected=arguments.rejected_column,
        summary=arguments.summary_column,
        label=arguments.label_column,
    )
    data_config = config.data if config else None
    read_options = parse_read_options(arguments)
    datasets = [
        load_labelled_dataset(name, arguments.split, columns, data_config, read_options)
        for name in arguments.data
    ]
    for dataset in datasets:
        if dataset.skipped_rows:
            print(f"{dataset.name}: {format_skipped_rows(dataset.skipped_rows)}", file=sys.stderr)
    device = get_single_device(config.runtime.threads if config else None)
    for result in audit_datasets(datasets, specs, config, device):
        print(json.dumps(result.model_dump()) if arguments.json else format_audit_table(result))


def _select_objectives(
    arguments: argparse.Namespace,
) -> tuple[Config | None, dict[str, ObjectiveSpec]]:
    """Resolve CONFIG and --objective. A classifier's directory has no config."""
    path = Path(arguments.config).resolve()
    config = None
    if not (path / "config.json").is_file():
        config = load_config(arguments.config, arguments.overrides)
    elif arguments.overrides:
        key = next(iter(arguments.overrides))
        raise UserError(f"unknown flag --{key}. Overrides need a config, not a model directory.")
    specs: dict[str, ObjectiveSpec] = (
        config.objectives if config else {path.name: ClassifierSpec(model=str(path))}
    )
    if (name := arguments.objective) is None:
        return config, specs
    if name not in specs:
        raise UserError(
            f"--objective {name} is not in {arguments.config}. {format_suggestion(name, specs)}"
        )
    return config, {name: specs[name]}
