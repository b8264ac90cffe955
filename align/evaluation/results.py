"""Completions of the same held-out rows by several points. In this package, S counts points."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from align.config.constraints import MEASURE_NAMES
from align.data.conversations import Source
from align.data.hashes import hash_source
from align.data.readers import Row
from align.errors import UserError
from align.evaluation.measures import compute_measure
from align.rollout.results import RolloutResults
from align.run.directory import ResultsDirectory, RunDirectory
from align.utils.files import read_jsonl, wrap_read_errors, write_jsonl

REFERENCE = "reference"
EXTRA_POINT = "point"  # the point of `eval --preference` or `--position`, which is in no front


@dataclass
class EvaluationResults:
    rows: list[Row]
    row_indices: list[int]  # in heldout.jsonl
    sources: Sequence[Source]
    preferences: dict[str, dict[str, float] | None]  # by point name, the reference policy first
    fronts: dict[str, list[int]]  # each front's point indices, the run's own front first
    rollout_results: RolloutResults
    judges: dict[str, NDArray] = field(default_factory=dict)  # `scores_SB`, not used in training
    metrics: dict[str, NDArray] = field(default_factory=dict)  # corpus-level `values_S`
    leaked_row_counts: dict[str, int] = field(default_factory=dict)  # skipped rows, by front
    scorers: dict[str, str] | None = None  # as in `EvaluationSummary`

    @classmethod
    def read(cls, run: RunDirectory, results_directory: ResultsDirectory) -> Self:
        """Read the completions that the directory's report is based on."""
        scorers = read_scorers(run, results_directory)
        return cls.read_completions(run, results_directory, scorers)

    @classmethod
    def read_completions(
        cls,
        run: RunDirectory,
        results_directory: ResultsDirectory,
        scorers: dict[str, str] | None,
        extra_preferences: Mapping[str, dict[str, float]] | None = None,
    ) -> Self:
        """Read the reference policy's and the slots' completions, except of training examples."""
        front = run.load_front()
        source_column = run.read_config().data.source_column
        rows = read_jsonl(results_directory.heldout_path)
        preferences: dict[str, dict[str, float] | None] = {REFERENCE: None}
        preferences |= {point.name: point.preference for point in front.points}
        preferences |= extra_preferences or {}
        records: dict[str, dict[int, Row]] = defaultdict(dict)

        def gather_values(get_value: Callable[[Row], Any], dtype: type) -> NDArray:
            values = [[get_value(records[name][i]) for i in indices] for name in preferences]
            return np.array(values, dtype=dtype)

        with wrap_read_errors(get_completions_path(run, results_directory, scorers)) as path:
            for record in read_jsonl(path):
                records[record["point"]][record["row"]] = record
            # `align eval` omits the rows that a run of --against was trained on.
            stored_indices = list(records[REFERENCE] if scorers else range(len(rows)))
            sources = [rows[index][source_column] for index in stored_indices]
            unseen_indices, leaked_row_counts = find_unseen_rows(sources, {run.name: run})
            indices = [stored_indices[index] for index in unseen_indices]
            rollout_results = RolloutResults(
                gather_values(lambda record: front.to_vector(record["scores"]), float),
                gather_values(itemgetter("kl"), float),
                gather_values(itemgetter("length"), int),
                gather_values(itemgetter("cut_off"), bool),
                gather_values(itemgetter("completion"), object),
            )
        return cls(
            rows=[rows[index] for index in indices],
            row_indices=indices,
            sources=[sources[index] for index in unseen_indices],
            preferences=preferences,
            fronts={run.name: list(range(1, 1 + len(front.points)))},
            rollout_results=rollout_results,
            leaked_row_counts=leaked_row_counts,
            scorers=scorers,
        )

    @cached_property
    def groups(self) -> list[str]:
        """Each row's source hash. Rows with the same source are not independent."""
        return list(map(hash_source, self.sources))

    @property
    def point_names(self) -> list[str]:
        return list(self.preferences)

    @property
    def slot_indices(self) -> list[int]:
        """The point indices of the run's own slots."""
        return next(iter(self.fronts.values()))

    @property
    def exportable_indices(self) -> list[int]:
        """`slot_indices`, and the index of the extra point if there is one."""
        extra_indices = [i for i, name in enumerate(self.point_names) if name == EXTRA_POINT]
        return self.slot_indices + extra_indices

    def compute_measures(self) -> dict[str, NDArray]:
        """Return `values_SB` for each built-in measure."""
        return {
            name: compute_measure(name, self.rollout_results, self.sources)
            for name in MEASURE_NAMES
        }


def find_unseen_rows(
    sources: list[Any], runs: Mapping[str, RunDirectory]
) -> tuple[list[int], dict[str, int]]:
    """Return the indices of sources that no run was trained on, and the others' count by run."""
    is_leaked = {name: run.was_trained_on(sources) for name, run in runs.items()}
    counts = {name: sum(flags) for name, flags in is_leaked.items() if any(flags)}
    if not (indices := np.flatnonzero(~np.any(list(is_leaked.values()), axis=0)).tolist()):
        raise UserError(
            f"every example is in the training set of {' or '.join(counts)}. "
            "Run `align eval` with --data on new examples."
        )
    return indices, counts


def read_scorers(run: RunDirectory, results_directory: ResultsDirectory) -> dict[str, str] | None:
    """Return the `scorers` of evaluation.json, unless it is absent or describes older adapters."""
    with wrap_read_errors(results_directory.evaluation_path) as path:
        summary = json.loads(path.read_bytes()) if path.exists() else {}
    return summary.get("scorers") if summary.get("steps") == run.load_front().steps else None


def get_completions_path(
    run: RunDirectory, results_directory: ResultsDirectory, scorers: dict[str, str] | None
) -> Path:
    """The run's own answers.jsonl stays as training wrote it."""
    is_rescored = scorers and results_directory.path == run.path
    return run.rescored_path if is_rescored else results_directory.completions_path


def write_completions(
    path: Path,
    point_names: Sequence[str],
    objective_names: Sequence[str],
    rollout_results: RolloutResults,
    judges: Mapping[str, NDArray] | None = None,
    row_indices: Sequence[int] | None = None,
) -> None:
    scores_SBK, kl_SB, lengths_SB, is_truncated_SB, completions_SB = rollout_results
    records = (
        {
            "point": point_names[point],
            "row": row_indices[row] if row_indices else row,
            "completion": completion,
            "scores": dict(zip(objective_names, scores_SBK[point, row], strict=True)),
            "kl": kl_SB[point, row],
            "length": lengths_SB[point, row],
            "cut_off": is_truncated_SB[point, row],
            "judges": {name: scores_SB[point, row] for name, scores_SB in (judges or {}).items()},
        }
        for (point, row), completion in np.ndenumerate(completions_SB)
    )
    write_jsonl(path, records)
