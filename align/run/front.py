"""The schema of front.json. Each `dict` is keyed by objective name."""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, SerializerFunctionWrapHandler, model_serializer

from align.config.constraints import ConstraintConfig
from align.run.records import (
    FORMAT_VERSION,
    OMITTED_IF_EMPTY,
    OMITTED_IF_NONE,
    NullableFloat,
    StoredRecord,
)


class PointRecord(StoredRecord):
    """One policy's means over the held-out prompts."""

    name: str
    scores: dict[str, NullableFloat]
    standard_errors: dict[str, NullableFloat]
    standard_deviations: dict[str, NullableFloat]
    j: dict[str, NullableFloat]
    j_standard_errors: dict[str, NullableFloat]
    kl: NullableFloat
    truncation_rate: Annotated[NullableFloat, Field(alias="cut_off_rate")]
    length: NullableFloat
    completion_count: Annotated[int, Field(alias="answers")]


class SlotRecord(PointRecord):
    adapter: str  # a directory, relative to the run directory
    preference: dict[str, float]
    position: float | None  # None with more than two objectives

    @model_serializer(mode="wrap")
    def order_keys(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return dict.fromkeys(["name", "adapter", "preference"]) | serialize(self)


class FrontMetrics(StoredRecord):
    """Metrics of the slots' J. Spacing is NaN with more than two objectives."""

    hypervolume: NullableFloat
    spacing_cv: NullableFloat
    gap_ratio: NullableFloat


class RoundRecord(StoredRecord):
    """A round's preferences, and the controller update that followed it."""

    round: int
    preferences_SK: Annotated[list[list[float]], Field(alias="preferences")]
    # Only a route with one adapter per slot has these two.
    j_SK: Annotated[list[list[NullableFloat]] | None, Field(alias="j"), OMITTED_IF_NONE] = None
    parents_S: Annotated[list[int] | None, Field(alias="parents"), OMITTED_IF_NONE] = None
    cdf: list[float]


class DataCounts(StoredRecord):
    train: int
    heldout: int
    truncated: Annotated[int, Field(alias="cut")]
    # The count of prompts that `truncated` was counted in, if that is not all of them.
    sampled: Annotated[int | None, OMITTED_IF_NONE] = None


class CheckpointRecord(StoredRecord):
    """Marks the front, or the results, of an unfinished run's checkpoint."""

    step: int
    total_steps: int

    def describe(self) -> str:
        return f"step {self.step} of {self.total_steps} of an unfinished run"


class FrontRecord(StoredRecord):
    format_version: int = FORMAT_VERSION
    objectives: list[str]
    reference: PointRecord
    points: list[SlotRecord]
    metrics: FrontMetrics
    trade_off: bool | None  # None with more than two objectives
    means: dict[str, float]  # of the reward normalizer, like `scales`
    scales: dict[str, float]
    # Each objective's lowest and highest calibration inlier, in the order of `objectives`.
    score_ranges: Annotated[tuple[tuple[float, float] | None, ...], OMITTED_IF_EMPTY] = ()
    kl_coef: float
    missing_eos_penalty: float
    hypervolume_reference: dict[str, float]
    ideal: dict[str, NullableFloat]
    floor: dict[str, NullableFloat]
    cdf: list[float] | None  # the arc-length CDF that placed the points, if positions follow it
    invocation: list[int]  # the token ids from which a response-scope adapter is active
    steps: int
    rounds: list[RoundRecord]
    data: DataCounts
    # Only in a snapshot, whose scores and metrics are all NaN.
    checkpoint: Annotated[CheckpointRecord | None, OMITTED_IF_NONE] = None
    constraints: Annotated[dict[str, ConstraintConfig], OMITTED_IF_EMPTY] = Field(default={})
    # Each slot's final Lagrange multiplier, by `Bound.key`.
    multipliers: Annotated[dict[str, list[float]], OMITTED_IF_EMPTY] = Field(default={})

    def to_vector(self, values: Mapping[str, float]) -> NDArray:
        """Return `values_K` in the order of `objectives`."""
        return np.array([values[name] for name in self.objectives])

    @property
    def preferences_SK(self) -> NDArray:
        return np.array([self.to_vector(point.preference) for point in self.points])
