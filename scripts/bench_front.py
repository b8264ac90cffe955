"""Measures held-out hypervolume against training time, for one run of ours and for TRL's
GRPOTrainer, run once for each slot's weights, with each of its two ways to combine rewards.

    python -m scripts.bench_front CONFIG [--minutes 120] [--clock wall|cpu] [--points 5]
        [--learning-rates RATE ...] [--only METHOD ...] [--peer.FIELD VALUE ...]
        [--section.key VALUE ...]

--peer.FIELD sets a field of GRPOConfig. Each point is added to curves.jsonl and curves.svg in
output_dir as soon as it is measured. Run the command again to resume.
"""

import argparse
import dataclasses
import itertools
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from trl import GRPOConfig

from align.cli import run_with_exit_status
from align.cli.options import add_config_argument, disable_library_logging, parse_overrides
from align.config.schema import Config
from align.errors import UserError, format_suggestion
from align.recipe import load_config
from align.utils.files import to_json, write_text
from align.utils.malloc import disable_malloc_trimming
from scripts.front_benchmark.curves import OURS, Budget, Curve, CurveLog, compare_with_peer
from scripts.front_benchmark.ours import measure_our_curve
from scripts.front_benchmark.peer import AGGREGATIONS, measure_peer_curve
from scripts.front_benchmark.scorer import AdapterScorer

PEER_PREFIX = "peer."
METHODS = (OURS, *AGGREGATIONS)


def parse_peer_overrides(overrides: Mapping[str, Any]) -> dict[str, Any]:
    fields = [field.name for field in dataclasses.fields(GRPOConfig)]
    settings = {}
    for key, value in overrides.items():
        if (name := key.removeprefix(PEER_PREFIX)) == key:
            continue
        if name == "multi_objective_aggregation":
            raise UserError(f"{key} names a curve. Select it with --only {value}.")
        if name not in fields:
            raise UserError(f"{key} is not in GRPOConfig. {format_suggestion(name, fields)}")
        try:
            settings[name] = json.loads(value) if isinstance(value, str) else value
        except ValueError:
            settings[name] = value
    return settings


def validate_peer_support(config: Config) -> None:
    unsupported = {
        "constraints": config.constraints,
        "model.adapter": config.model.adapter,
        "model.quantization": config.model.quantization,
        "front.init_from": config.front.init_from,
        "front.warmup_from": config.front.warmup_from,
        "front.scalarization": config.front.scalarization != "linear",
    }
    if keys := [key for key, is_set in unsupported.items() if is_set]:
        raise UserError(f"the peer has no equivalent of {keys[0]}. Remove it from the config.")


def validate_resume_settings(config: Config, settings: Mapping[str, Any]) -> None:
    """Store the settings that the points depend on, or compare them with the stored ones."""
    path = config.output_dir / "settings.json"
    text = to_json(config.model_dump(mode="json", exclude={"output_dir"}) | dict(settings), 2)
    if not path.exists():
        write_text(path, text)
    saved, current = json.loads(path.read_bytes()), json.loads(text)
    if keys := [key for key in current if current[key] != saved.get(key)]:
        raise UserError(
            f"{path} has other values for {', '.join(keys)}. Repeat them, or change output_dir."
        )


def run_benchmark(
    recipe: str,
    overrides: Mapping[str, Any],
    budget: Budget,
    point_count: int,
    learning_rates: Sequence[float] = (),
    methods: Sequence[str] = METHODS,
) -> None:
    """Every method gets one curve for each of `learning_rates`, which makes the tuning equal."""
    if not (budget.seconds > 0 and point_count > 0):
        raise UserError("--minutes and --points must be positive.")
    peer_overrides = parse_peer_overrides(overrides)
    overrides = {key: value for key, value in overrides.items() if not key.startswith(PEER_PREFIX)}
    if learning_rates and "learning_rate" in peer_overrides:
        raise UserError("--learning-rates replaces --peer.learning_rate. Pass only one of them.")
    config = load_config(recipe, overrides)
    validate_peer_support(config)
    settings = {"budget": budget, "points": point_count, "peer": peer_overrides}
    validate_resume_settings(config, settings)
    log = CurveLog(config)
    rates = learning_rates or [config.ppo.learning_rate]
    for rate in rates if OURS in methods else ():
        run_path = config.output_dir / Curve(OURS, rate).name
        changes = {"output_dir": str(run_path), "ppo.learning_rate": rate}
        measure_our_curve(load_config(recipe, overrides | changes), log, budget, point_count)
    if aggregations := [name for name in AGGREGATIONS if name in methods]:
        reward_normalizer, _ = AdapterScorer(config).calibrate_rewards()  # that of our run
        # The peer trains an ordinary LoRA, whatever our scope is.
        scorer = AdapterScorer(load_config(recipe, overrides | {"lora.scope": "all"}))
        for rate, aggregation in itertools.product(rates, aggregations):
            curve = Curve(aggregation, peer_overrides.get("learning_rate", rate))
            measure_peer_curve(
                scorer, reward_normalizer, curve, peer_overrides, log, budget, point_count
            )
    print(*compare_with_peer(log.points), sep="\n")


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=formatter, allow_abbrev=False
    )
    add_config_argument(parser)
    add = parser.add_argument
    add("--minutes", type=float, default=120, help="the training time of each curve")
    add("--clock", choices=["wall", "cpu"], default="wall", help="the clock of --minutes")
    add("--points", type=int, default=5, help="held-out evaluations for each curve")
    add("--learning-rates", type=float, nargs="+", default=[], metavar="RATE", help="for tuning")
    add("--only", nargs="+", choices=METHODS, default=METHODS, help="the methods to measure")
    arguments, unknown = parser.parse_known_args()
    disable_library_logging()
    disable_malloc_trimming()  # as `align train` does, and for the peer too
    budget = Budget(60 * arguments.minutes, arguments.clock)
    options = budget, arguments.points, arguments.learning_rates, arguments.only
    sys.exit(
        run_with_exit_status(
            lambda: run_benchmark(arguments.config, parse_overrides(unknown), *options)
        )
    )


if __name__ == "__main__":
    main()
