"""Rejects a setting that has no effect under the other settings."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from align.config.schema import IN_MEMORY_EVAL, IN_MEMORY_TRAIN, Config
from align.errors import UserError


class Requirement(NamedTuple):
    keys: str  # the settings that have it, separated by spaces
    description: str
    deciding_keys: str  # the settings that decide whether it is met
    is_met: bool


def validate_effects(
    config: Config,
    is_set: Callable[[str], bool],
    is_overridden: Callable[[str], bool],
    read_run_config: Callable[[Path], Config | None],
) -> None:
    """Raise if the user gave a value other than the default to a setting that is never read.

    An override may switch off a feature that the file configures, as `--front.route hyper` does.
    A value is also accepted if the run in `output_dir` was started with it.
    """
    for requirement in _list_requirements(config):
        if requirement.is_met:
            continue
        is_switched_off = any(map(is_overridden, requirement.deciding_keys.split()))
        for key in requirement.keys.split():
            value, default = _get_value_and_default(config, key)
            is_requested = is_overridden(key) or (is_set(key) and not is_switched_off)
            if value == default or not is_requested:
                continue
            saved = read_run_config(config.output_dir)
            if not saved or _get_value_and_default(saved, key)[0] != value:
                raise UserError(
                    f"{key}={value} has no effect without {requirement.description}. "
                    "Remove it, or change that setting."
                )


def _list_requirements(config: Config) -> Iterator[Requirement]:
    front = config.front
    is_grid = front.route == "grid"
    yield Requirement(
        "front.ideal front.floor",
        "front.scalarization=chebyshev or utility",
        "front.scalarization",
        front.scalarization != "linear",
    )
    yield Requirement(
        "front.smoothing",
        "front.scalarization=chebyshev",
        "front.scalarization",
        front.scalarization == "chebyshev",
    )
    yield Requirement(
        "front.damping front.wait_for_ends",
        "front.controller=surf, which needs two objectives",
        "front.controller objectives",
        config.uses_surf,
    )
    yield Requirement(
        "front.handover front.wait_for_ends", "front.route=grid", "front.route", is_grid
    )
    yield Requirement(
        "front.warmup_steps front.warmup_from",
        "a warm-up, which front.init_from replaces",
        "front.init_from",
        not (front.init_from and (front.warmup_steps or front.warmup_from)),
    )
    yield Requirement("ppo.hyper_learning_rate", "front.route=hyper", "front.route", not is_grid)
    yield Requirement(
        "ppo.critic_learning_rate ppo.value_clip ppo.gae_lambda",
        "ppo.advantage=gae",
        "ppo.advantage",
        config.ppo.advantage == "gae",
    )
    data = config.data
    yield Requirement(
        "data.system data.chat_template_kwargs data.stop_at_end_of_turn",
        "data.chat=true",
        "data.chat",
        data.chat,
    )
    yield Requirement(
        "data.train_split",
        "a Hub id or a directory as data.train",
        "data.train",
        data.train != IN_MEMORY_TRAIN and not Path(data.train).is_file(),
    )
    yield Requirement(
        "data.eval_split",
        "a Hub id or a directory as data.eval",
        "data.eval",
        data.eval not in (None, IN_MEMORY_EVAL) and not Path(str(data.eval)).is_file(),
    )
    yield Requirement(
        "model.revision",
        "a Hub id as model.name",
        "model.name",
        not Path(config.model.name).is_dir(),
    )


def _get_value_and_default(config: Config, key: str) -> tuple[Any, Any]:
    section_name, name = key.split(".")
    section = getattr(config, section_name)
    field = type(section).model_fields[name]
    return getattr(section, name), field.get_default(call_default_factory=True)
