"""Scores a run's slots, the reference policy, the soup and other runs on the same examples."""

import hashlib
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from align.config.schema import IN_MEMORY_EVAL, Config
from align.data.columns import find_matching_columns, normalize_column_names
from align.data.options import DEFAULT_READ_OPTIONS, ReadOptions
from align.data.readers import Row
from align.data.skipped_rows import format_skipped_rows
from align.data.splits import load_examples
from align.data.table import RowTable
from align.errors import UserError
from align.evaluation.front import require_scores
from align.evaluation.measurements import name_results
from align.evaluation.metrics import load_metrics
from align.evaluation.results import EXTRA_POINT, REFERENCE, EvaluationResults, find_unseen_rows
from align.evaluation.scoring import score_points
from align.lora.interpolation import interpolate_adapters
from align.lora.weights import Adapters, cast_adapters, stack_adapters
from align.pareto.rays import lattice
from align.rollout.results import RolloutResults
from align.run.directory import ResultsDirectory
from align.run.trained_front import TrainedFront
from align.run.typed_rows import read_typed_rows
from align.utils.distributed import DistributedContext
from align.utils.files import to_json
from reward_models.manager import RewardManager
from reward_models.specs import ObjectiveSpec

logger = logging.getLogger(__name__)

SOUP = "soup"
MAX_BATCH_POINTS = 32  # attention grows with the square of the points that share a prompt
# Locations may change after training. What was trained, and how it is scored, may not.
OVERRIDABLE_KEY = re.compile(
    r"(evaluation|runtime)(\..+)?|model\.name|data\.reference_column"
    r"|objectives\.[^.]+\.(function|model|url)"
)


