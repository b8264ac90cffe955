"""Trains uniform weights, SURF as published, our SURF and the hyper-adapter from one recipe, on
equal budgets of completions, and writes one report with the soup. Run it again to resume.

    python scripts/compare.py CONFIG [--data FILE [--references COLUMN]] [--only METHOD ...]
                              [--seeds N ...] [--section.key VALUE ...]

With --seeds, it trains the methods for each seed. In place of the joint report, each run's own
held-out result is added to comparison.csv and comparison.svg as soon as the run finishes.
"""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from align.cli import run_with_exit_status
from align.cli.options import add_config_argument, disable_library_logging, parse_overrides
from align.config.schema import Config, FrontConfig
from align.errors import UserError
from align.evaluation.evaluator import Evaluator
from align.evaluation.results import EvaluationResults
from align.evaluation.summary import summarize_results
from align.recipe import load_config
from align.report.pipeline import evaluate_and_report
from align.report.terminal import print_summary
from align.run.evaluation import EvaluationSummary
from align.training.loop import train
from align.utils.console import log_to_console, make_console
from align.utils.files import format_csv_row, write_atomically, write_text
from align.utils.malloc import disable_malloc_trimming

SURF_EXTENSIONS = ("front.handover", "front.wait_for_ends")
SURF = {"front.route": "grid", "front.controller": "surf"}
METHODS: dict[str, dict[str, Any]] = {
    "surf": SURF,
    "published": SURF | dict.fromkeys(SURF_EXTENSIONS, False) | {"front.cooldown_rounds": 0},
    "uniform": SURF | {"front.controller": "uniform", "front.handover": False},
    "hyper": SURF | {"front.route": "hyper"},
}


def build_method_config(
    recipe: str, overrides: dict[str, Any], name: str, **changes: Any
) -> Config:
    """The published method gets none of SURF_EXTENSIONS, and uniform weights get no handover.

    The grid runs reuse the warm-up of "surf". A hyper warm-up step samples front.slots completions
    per prompt, so its front.warmup_steps is divided by front.slots. A shipped recipe's value is
    first rounded up to a multiple of front.slots.
    """
    shared = load_config(recipe, overrides)
    front = shared.front
    if len(shared.objectives) != 2:
        raise UserError(
            f"SURF spaces the front of two objectives, and {recipe} has {len(shared.objectives)}. "
            "Keep two, or train each route and compare them with `align eval RUN --against RUN`."
        )
    warmup_steps = front.warmup_steps + -front.warmup_steps % front.slots
    is_users_value = not shared.is_default("front.warmup_steps", front.warmup_steps)
    if warmup_steps != front.warmup_steps and is_users_value:
        raise UserError(
            f"equal budgets need front.warmup_steps={front.warmup_steps} to be a multiple of "
            f"front.slots={front.slots}. Try {warmup_steps}."
        )
    defaults: dict[str, Any] = dict.fromkeys(SURF_EXTENSIONS, True)
    defaults["front.warmup_steps"] = warmup_steps
    default_cooldown = FrontConfig(rounds=front.rounds).get_cooldown_rounds()
    defaults["front.cooldown_rounds"] = front.cooldown_rounds or default_cooldown
    settings = {"output_dir": str(shared.output_dir / name)} | METHODS.get(name, SURF) | changes
    if settings["front.route"] == "hyper":
        settings["front.warmup_steps"] = warmup_steps // front.slots
    elif name != "surf":
        settings["front.warmup_from"] = str(shared.output_dir / "surf")
    return load_config(recipe, defaults | overrides | settings)


def compare_methods(
    recipe: str,
    overrides: dict[str, Any],
    data_path: Path | None,
    only: Sequence[str] = (),
    target_column: str | None = None,
) -> None:
    console = make_console()
    configs = [build_method_config(recipe, overrides, name) for name in only or METHODS]
    for config in configs:
        console.rule(str(config.output_dir))
        train(config)
    if not only:
        primary, *others = (config.output_dir for config in configs)
        settings = {key: value for key, value in overrides.items() if key.startswith("evaluation.")}
        settings |= {"data.reference_column": target_column} if target_column else {}
        console.rule("comparison")
        with log_to_console(console):
            evaluator = Evaluator(primary, data_path, others, settings)
            summary = evaluate_and_report(evaluator)
        print_summary(console, summary, evaluator.results_directory)


