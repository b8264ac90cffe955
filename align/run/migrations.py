"""Reads the config.yaml of any format version, with the values that its run was trained with.

A behaviour that changes becomes a setting whose default is the new value. Its old value goes here.
"""

import copy
import re
from pathlib import Path
from typing import Any

from align.config.parser import read_settings
from align.errors import UserError
from align.run.records import FORMAT_VERSION

# This exact line identifies a directory as a run, including those of earlier releases.
CONFIG_HEADER = "# The resolved settings of a pareto-align run.\n"
VERSION_KEY = "format_version"  # format 1 does not have it

# By section: format 1's value of each setting that it may lack, where the default differs.
FORMAT_1_SETTINGS: dict[str, dict[str, Any]] = {
    "data": {
        "csv_quoting": True,
        "directory_reader": "datasets",
        "chat_template_kwargs": {"enable_thinking": None, "date_string": None},
        "stop_at_end_of_turn": False,
        "strip_reasoning": False,
        "allow_chat_markup": True,
    },
    "ppo": {"strip_leading_space": True},
    "front": {"cooldown_rounds": 0},
}
# The `data` settings of a run, in either format, that was saved before conversations existed.
TEXT_ONLY_SETTINGS = {"conversational": False, "task": "summarization"}
# As FORMAT_1_SETTINGS, for objectives and judges, by type.
FORMAT_1_SPEC_SETTINGS: dict[str, dict[str, Any]] = {
    "classifier": {"clip_outliers": False, "legacy_scoring": True},
    "embedding": {"clip_outliers": False, "legacy_scoring": True},
    "entailment": {"clip_outliers": False, "legacy_scoring": True, "windows": False},
    "python": {"clip_outliers": False},
    "http": {"clip_outliers": False},
}
# Format 1 ignored a template field's `!conversion` and `:spec`, which are now part of its name.
FORMAT_1_FIELD_PATTERN = re.compile(r"\{\{|\}\}|(\{[^{}!:]+)[!:][^{}]*\}")


def is_saved_config(path: Path) -> bool:
    """Return whether a run wrote this file, or the file that it is a copy of."""
    with path.open("rb") as file:
        return file.readline(2 * len(CONFIG_HEADER)).strip() == CONFIG_HEADER.strip().encode()


def read_saved_settings(path: Path, migrate: bool = True) -> dict[str, Any]:
    """Return the settings of a run's config.yaml. `migrate` adds those that its format lacks."""
    settings = read_settings(path)
    version = settings.pop(VERSION_KEY, 1)
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} has {VERSION_KEY}={version}: it was written by a newer pareto-align. "
            "Upgrade to read it."
        )
    if migrate and version == 1:
        _migrate_format_1(settings)
    if migrate and isinstance(data := settings.get("data"), dict):
        settings["data"] = TEXT_ONLY_SETTINGS | data
    return settings


def _migrate_format_1(settings: dict[str, Any]) -> None:
    for name, values in FORMAT_1_SETTINGS.items():
        _migrate_section(settings.setdefault(name, {}), values)
    judges = _as_dict(settings.get("evaluation")).get("judges")
    for spec in [*_as_dict(settings.get("objectives")).values(), *_as_dict(judges).values()]:
        _migrate_section(spec, FORMAT_1_SPEC_SETTINGS.get(str(_as_dict(spec).get("type")), {}))


def _migrate_section(section: Any, values: dict[str, Any]) -> None:
    section = _as_dict(section)
    section |= copy.deepcopy(values) | section
    for name in section.keys() & {"template", "input"}:
        section[name] = _migrate_template(section[name])


def _migrate_template(template: Any) -> Any:
    if isinstance(template, list):
        return [_migrate_template(item) for item in template]
    if not isinstance(template, str):
        return template
    return FORMAT_1_FIELD_PATTERN.sub(lambda m: f"{m[1]}}}" if m[1] else m[0], template)


def _as_dict(section: Any) -> dict[str, Any]:
    """A section that is not a mapping is left for the schema to report."""
    return section if isinstance(section, dict) else {}
