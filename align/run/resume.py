"""Which settings may differ when a run is resumed, or when another run starts from it."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from align.config.parser import SPEC_SECTIONS, flatten_dict
from align.config.schema import Config, SamplingParams
from align.errors import UserError
from reward_models.specs import CALLABLE_PREFIX, DEFAULT_INPUT

logger = logging.getLogger(__name__)

# A recipe's values of these are never replaced, so it cannot resume the run of another recipe.
IDENTITY_SETTINGS = ("output_dir", "model.name", "data.template")
IGNORED_SETTINGS = ("output_dir", "runtime.", "evaluation.", "front.warmup_from", "front.init_from")
# These inputs are compared by content instead, so that their files may move.
DATA_PATH_SETTINGS = ("data.train", "data.eval")
INPUT_PATH_SETTINGS = (*DATA_PATH_SETTINGS, "model.adapter")
# These affect only the held-out scoring at the end of a run.
SCORING_SETTINGS = ("generation.", "front.hypervolume_reference")
# An objective's settings that do not affect its scores.
TRANSPORT_SETTINGS = (
    *("timeout", "retries", "backoff", "batch_size"),
    *("token_env", "concurrency", "threaded"),
)
# A front's weights and reward normalizer are valid only under these settings.
FRONT_SETTINGS = (
    *("model.", "objectives", "lora."),
    *(f"data.{key}" for key in ("template", "system", "chat")),
    *("data.stop_at_end_of_turn", "data.strip_reasoning"),
    *(f"ppo.{key}" for key in SamplingParams.model_fields),
)
# A warm-up also has a critic, an optimizer state and a step count.
WARMUP_SETTINGS = (
    *FRONT_SETTINGS,
    "ppo.advantage",
    *(f"front.{key}" for key in ("route", "warmup_steps", "ideal", "floor")),
)


def inherit_saved_settings(
    config: Config, saved: Config, prefixes: tuple[str, ...] = ("",)
) -> Config:
    """Return `config` with the run's saved value for each setting that the user left unset.

    A shipped recipe's values count as unset, since they change between releases as defaults do.
    Only settings whose key starts with one of `prefixes` are inherited.
    """

    def inherit_fields[Section: BaseModel](section: Section, saved: Any, prefix: str) -> Section:
        if type(section) is not type(saved):
            return section
        updates: dict[str, Any] = {}
        for name, value in section:
            key = f"{prefix}{name}"
            saved_value = getattr(saved, name)
            is_written = name in section.model_fields_set
            is_set = is_written and (key in IDENTITY_SETTINGS or not config.is_default(key, value))
            # A recipe's data moves with the installation.
            is_moved = key in INPUT_PATH_SETTINGS and value and is_missing_path(saved_value)
            if isinstance(value, BaseModel):
                updates[name] = inherit_fields(value, saved_value, f"{key}.")
            elif key.split(".") in SPEC_SECTIONS and value:
                updates[name] = {
                    spec_name: inherit_fields(
                        spec, saved_value.get(spec_name), f"{key}.{spec_name}."
                    )
                    for spec_name, spec in value.items()
                }
            elif key.startswith(prefixes) and not (is_set or is_moved):
                updates[name] = saved_value
        return section.model_copy(update=updates)

    resumed = inherit_fields(config, saved.resolve_defaults(saved.model.revision), "")
    changes = [change for change in _find_changes(resumed, config) if change[0] != "model.revision"]
    if assignments := [f"{key}={value!r:.60}" for key, value, _ in changes]:
        logger.info(f"Keeping the run's saved settings: {', '.join(assignments)}")
    return resumed


def is_missing_path(name: str | None) -> bool:
    """Return whether `name` is a local path, as opposed to a Hub id, that does not exist."""
    return name is not None and Path(name).is_absolute() and not Path(name).exists()


def validate_resume_changes(
    run_path: Path, saved: Config, config: Config, *, is_finished: bool, saved_steps: int
) -> None:
    for key, saved_value, value in _find_changes(saved, config):
        if key == "front.rounds":
            is_allowed = config.total_steps >= saved_steps
        else:
            is_allowed = key in DATA_PATH_SETTINGS or (
                not is_finished and (key in INPUT_PATH_SETTINGS or key.startswith(SCORING_SETTINGS))
            )
        if not is_allowed:
            raise UserError(
                f"{run_path} holds a run with {key}={saved_value}, not {value}. A resumed run may "
                "only raise front.rounds: undo the change, or choose another output_dir."
            )


def validate_warmup_changes(run_path: Path, saved: Config, config: Config) -> None:
    for key, saved_value, value in _find_changes(saved, config):
        if key.startswith(WARMUP_SETTINGS):
            raise UserError(
                f"front.warmup_from={run_path} was warmed up with {key}={saved_value}, not "
                f"{value}. Use its value, or unset front.warmup_from."
            )


def validate_front_changes(run_path: Path, saved: Config, config: Config) -> None:
    for key, saved_value, value in _find_changes(saved, config):
        if key.startswith(FRONT_SETTINGS) or (key, value) == ("front.route", "hyper"):
            raise UserError(
                f"front.init_from={run_path} was trained with {key}={saved_value}, not {value}. "
                "Use its value, or unset front.init_from."
            )


def _find_changes(saved: Config, config: Config) -> Iterator[tuple[str, Any, Any]]:
    """Yield the key, saved value and new value of each change that could affect training."""
    configs = [each.resolve_data(bool(saved.data.conversational)) for each in (saved, config)]
    saved_values, values = (
        flatten_dict(each.resolve_defaults(each.model.revision).model_dump(mode="json"))
        | {"objectives": list(each.objectives)}
        for each in configs
    )
    for key in dict.fromkeys(["objectives", *saved_values, *values]):
        pair = saved_values.get(key), values.get(key)
        if not key.startswith(IGNORED_SETTINGS) and not _is_equivalent(key, *pair):
            yield key, *pair


def _is_equivalent(key: str, saved_value: Any, value: Any) -> bool:
    match key.split("."):
        case [
            "objectives",
            _,
            "function",
        ]:  # it may move: the fingerprint compares scores
            if any(str(each).startswith(CALLABLE_PREFIX) for each in (saved_value, value)):
                return True
            return Path(str(saved_value)).name == Path(str(value)).name
        case ["objectives", _, name] if name in TRANSPORT_SETTINGS:
            return True
        case ["objectives", _, "input"] if value is None:  # a saved config may hold the default
            return saved_value in (None, list(DEFAULT_INPUT))
    return saved_value == value