def compare_over_seeds(
    recipe: str, overrides: dict[str, Any], seeds: Sequence[int], only: Sequence[str] = ()
) -> None:
    """The methods of one seed share their calibration, so their J is in the same units."""
    output_directory = load_config(recipe, overrides).output_dir
    summaries: dict[tuple[int, str], EvaluationSummary] = {}
    for seed in seeds:
        changes = {"seed": seed, "output_dir": str(output_directory / f"seed-{seed}")}
        for name in filter(lambda name: name in (only or METHODS), METHODS):  # surf first
            run = train(build_method_config(recipe, overrides | changes, name))
            results = EvaluationResults.read(run, run)
            summaries[seed, name] = summarize_results(results, run, run.read_config())
            write_seed_table(summaries, output_directory / "comparison.csv")
            save_seed_plot(summaries, output_directory / "comparison.svg")
    print(
        "| Method | Seeds | Spacing CV | CV of noise alone | Hypervolume |\n|---|---|---|---|---|"
    )
    for name in dict.fromkeys(name for _, name in summaries):
        values_N3 = np.array([get_front_metrics(summaries[seed, name]) for seed in seeds])
        cells = (f"{v.mean():.2f} ({v.min():.2f} to {v.max():.2f})" for v in values_N3.T)
        print(f"| {name} | {len(seeds)} | {' | '.join(cells)} |")


def get_front_metrics(summary: EvaluationSummary) -> tuple[float, float, float]:
    intervals = summary.fronts[0].j
    return intervals.spacing_cv["value"], intervals.noise_cv, intervals.hypervolume["value"]


def write_seed_table(summaries: Mapping[tuple[int, str], EvaluationSummary], path: Path) -> None:
    header = "seed", "method", "examples", "spacing_cv", "noise_cv", "hypervolume"
    rows = [(*key, item.row_count, *get_front_metrics(item)) for key, item in summaries.items()]
    write_text(path, "".join(map(format_csv_row, [header, *rows])))


def save_seed_plot(summaries: Mapping[tuple[int, str], EvaluationSummary], path: Path) -> None:
    """Draw the fronts in J, in one panel for each seed."""
    seeds = list(dict.fromkeys(seed for seed, _ in summaries))
    figure = Figure(figsize=(4.4 * len(seeds), 4.2), layout="constrained")
    (panels,) = figure.subplots(1, len(seeds), squeeze=False)
    for (seed, name), summary in summaries.items():
        x, y = summary.objectives
        points = [point for point in summary.points if point.name in summary.fronts[0].points]
        axes = panels[seeds.index(seed)]
        axes.plot(
            *([point.j[key]["value"] for point in points] for key in (x, y)), "o-", label=name
        )
        axes.set(title=f"seed {seed}", xlabel=f"J of {x}", ylabel=f"J of {y}")
    panels[0].legend(frameon=False)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="svg")


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=formatter, allow_abbrev=False
    )
    add_config_argument(parser)
    parser.add_argument("--data", type=Path, help="examples to use instead of the held-out set")
    parser.add_argument("--references", metavar="COLUMN", help="the targets in --data, for ROUGE")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=METHODS,
        default=[],
        help="train only these; the other grid runs need surf's warm-up",
    )
    parser.add_argument("--seeds", nargs="+", type=int, metavar="N", help="repeat for each seed")
    arguments, unknown = parser.parse_known_args()
    if arguments.seeds and (arguments.data or arguments.references):
        parser.error("--seeds uses each run's held-out set. Replace --data with --data.eval.")
    disable_library_logging()
    disable_malloc_trimming()  # as `align train` does

    def run_comparison() -> None:
        inputs = arguments.config, parse_overrides(unknown)
        if arguments.seeds:
            compare_over_seeds(*inputs, arguments.seeds, arguments.only)
        else:
            compare_methods(*inputs, arguments.data, arguments.only, arguments.references)

    sys.exit(run_with_exit_status(run_comparison))


if __name__ == "__main__":
    main()
