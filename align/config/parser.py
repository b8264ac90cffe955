"""Parses YAML settings and overrides into a config, with errors that name the setting."""

import os
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError

from align.config.constraints import ConstraintConfig
from align.config.effects import validate_effects
from align.config.schema import DATA_SUFFIXES, Config
from align.errors import UserError, find_closest_match, format_suggestion
from reward_models.specs import ObjectiveSpec

SPEC_TYPES = {
    spec.model_fields["type"].default: spec for spec in get_args(get_args(ObjectiveSpec)[0])
}
SPEC_SECTIONS = (["objectives"], ["evaluation", "judges"])

MAX_KILOBYTES = 256
MAX_VALUES = 10_000
MAX_DEPTH = 32

MAX_DEPTH_MESSAGE = f"it is nested more than {MAX_DEPTH} levels deep. A config needs only a few."
# YAML 1.1 parses the label `no` as false, 010 as 8, 1:30 as 90 and a path 2025-01-31 as a date.
# These stay strings, which pydantic converts to the field's type.
AMBIGUOUS_SCALAR_PATTERN = re.compile(
    r"(?i)yes|no|on|off|=|[-+]?0[\d_]+|[-+]?[\d_]+:[\d_:.]+|\d{4}-\d\d?-\d\d?([t ].*)?"
)