class Evaluator:
    """Construction validates the arguments and reads the rows. `evaluate` loads the models."""

    def __init__(
        self,
        run_directory: Path | str,
        data: Path | Sequence[Row] | None = None,
        against: Sequence[Path | str] = (),
        overrides: dict[str, Any] | None = None,
        read_options: ReadOptions = DEFAULT_READ_OPTIONS,
        preference: Mapping[str, float] | None = None,
        position: float | None = None,
    ) -> None:
        """With `preference` or `position`, that point is scored in place of the soup."""
        overrides = overrides or {}
        for key in overrides:
            if not OVERRIDABLE_KEY.fullmatch(key):
                raise UserError(
                    f"eval cannot set {key}. It takes evaluation.*, runtime.*, "
                    "data.reference_column, model.name, and an objective's function, model or url."
                )
        self.primary = TrainedFront(run_directory, overrides)
        self.run = self.primary.run
        self.config = self.primary.config
        if preference is not None and position is not None:
            raise UserError("pass either preference or position, not both.")
        has_point = preference is not None or position is not None
        self.preference_K = (
            self.primary.resolve_preference(preference, position) if has_point else None
        )
        self.distributed = DistributedContext.require_single_process(self.config.runtime.threads)
        self.trained_fronts = {self.run.name: self.primary}
        for path in against:
            other = TrainedFront(path, {"runtime.dtype": self.config.runtime.dtype})
            name = _make_unique_name(other.run.name, [*self.trained_fronts, SOUP])
            self.trained_fronts[name] = other
            if (quantization := other.config.model.quantization) != self.config.model.quantization:
                logger.info(
                    f"{name} has model.quantization={quantization or 'null'}, unlike "
                    f"{self.run.name}. Its scores and its KL refer to its own base model."
                )
        results_name = None
        if data is None:
            if read_options != DEFAULT_READ_OPTIONS:
                raise UserError(
                    "--data.encoding, --data.name and --data.csv_quoting describe the file of "
                    "--data. Pass that file, or omit them."
                )
            column = self.config.data.reference_column
            path = self.run.heldout_path
            rows = normalize_column_names(
                read_typed_rows(path), [column] if column else [], str(path)
            )
        else:
            requires_targets = "data.reference_column" in overrides
            rows = list(load_rows(data, self.config, read_options, requires_targets))
            # The digest keeps two files with the same name from overwriting each other's results.
            digest = hashlib.sha256(to_json(rows).encode()).hexdigest()[:6]
            results_name = f"{data.stem if isinstance(data, Path) else 'dataset'}-{digest}"
        if self.preference_K is not None:
            results_name = name_results(results_name, self.preference_K)
        self.results_directory = (
            ResultsDirectory(self.run.evals_directory / results_name) if results_name else self.run
        )
        sources = [row[self.config.data.source_column] for row in rows]
        runs = {name: trained_front.run for name, trained_front in self.trained_fronts.items()}
        indices, self.leaked_row_counts = find_unseen_rows(sources, runs)
        self.rows = [rows[index] for index in indices]
        self.sources = [sources[index] for index in indices]
        self.row_indices = list(range(len(indices))) if results_name else indices

    def evaluate(self) -> EvaluationResults:
        config = self.config
        objective_count = len(config.objectives)
        rows = {name: self._adapt_rows(front) for name, front in self.trained_fronts.items()}
        compute_metrics = load_metrics(config, self.rows)
        reward_manager = RewardManager(
            config.objectives,
            self.distributed.device,
            config.evaluation.judges,
            config.runtime.dtype,
        )
        reward_manager.set_progress(self.primary.front.steps, config.total_steps)
        preferences, fronts, adapters = self._collect_points()
        batch_results = []
        for names in self._make_batches(adapters):
            logger.info(f"Scoring {', '.join(names)} on {len(self.rows)} examples")
            batch = [adapter for name in names for adapter in adapters[name]]
            trained_front = self.trained_fronts[names[0]]
            batch_results.append(
                self._score_batch(trained_front, batch, rows[names[0]], reward_manager)
            )
        combined = RolloutResults(*map(np.concatenate, zip(*batch_results, strict=True)))
        rollout_results = combined._replace(scores_SBK=combined.scores_SBK[..., :objective_count])
        require_scores(self.primary.objective_names, rollout_results)
        judge_scores_JSB = np.moveaxis(combined.scores_SBK[..., objective_count:], 2, 0)
        scorers = {name: _describe_scorer(spec) for name, spec in config.objectives.items()}
        return EvaluationResults(
            rows=self.rows,
            row_indices=self.row_indices,
            sources=self.sources,
            preferences=preferences,
            fronts=fronts,
            rollout_results=rollout_results,
            judges=dict(zip(config.evaluation.judges, judge_scores_JSB, strict=True)),
            metrics=compute_metrics(rollout_results.completions_SB),
            leaked_row_counts=self.leaked_row_counts,
            scorers=None if self._matches_training(rollout_results) else scorers,
        )

    def _matches_training(self, rollout_results: RolloutResults) -> bool:
        """Compare the results and not the config, since a reward can change under the same name."""
        if self.results_directory is not self.run or not self.run.completions_path.exists():
            return False
        stored = EvaluationResults.read_completions(self.run, self.run, scorers=None)
        expected = stored.rollout_results
        actual = rollout_results.select_slots(slice(len(stored.preferences)))
        return (
            self.row_indices == stored.row_indices
            and np.array_equal(actual.completions_SB, expected.completions_SB)
            and np.allclose(actual.scores_SBK, expected.scores_SBK, 1e-4, 0, equal_nan=True)
        )

    def _adapt_rows(self, trained_front: TrainedFront) -> list[Row]:
        """Return the rows with the columns that the template of `trained_front` uses."""
        data = trained_front.config.data
        rows = [
            row | {data.source_column: source}
            for row, source in zip(self.rows, self.sources, strict=True)
        ]
        description = f"the data, for the template of {trained_front.run.path},"
        renamed = normalize_column_names(rows, data.prompt_columns, description)
        return [row | renamed_row for row, renamed_row in zip(rows, renamed, strict=True)]

    def _collect_points(
        self,
    ) -> tuple[dict[str, dict[str, float] | None], dict[str, list[int]], dict[str, list[Adapters]]]:
        """Return the preferences by point, the point indices by front, and the adapters by run."""
        objective_names = self.primary.objective_names
        preferences: dict[str, dict[str, float] | None] = {REFERENCE: None}
        fronts = {}
        adapters = {}
        for name, trained_front in self.trained_fronts.items():
            points = trained_front.front.points
            adapters[name] = [trained_front.load_slot_adapter(slot) for slot in range(len(points))]
            fronts[name] = [len(preferences) + slot for slot in range(len(points))]
            is_primary = trained_front is self.primary
            is_comparable = set(trained_front.objective_names) == set(objective_names)
            for point in points:  # preferences are shown in the primary run's order of objectives
                preferences[point.name if is_primary else f"{name}/{point.name}"] = (
                    {key: point.preference[key] for key in objective_names}
                    if is_comparable
                    else None
                )
            if is_primary and self.preference_K is not None:
                adapters[name].append(trained_front.build_adapter(self.preference_K))
                preferences[EXTRA_POINT] = trained_front.preference_to_dict(self.preference_K)
            elif is_primary and len(points) > len(objective_names):
                soup_name = _make_unique_name(SOUP, [name])
                fronts[soup_name] = _append_soup(trained_front, adapters[name], preferences)
        return preferences, fronts, adapters

    def _make_batches(self, adapters: dict[str, list[Adapters]]) -> list[list[str]]:
        """Group consecutive runs with equal generation settings, to share prefill and scoring."""
        keys = {name: _get_batch_key(front) for name, front in self.trained_fronts.items()}
        batches: list[list[str]] = []
        for name, key in keys.items():
            batch = batches[-1] if batches else []
            point_count = sum(len(adapters[member]) for member in [*batch, name])
            if batch and point_count <= MAX_BATCH_POINTS and keys[batch[0]] == key:
                batch.append(name)
            else:
                batches.append([name])
        return batches

    def _score_batch(
        self,
        trained_front: TrainedFront,
        adapters: list[Adapters],
        rows: list[Row],
        reward_manager: RewardManager,
    ) -> RolloutResults:
        """The model is freed on return, before the next batch loads its own."""
        policy, prompt_encoder = trained_front.load_policy(self.distributed.device)
        prompts = prompt_encoder.encode(rows)
        for prompt in prompts:
            policy.require_invocation(prompt.token_ids_T)
        return score_points(
            policy,
            cast_adapters(stack_adapters(adapters), policy.head_VW),
            prompts,
            reward_manager,
            trained_front.config.model_copy(update={"seed": self.config.seed}),
            self.distributed,
            with_reference=trained_front is self.primary,
        )


