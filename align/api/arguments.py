"""Converts the Python objects that the API accepts to settings and rows."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

lazy import datasets

from align.errors import UserError
from reward_models.specs import get_callable_name
lazy from align.data.readers import read_dataset

type StrPath = str | PathLike[str]
type Dataset = datasets.Dataset | Sequence[Mapping[str, Any]]
type Objective = Callable[..., Any] | Mapping[str, Any]
type Objectives = Mapping[str, Objective] | Sequence[Callable[..., Any]]


def convert_objectives(objectives: Objectives) -> dict[str, dict[str, Any]]:
    """Return each objective's settings by name. A listed function is named after itself."""
    if not isinstance(objectives, Mapping):
        if not isinstance(objectives, Sequence) or not all(map(callable, objectives)):
            raise UserError(
                f"objectives={objectives!r:.60} must be a list of functions, or a dict from names "
                "to functions or settings, such as {'type': 'classifier', 'model': MODEL}."
            )
        names = list(map(get_callable_name, objectives))
        if len(set(names)) < len(names):
            raise UserError(
                f"the functions in objectives have duplicate names: {', '.join(names)}. "
                "Pass a dict from names to functions."
            )
        objectives = dict(zip(names, objectives, strict=True))
    return {name: _convert_objective(name, objective) for name, objective in objectives.items()}


def _convert_objective(name: str, objective: Objective) -> dict[str, Any]:
    if not isinstance(name, str) or "." in name:
        raise UserError(f"objectives has the invalid name {name!r}. Use letters, digits, _ and -.")
    if isinstance(objective, Mapping):
        return ({"type": "python"} if "function" in objective else {}) | dict(objective)
    if hasattr(objective, "can_generate"):  # of PreTrainedModel, whose import is slow
        raise UserError(
            f"objectives.{name} is a loaded transformers model. Pass {{'type': 'classifier', "
            "'model': MODEL} in a dict of objectives, where MODEL is a Hub id or a directory."
        )
    if not callable(objective):
        raise UserError(
            f"objectives.{name}={objective!r:.60} must be a function or a dict of settings, such "
            "as {'type': 'classifier', 'model': MODEL}."
        )
    return {"type": "python", "function": objective}


def convert_examples(data: StrPath | Dataset | None) -> Path | Sequence[Any] | None:
    if isinstance(data, str | PathLike):
        return Path(data)
    return None if data is None else convert_dataset("data", data)


def convert_dataset(parameter: str, dataset: Dataset) -> Sequence[Any]:
    """Return the rows of `dataset`, with Python values whatever its output format."""
    if isinstance(dataset, Sequence) and not isinstance(dataset, str | bytes):
        return list(dataset)
    if isinstance(dataset, datasets.Dataset):
        return read_dataset(parameter, dataset)
    if isinstance(dataset, datasets.DatasetDict):
        hint = f"Pass one of its splits: {', '.join(map(str, dataset))}."
    elif isinstance(dataset, datasets.IterableDataset):
        hint = "Pass list(dataset.take(row_count))."
    else:
        hint = "Convert it, or name a file or a Hub data set in the config's data section."
    raise UserError(
        f"{parameter} must be a datasets.Dataset or a list of dicts, not "
        f"{type(dataset).__name__}. {hint}"
    )
