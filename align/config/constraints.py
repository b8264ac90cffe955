"""The `constraints` section: bounds on the expected value of a score or a built-in measure."""

from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple, Self, get_args

from pydantic import model_validator

from align.errors import format_suggestion
from align.utils.base_config import BaseConfig

MeasureName = Literal["kl", "length", "cut_off_rate", "copy_rate", "repetition"]
MEASURE_NAMES: tuple[MeasureName, ...] = get_args(MeasureName)
UNIT_INTERVAL_MEASURES = ("cut_off_rate", "copy_rate", "repetition")
# These qualify a name that both an objective and a measure have, as in front.csv's header.
SCORE_PREFIX = "scores."
MEASURE_PREFIX = "measures."


class ConstraintConfig(BaseConfig):
    at_least: float | None = None
    at_most: float | None = None

    @model_validator(mode="after")
    def validate_interval(self) -> Self:
        if self.at_least is None and self.at_most is None:
            raise ValueError(
                "it needs at_least or at_most. To remove the constraint, set it to null."
            )
        if self.at_least is not None and self.at_most is not None and self.at_least >= self.at_most:
            raise ValueError(f"at_least={self.at_least:g} must be below at_most={self.at_most:g}.")
        return self


class Bound(NamedTuple):
    """One side of a constraint. Exactly one of `objective_index` and `measure` is set."""

    name: str  # as in `constraints`
    sign: int  # 1 for at_least, −1 for at_most
    threshold: float
    objective_index: int | None
    measure: MeasureName | None

    @property
    def key(self) -> str:
        return f"{self.name}.{'at_least' if self.sign > 0 else 'at_most'}"

    def describe(self) -> str:
        return f"constraints.{self.key}={self.threshold:g}"


def resolve_bounds(
    constraints: Mapping[str, ConstraintConfig], objective_names: Collection[str]
) -> list[Bound]:
    """Raise a ValueError if a name is neither an objective nor a measure, or is both."""
    indices = {SCORE_PREFIX * (n in MEASURE_NAMES) + n: k for k, n in enumerate(objective_names)}
    measures = {MEASURE_PREFIX * (name in objective_names) + name: name for name in MEASURE_NAMES}
    for name in constraints.keys() - indices.keys() - measures.keys():
        if SCORE_PREFIX + name in indices:
            raise ValueError(
                f"constraints.{name} is ambiguous. Write {SCORE_PREFIX}{name} for the objective, "
                f"or {MEASURE_PREFIX}{name} for the built-in measure."
            )
        raise ValueError(
            f"constraints.{name} is neither an objective nor a built-in measure. "
            f"{format_suggestion(name, [*indices, *measures])}"
        )
    return [
        Bound(name, sign, threshold, indices.get(name), measures.get(name))
        for name, constraint in constraints.items()
        for sign, threshold in ((1, constraint.at_least), (-1, constraint.at_most))
        if threshold is not None
    ]


def validate_bound(bound: Bound) -> None:
    if bound.measure == "kl" and bound.sign > 0:
        raise ValueError(
            f"{bound.describe()} would reward divergence from the reference policy. Use at_most, "
            "or lower ppo.kl_coef."
        )
    if bound.measure in UNIT_INTERVAL_MEASURES and not 0 <= bound.threshold <= 1:
        raise ValueError(f"{bound.describe()} is out of range. Use a fraction from 0 to 1.")
