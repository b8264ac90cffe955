"""The schema of evaluation.json."""

from typing import Annotated

from pydantic import Field

from align.run.front import CheckpointRecord
from align.run.records import FORMAT_VERSION, OMITTED_IF_NONE, StoredRecord
from align.utils.statistics import ConfidenceInterval


class Diagnostic(StoredRecord):
    kind: str
    text: str
    # The names of the affected points: empty for the run as a whole, None in files up to 0.3.0.
    points: list[str] | None = None


class PointSummary(StoredRecord):
    name: str
    preference: dict[str, float] | None  # None for the reference policy, or for other objectives
    scores: dict[str, ConfidenceInterval]
    j: dict[str, ConfidenceInterval]
    judges: dict[str, ConfidenceInterval]
    measures: dict[str, float]
    metrics: dict[str, float]


class FrontIntervals(StoredRecord):
    hypervolume: ConfidenceInterval
    spacing_cv: ConfidenceInterval
    gap_ratio: ConfidenceInterval
    noise_cv: float
    # Paired differences from the first front, by metric.
    minus_first: Annotated[dict[str, ConfidenceInterval] | None, OMITTED_IF_NONE] = None


class FrontSummary(StoredRecord):
    name: str
    points: list[str]
    j: FrontIntervals
    rewards: FrontIntervals  # of standardized scores, without the KL and truncation costs


class EvaluationSummary(StoredRecord):
    format_version: int = FORMAT_VERSION
    objectives: list[str]
    steps: int
    checkpoint: Annotated[CheckpointRecord | None, OMITTED_IF_NONE] = None
    row_count: Annotated[int, Field(alias="rows")]
    # What computed each objective, unless the scores are those that training stored.
    scorers: Annotated[dict[str, str] | None, OMITTED_IF_NONE] = None
    points: list[PointSummary]  # the reference policy first
    fronts: list[FrontSummary]  # the run's own front first
    diagnostics: Annotated[list[Diagnostic], Field(alias="findings")]