class _ConfigLoader(yaml.SafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and AMBIGUOUS_SCALAR_PATTERN.fullmatch(value):
            return self.DEFAULT_SCALAR_TAG
        return super().resolve(kind, value, implicit)

    def construct_document(self, node: yaml.Node) -> Any:
        """Validate the document's size with aliases expanded, before constructing it."""
        pending = [(node, 0)]
        value_count = 0
        while pending:
            item, depth = pending.pop()
            if depth > MAX_DEPTH:
                raise ValueError(MAX_DEPTH_MESSAGE)
            if (value_count := value_count + 1) > MAX_VALUES:
                raise ValueError(
                    f"it contains more than {MAX_VALUES} values after alias expansion. "
                    "Keep data in separate files."
                )
            if isinstance(item, yaml.MappingNode):
                _validate_keys([key for key, _ in item.value])
                pending += [(child, depth + 1) for pair in item.value for child in pair]
            elif isinstance(item, yaml.SequenceNode):
                pending += [(child, depth + 1) for child in item.value]
        return super().construct_document(node)


def _validate_keys(keys: list[yaml.Node]) -> None:
    """Reject duplicate keys, of which PyYAML would silently keep the last."""
    seen = set()
    for key in keys:
        line_number = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise ValueError(f"line {line_number} has brackets in place of a key. Quote the text.")
        if key.value in seen:
            raise ValueError(f"line {line_number} repeats {key.value}. Merge the duplicates.")
        seen.add(key.value)


def read_yaml(path: Path) -> Any:
    """Return a YAML file's content, or raise a UserError that names the invalid line."""
    try:
        if path.stat().st_size > MAX_KILOBYTES * 1000:
            raise ValueError(f"it is over {MAX_KILOBYTES} kB. Pass a config, not a data file.")
        with path.open("rb") as file:
            return yaml.load(file, _ConfigLoader)
    except yaml.reader.ReaderError as error:
        cause = f"it is not UTF-8 text at position {error.position}. Save it as UTF-8."
    except yaml.YAMLError as error:
        cause = (
            f"{error}\nIndent with spaces, and put single quotes around text that contains a "
            "colon, a brace or a backslash."
        )
    except RecursionError:
        cause = MAX_DEPTH_MESSAGE
    except (OSError, ValueError) as error:
        cause = str(error)
    raise UserError(f"cannot read {path} as YAML: {cause}")


def read_settings(path: Path) -> dict[str, Any]:
    """Return a config file's settings, with input paths resolved against its directory."""
    settings = read_yaml(path)
    if not isinstance(settings, dict):
        raise UserError(f"{path} must be a mapping, such as `output_dir: runs/my-front`.")
    return resolve_settings(settings, path.parent)


def resolve_settings(settings: Mapping[str, Any], base_directory: Path) -> dict[str, Any]:
    """Return a copy of the settings, with input paths resolved against `base_directory`."""
    # A section whose lines are all commented out parses as null.
    return {
        k: _resolve_paths(str(k), v, base_directory) for k, v in settings.items() if v is not None
    }


def build_config(
    settings: dict[str, Any],
    overrides: Mapping[str, Any] | None,
    author: Literal["user", "recipe", "run"],
    read_run_config: Callable[[Path], Config | None] = lambda output_dir: None,
) -> Config:
    """Apply `overrides` to `settings`, which `author` wrote, and validate the result."""
    overridden: dict[str, Any] = {}
    for key, value in (overrides or {}).items():
        for target in (settings, overridden):
            _set_nested_value(target, key, _resolve_paths(key, value, Path.cwd()))
    has_adapter = flatten_dict(overridden).get("model.adapter")
    if author == "recipe" and has_adapter and not _has_key(overridden, "lora.scope"):
        _set_nested_value(settings, "lora.scope", "all")  # response scope excludes an adapter
    try:
        config = Config.model_validate(settings)
    except ValidationError as error:
        raise UserError(
            "\n".join(dict.fromkeys(map(_format_validation_error, error.errors())))
        ) from error
    is_overridden = partial(_has_key, overridden)
    is_written = partial(_has_key, settings)
    validate_effects(
        config, is_written if author == "user" else is_overridden, is_overridden, read_run_config
    )
    if config.front.init_from:
        front = config.front.model_copy(update={"warmup_steps": 0, "warmup_from": None})
        config = config.model_copy(update={"front": front})
    config.record_defaults(is_set=is_overridden if author == "recipe" else is_written)
    return config


def flatten_dict(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings under dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        name = f"{prefix}{key}"
        flat |= flatten_dict(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat


def iterate_config_fields(
    model: type[BaseModel] = Config, prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Yield each setting's dotted key and pydantic field."""
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from iterate_config_fields(field.annotation, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", field


def normalize_key(key: str) -> str:
    """Replace hyphens with underscores, except in names that the user chose, like objectives'."""
    mapping_keys = {
        k for k, field in iterate_config_fields() if get_origin(field.annotation) is dict
    }
    parts: list[str] = []
    for part in key.split("."):
        parts.append(part if ".".join(parts) in mapping_keys else part.replace("-", "_"))
    return ".".join(parts)


def _has_key(settings: Any, key: str) -> bool:
    for name in key.split("."):
        if not isinstance(settings, dict) or name not in settings:
            return False
        settings = settings[name]
    return True


def _set_nested_value(settings: dict[str, Any], key: str, value: Any) -> None:
    *sections, field_name = key.split(".")
    for section in sections:
        settings = settings.setdefault(section, {})
        if not isinstance(settings, dict):
            raise UserError(f"cannot set {key}: {section} is a value, not a section.")
    settings[field_name] = value


def _resolve_paths(key: str, value: Any, base_directory: Path) -> Any:
    """Return a copy with input paths made absolute, in which no two sections share a mapping."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, Mapping):
        # A judge's model is a name on its server, even if it looks like a path.
        remote_names = ["model"] if value.get("type") == "judge" else []
        return {
            name: item
            if name in remote_names
            else _resolve_paths(f"{key}.{name}", item, base_directory)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [_resolve_paths(key, item, base_directory) for item in value]
    if not isinstance(value, str) or not value:
        return value
    try:
        return _resolve_path(key.split("."), value, base_directory)
    except (OSError, RuntimeError, ValueError) as error:
        raise UserError(f"{key}={value!r:.80} is not a valid path: {error!s:.80}") from error


def _resolve_path(parts: list[str], value: str, base_directory: Path) -> str:
    """Hub ids, and the names of modules and metrics, are returned unchanged."""
    match ["spec", parts[-1]] if parts[:-2] in SPEC_SECTIONS else parts:
        case ["output_dir"]:
            return str(Path(value).expanduser())
        case ["front", "warmup_from" | "init_from"]:
            return str((base_directory / Path(value).expanduser()).resolve())
        case ["spec", "function"] if ".py:" in value:
            file, _, function = value.rpartition(":")
            return f"{(base_directory / Path(file).expanduser()).resolve()}:{function}"
        case (
            ["model", "name" | "adapter"]
            | ["data", "train" | "eval"]
            | ["spec", "model"]
            | ["evaluation", "metrics"]
        ):
            path = base_directory / Path(value).expanduser()
            if path.exists() or value[0] in "./~" or path.suffix.lower() in DATA_SUFFIXES:
                return str(path.resolve())
    return value


def _format_validation_error(error: Any) -> str:
    parts = [str(part) for part in error["loc"]]
    known_keys = [*Config.model_fields, *(key for key, _ in iterate_config_fields())]
    if parts[-1:] == ["[key]"]:
        return (
            f"{'.'.join(parts[:-1])} is not a valid name. Use letters, digits, _ and -, and quote "
            "a name that is a number."
        )
    for section in SPEC_SECTIONS:
        end = len(section) + 1
        if parts[: end - 1] == section and len(parts) > end:
            reward_type = parts.pop(end)  # pydantic inserts the union's tag into the location
            prefix = ".".join([*parts[:end], ""])
            known_keys = [key for key, _ in iterate_config_fields(SPEC_TYPES[reward_type], prefix)]
            parts = parts[: end + 1]  # it also appends the union member that it tried
    if parts[:1] == ["constraints"] and len(parts) > 2:
        prefix = f"constraints.{parts[1]}."
        known_keys = [key for key, _ in iterate_config_fields(ConstraintConfig, prefix)]
    key = ".".join(parts)
    raw_value = error["input"]
    assignment = f"{key}={reprlib.repr(raw_value)}"
    match error["type"]:
        case "extra_forbidden" if key in known_keys:
            return f"{key} has a dot in its name. In a file, indent a setting under its section."
        case "extra_forbidden":
            return f"{key} is not a setting. {_suggest_key(key, known_keys)}"
        case "missing":
            return f"{key} is required. Add it to the config."
        case "union_tag_not_found":
            return f"{key}.type is required. Choose from: {', '.join(SPEC_TYPES)}."
        case "union_tag_invalid":
            tag = error["ctx"]["tag"]
            return f"{key}.type={tag!r:.40} is not a type. {format_suggestion(tag, SPEC_TYPES)}"
        case "literal_error":
            choices = re.findall(r"'(.*?)'", error["ctx"]["expected"])
            return (
                f"{assignment} is not a choice. {format_suggestion(str(raw_value)[:80], choices)}"
            )
        case "string_type" if raw_value is not None:
            return f"{assignment} must be text. Put it in quotes."
        case "model_type" | "model_attributes_type" | "dict_type":
            return f"{assignment} must be a mapping, with one indented `key: value` per line."
        case "value_error":
            message = str(error["ctx"]["error"])
            return message if message.startswith(key) else f"{key}: {message}"
    return f"{assignment}: {error['msg']}."


def _suggest_key(key: str, known_keys: list[str]) -> str:
    """Suggest the same name in another section, or else a similar name in this section."""
    section, _, name = key.rpartition(".")
    if same_name_keys := [other for other in known_keys if other.rpartition(".")[2] == name]:
        return f"Did you mean {' or '.join(same_name_keys)}?"
    # Compare names only: the common section prefix would make any two keys similar.
    siblings = {k.rpartition(".")[2]: k for k in known_keys if k.rpartition(".")[0] == section}
    if closest := find_closest_match(name, siblings):
        return f"Did you mean {siblings[closest]}?"
    return f"Choose from: {', '.join(siblings or Config.model_fields)}."