def _describe_scorer(spec: ObjectiveSpec) -> str:
    """Exports contain this text, so it has no directory and no URL."""
    name = getattr(spec, "function_name", None) or getattr(spec, "model", None) or spec.type
    return Path(name).name if Path(name).is_absolute() else name


def _make_unique_name(name: str, existing_names: Sequence[str]) -> str:
    candidates = [name, *(f"{name}-{suffix}" for suffix in range(2, len(existing_names) + 2))]
    return next(candidate for candidate in candidates if candidate not in existing_names)


def load_rows(
    examples: Path | Sequence[Row], config: Config, options: ReadOptions, requires_targets: bool
) -> RowTable:
    """Load evaluation examples, without the training data's filters on source length."""
    updates = {"min_source_characters": 1, "max_source_characters": None, "reference_column": None}
    data = config.data.model_copy(update=updates)
    name, dataset = (
        (str(examples.resolve()), None)
        if isinstance(examples, Path)
        else (IN_MEMORY_EVAL, examples)
    )
    rows, skipped_rows = load_examples(name, "train", data, options, dataset)
    if skipped_rows.total():
        logger.info(format_skipped_rows(skipped_rows))
    column = config.data.reference_column
    if column and (requires_targets or find_matching_columns(column, rows[0])):
        return normalize_column_names(rows, [column], name)
    return rows


def _get_batch_key(trained_front: TrainedFront) -> tuple[Any, ...]:
    config = trained_front.config
    data = config.data
    return (
        config.model,
        trained_front.run.initial_adapter_directory if trained_front.initial_adapter else None,
        trained_front.front.invocation,
        (data.prompt_template, data.source_column, data.chat, data.max_prompt_tokens),
        (data.system, data.conversational),
        (data.resolved_chat_template_kwargs, data.stop_at_end_of_turn, data.strip_reasoning),
        (config.training_sampling_params, config.evaluation_sampling_params),
    )


def _append_soup(
    trained_front: TrainedFront,
    adapters: list[Adapters],
    preferences: dict[str, dict[str, float] | None],
) -> list[int]:
    """Append evenly spaced interpolations of the endpoint slots to `adapters` and `preferences`.

    Return the point indices of the soup's front, including the endpoints.
    """
    slots_SK = trained_front.slots_SK
    endpoints_K = slots_SK.argmax(axis=0)
    point_indices = []
    for index, weights_K in enumerate(lattice(len(endpoints_K), len(slots_SK))):
        if weights_K.max() == 1:
            point_indices.append(1 + int(endpoints_K[weights_K.argmax()]))
            continue
        (nonzero,) = weights_K.nonzero()
        endpoint_adapters = [adapters[slot] for slot in endpoints_K[nonzero]]
        point_indices.append(len(preferences))
        adapters.append(interpolate_adapters(endpoint_adapters, weights_K[nonzero].tolist()))
        preferences[f"{SOUP}-{index}"] = trained_front.preference_to_dict(weights_K)
    return point_indices
