"""`align.train`."""

import os
import traceback
from collections.abc import Mapping
from typing import Any

from align.api.arguments import Dataset, Objectives, StrPath, convert_dataset, convert_objectives
from align.config.parser import flatten_dict
from align.config.schema import IN_MEMORY_EVAL, IN_MEMORY_TRAIN, Config
from align.errors import UserError
from align.recipe import load_config
lazy from align.api.run import Run
lazy from align.training import loop
lazy from align.training.callbacks import Callbacks


def train(
    config: StrPath | Mapping[str, Any] | Config,
    objectives: Objectives | None = None,
    train_dataset: Dataset | None = None,
    eval_dataset: Dataset | None = None,
    callbacks: Callbacks | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
) -> Run:
    """Train a front into the config's `output_dir`, or resume the run that it contains.

    Args:
        config: A YAML file, a shipped recipe's name, or the same settings as a dict.
        objectives: Reward functions or settings by name, or a list of functions. They are added
            to the config's objectives, and replace those of the same names.
        train_dataset: Replaces `data.train`.
        eval_dataset: Replaces `data.eval`.
        callbacks: `Callback` instances, or functions to call after each step.
        overrides: Settings by dotted key, such as `{"front.slots": 4}`.
    """
    specs = convert_objectives(objectives or {})
    overrides = {f"objectives.{name}": spec for name, spec in specs.items()} | dict(overrides or {})
    datasets = {}
    if train_dataset is not None:
        overrides["data.train"] = IN_MEMORY_TRAIN
        datasets[IN_MEMORY_TRAIN] = convert_dataset("train_dataset", train_dataset)
    if eval_dataset is not None:
        overrides["data.eval"] = IN_MEMORY_EVAL
        datasets[IN_MEMORY_EVAL] = convert_dataset("eval_dataset", eval_dataset)
    loaded = _build_config(config, overrides)
    try:
        directory = loop.train(loaded, datasets, callbacks or ())
    except KeyboardInterrupt as interrupt:
        # A notebook keeps the traceback, whose frames would hold the models during a resume.
        traceback.clear_frames(interrupt.__traceback__)
        raise
    values = flatten_dict(loaded.model_dump())
    return Run(directory.path, {key: value for key, value in values.items() if callable(value)})


def _build_config(
    config: StrPath | Mapping[str, Any] | Config, overrides: Mapping[str, Any]
) -> Config:
    if isinstance(config, Config):
        if not overrides:
            return config
        config = config.model_dump(exclude_unset=True)
    if isinstance(config, Mapping):
        _reject_trl_model(config.get("model", {}))
        objectives = convert_objectives(config.get("objectives") or {})
        return load_config({**config, "objectives": objectives}, overrides)
    if not isinstance(config, str | os.PathLike):
        raise UserError(
            f"config must be a path, a recipe's name or a dict, not {type(config).__name__}. "
            "docs/from-trl.md lists the setting for each field of TRL's GRPOConfig."
        )
    return load_config(os.fspath(config), overrides)


def _reject_trl_model(section: Any) -> None:
    """TRL's `model` is an id or a loaded model, and ours is a section of settings."""
    name = section.get("name") if isinstance(section, Mapping) else section
    if isinstance(section, str | os.PathLike) or hasattr(name, "save_pretrained"):
        raise UserError(
            "config['model'] must be {'name': NAME}, where NAME is a Hub id or a directory. Write "
            "a loaded model and its tokenizer to a directory with save_pretrained."
        )
