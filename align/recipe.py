"""Loads a config from a YAML file, a run or a shipped recipe, with overrides by dotted key."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from align.config.parser import build_config, read_settings, read_yaml, resolve_settings
from align.config.schema import Config
from align.errors import UserError, format_suggestion
from align.run.migrations import is_saved_config, read_saved_settings
lazy from align.run.directory import RunDirectory

# A wheel ships the checkout's configs/ as align/recipes/ (see pyproject.toml).
RECIPE_DIRECTORY = Path(__file__).with_name("recipes")
if not RECIPE_DIRECTORY.is_dir():
    RECIPE_DIRECTORY = Path(__file__).parents[1] / "configs"
# The digests of the recipes as they ship. An edited one holds the user's own settings.
RECIPE_DIGESTS = {"paper": "56e8dd8b", "quickstart": "56d9c047", "tldr": "2ff2c4e0"}


def list_recipes() -> list[str]:
    return sorted(path.stem for path in RECIPE_DIRECTORY.glob("*.yaml"))


def load_config(
    name: str | Path | Mapping[str, Any], overrides: Mapping[str, Any] | None = None
) -> Config:
    """Load a file, a shipped recipe or a mapping. Overrides are keyed like `ppo.kl_coef`.

    Input paths in the file are relative to it; all others, to the working directory.
    The `output_dir` of a run's own config.yaml is the directory that it is in now.
    """
    if isinstance(name, Mapping):
        return build_config(resolve_settings(name, Path.cwd()), overrides, "user", _read_run_config)
    path = Path(name) if Path(name).is_file() else RECIPE_DIRECTORY / f"{name}.yaml"
    if not path.is_file():
        suggestion = format_suggestion(str(name), list_recipes())
        raise UserError(f"{name} is neither a file nor a shipped recipe. {suggestion}")
    if not is_saved_config(path):
        settings = read_settings(path)
        is_recipe = path.parent.samefile(RECIPE_DIRECTORY) and (
            RECIPE_DIGESTS.get(path.stem) == compute_recipe_digest(path)
        )
        return build_config(
            settings, overrides, "recipe" if is_recipe else "user", _read_run_config
        )
    run = RunDirectory(path.parent)
    is_in_run = path == run.config_path and run.has_started()
    output_dir = Path(str((overrides or {}).get("output_dir", run.path))).expanduser()
    if is_in_run and output_dir.resolve() == run.path.resolve():
        return run.read_config(overrides)
    # Another run starts with today's defaults, or else inherits its own saved values.
    settings = read_saved_settings(path, migrate=False)
    return build_config(settings, overrides, "run" if is_in_run else "user", _read_run_config)


def compute_recipe_digest(path: Path) -> str:
    """Return a hash of the file's values, which ignores its comments and layout."""
    return hashlib.sha256(json.dumps(read_yaml(path), default=str).encode()).hexdigest()[:8]


def _read_run_config(output_dir: Path) -> Config | None:
    run = RunDirectory(output_dir)
    return run.read_config() if run.count_saved_steps() else None
