"""The paths of a run directory, and reading and writing its files."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from align.config.parser import build_config
from align.config.schema import Config, RuntimeConfig
from align.data.hashes import format_hashes, hash_source
from align.data.readers import InMemoryDataset, Row
from align.data.skipped_rows import SkippedRows
from align.data.splits import DataSplits, load_splits
from align.errors import UserError, format_suggestion
from align.run.evaluation import Diagnostic
from align.run.fingerprint import Fingerprint
from align.run.front import FrontRecord
from align.run.migrations import CONFIG_HEADER, VERSION_KEY, is_saved_config, read_saved_settings
from align.run.records import FORMAT_VERSION
from align.run.resume import (
    FRONT_SETTINGS,
    WARMUP_SETTINGS,
    inherit_saved_settings,
    validate_front_changes,
    validate_resume_changes,
    validate_warmup_changes,
)
from align.run.typed_rows import write_typed_rows
from align.utils.files import to_json, wrap_read_errors, wrap_write_errors, write_text

MAX_CHECKPOINTS = 2
SNAPSHOT_NAME_PATTERN = re.compile(r"step-(\d+)-[0-9a-f]+")
LEAKED_ROW_REASON = "have a held-out source that was already trained on"


class ResultsDirectory:
    """Completions of held-out prompts, and the summary and report derived from them."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.heldout_path = self.path / "heldout.jsonl"
        self.completions_path = self.path / "answers.jsonl"
        self.rescored_path = self.path / "rescored.jsonl"
        self.evaluation_path = self.path / "evaluation.json"
        self.completions_csv_path = self.path / "answers.csv"
        self.front_csv_path = self.path / "front.csv"
        self.svg_path = self.path / "front.svg"
        self.report_path = self.path / "report.html"

    def load_diagnostics(self) -> list[Diagnostic]:
        with wrap_read_errors(self.evaluation_path) as path:
            stored = json.loads(path.read_bytes())["findings"] if path.exists() else []
            return [Diagnostic.model_validate(diagnostic) for diagnostic in stored]

    def load_point_diagnostics(self, *names: str) -> list[Diagnostic]:
        """Return the diagnostics that concern any of the named points, or the run as a whole."""
        return [d for d in self.load_diagnostics() if not d.points or set(names) & set(d.points)]


class RunDirectory(ResultsDirectory):
    def __init__(self, path: Path | str) -> None:
        super().__init__(path)
        self.config_path = self.path / "config.yaml"
        self.metrics_path = self.path / "metrics.jsonl"
        self.trained_sources_path = self.path / "trained.txt"
        self.front_path = self.path / "front.json"
        self.verification_path = self.path / "verification.safetensors"
        self.fingerprint_path = self.path / "fingerprint.json"
        self.layout_path = self.path / "layout.json"
        self.snapshots_directory = self.path / "snapshots"
        self.history_directory = self.path / "history"
        self.evals_directory = self.path / "evals"
        self.trackers_directory = self.path / "trackers"
        self.checkpoints_directory = self.path / "checkpoints"
        self.warmup_path = self.checkpoints_directory / "warmup.safetensors"
        self.adapters_directory = self.path / "adapters"
        self.initial_adapter_directory = self.adapters_directory / "start"
        self.hypernetwork_path = self.adapters_directory / "hyper.safetensors"

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.path)!r})"

    @property
    def name(self) -> str:
        """The directory's name or, for a snapshot, its run's name and its step."""
        path = self.path.resolve()
        match = SNAPSHOT_NAME_PATTERN.fullmatch(path.name)
        if match and path.parent.name == self.snapshots_directory.name:
            return f"{path.parents[1].name}-step-{int(match[1])}"
        return path.name

    def read_config(self, overrides: Mapping[str, Any] | None = None) -> Config:
        if not self.config_path.is_file():
            raise UserError(f"{self.path} has no config.yaml. Pass a run directory.")
        settings = read_saved_settings(self.config_path) | {"output_dir": str(self.path)}
        return build_config(settings, overrides, "run")

    def dump_settings(self) -> str:
        """Return the config as JSON, with absolute paths and without `output_dir`."""
        return self.read_config().model_dump_json(exclude={"output_dir"})

    def has_started(self) -> bool:
        """Return whether training wrote to this directory, which a copied config.yaml lacks."""
        paths = self.heldout_path, self.checkpoints_directory, self.front_path
        return any(path.exists() for path in paths)

    def read_front(self) -> dict[str, Any]:
        """Return front.json as a plain dict, for users. Library code calls `load_front`."""
        if not self.front_path.is_file():
            raise UserError(
                f"{self.path} has no front.json. Pass a run directory, or finish its training."
            )
        with wrap_read_errors(self.front_path):
            front = json.loads(self.front_path.read_bytes())
            is_newer = front["format_version"] > FORMAT_VERSION
        if is_newer:
            raise UserError(f"{self.path} was written by a newer pareto-align. Upgrade to read it.")
        return front

    def load_front(self) -> FrontRecord:
        with wrap_read_errors(self.front_path):
            return FrontRecord.model_validate(self.read_front())

    def write_front(self, front: FrontRecord) -> None:
        write_text(self.front_path, to_json(front.to_dict(), indent=1))

    def get_results_directory(self, name: str | None) -> ResultsDirectory:
        """Return the run's own results, or those of an `eval --data`."""
        if name is None:
            return self
        evaluation_paths = {
            path.parent.name: path
            for path in self.evals_directory.glob(f"*/{self.evaluation_path.name}")
        }
        if name not in evaluation_paths:
            hint = "Run `align eval` with --data first."
            if evaluation_paths:
                hint = format_suggestion(name, evaluation_paths)
            if other_step := self._find_results_of_other_step(name):
                hint = f"They are of another step: pass {other_step} as the run, or evaluate again."
            raise UserError(f"{self.evals_directory} has no results named {name}. {hint}")
        with wrap_read_errors(evaluation_paths[name]) as path:
            is_stale = json.loads(path.read_bytes())["steps"] != self.load_front().steps
        if is_stale:
            raise UserError(
                f"{self.path} was trained further after {name}. Run `align eval` again."
            )
        return ResultsDirectory(self.evals_directory / name)

    def _find_results_of_other_step(self, name: str) -> Path | None:
        """Return the latest snapshot of the same run that has the results `name`."""
        is_snapshot = self.path.parent.name == self.snapshots_directory.name
        snapshots_directory = self.path.parent if is_snapshot else self.snapshots_directory
        paths = snapshots_directory.glob(f"step-*/{self.evals_directory.name}/*")
        return max((path.parents[1] for path in paths if path.name == name), default=None)

    def load_fingerprint(self) -> Fingerprint | None:
        """Return None if the run has none, as in format 1."""
        try:
            return Fingerprint.model_validate_json(self.fingerprint_path.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise UserError(
                f"{self.fingerprint_path} is corrupt. Restore it, or delete it to resume without "
                "checking that the rewards and the base weights are unchanged."
            ) from error

    def write_fingerprint(self, fingerprint: Fingerprint) -> None:
        write_text(self.fingerprint_path, to_json(fingerprint.to_dict()))

    def read_trained_hashes(self) -> set[str]:
        path = self.trained_sources_path
        return set(path.read_text().split()) if path.exists() else set()

    def was_trained_on(self, sources: list[str]) -> list[bool]:
        """Return whether each source is known to be in the run's training set."""
        trained_hashes = self.read_trained_hashes()
        return [hash_source(source) in trained_hashes for source in sources]

    def read_earlier_hashes(self, config: Config) -> set[str]:
        """Return the hashes of the sources that the weights which training starts from saw."""
        if self.count_saved_steps():
            return self.read_trained_hashes()
        origins = config.model.adapter, config.front.warmup_from, config.front.init_from
        directories = [Path(p) for p in origins if p]
        directories += [p.parents[1] for p in directories if p.parent.name == "adapters"]  # a slot
        return set().union(*(RunDirectory(path).read_trained_hashes() for path in directories))

    def load_splits(
        self, config: Config, datasets: Mapping[str, InMemoryDataset] | None = None
    ) -> DataSplits:
        """Return the config's data, without held-out rows that were already trained on."""
        splits = load_splits(config.data, datasets)
        hashes = self.read_earlier_hashes(config)
        column = config.data.source_column
        heldout = [row for row in splits.heldout if hash_source(row[column]) not in hashes]
        if not heldout:
            raise UserError(
                f"model.adapter={config.model.adapter} or {self.path} was trained on every "
                "held-out source. Set data.eval to other examples."
            )
        skipped_rows = SkippedRows({LEAKED_ROW_REASON: len(splits.heldout) - len(heldout)})
        return replace(splits, heldout=heldout, skipped_rows=splits.skipped_rows + skipped_rows)

    def get_checkpoint_path(self, step: int) -> Path:
        return self.checkpoints_directory / f"step-{step:08d}.safetensors"

    def list_checkpoints(self) -> list[Path]:
        """Return the checkpoints, newest first."""
        return sorted(self.checkpoints_directory.glob("step-*.safetensors"), reverse=True)

    def count_saved_steps(self) -> int:
        steps = [int(path.stem.removeprefix("step-")) for path in self.list_checkpoints()]
        return max([*steps, self.load_front().steps if self.front_path.exists() else 0])

    def prune_checkpoints(self) -> None:
        partial_paths = [
            *self.checkpoints_directory.glob(".*.partial"),
            *self.checkpoints_directory.glob(".tmp*"),
        ]
        for path in [*self.list_checkpoints()[MAX_CHECKPOINTS:], *partial_paths]:
            path.unlink()

    def is_finished(self, config: Config | None = None) -> bool:
        """Return whether the front has all the steps of `config`, by default the run's own."""
        if not self.front_path.exists():
            return False
        front = self.load_front()
        return not front.checkpoint and front.steps == (config or self.read_config()).total_steps

    @contextmanager
    def acquire_lock(self, timeout_seconds: float = 0) -> Iterator[None]:
        """A negative `timeout_seconds` waits indefinitely."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock").acquire(timeout_seconds)
        except Timeout as error:
            raise UserError(
                f"another process is training or scoring {self.path}. Wait for it, stop it, or "
                "choose another output_dir."
            ) from error
        except OSError as error:
            raise UserError(f"cannot write to {self.path}: {error}") from error
        with lock:
            yield

    def get_runtime_config(self, config: Config) -> RuntimeConfig:
        """Return the runtime settings to resume with, which the processes need to connect."""
        if not (self.list_checkpoints() and self.config_path.is_file()):
            return config.runtime
        return inherit_saved_settings(config, self.read_config(), ("runtime.",)).runtime

    def validate_resume_config(self, config: Config) -> Config:
        """Return the config to train with, or raise if it conflicts with existing files."""
        if not (self.config_path.is_file() and is_saved_config(self.config_path)):
            paths = (path for path in vars(self).values() if path != self.path)
            if existing_path := next((path for path in paths if path.exists()), None):
                raise UserError(
                    f"{existing_path} is not part of a run, and would be overwritten. "
                    "Choose another output_dir."
                )
        if not (
            self.list_checkpoints() or self.front_path.exists() or self.adapters_directory.exists()
        ):
            if config.front.init_from:
                return RunDirectory(config.front.init_from).validate_refinement_config(config)
            warmup_run = RunDirectory(config.front.warmup_from or self.path)
            if config.front.warmup_from and warmup_run.warmup_path.is_file():
                return inherit_saved_settings(config, warmup_run.read_config(), WARMUP_SETTINGS)
            return config
        saved = self.read_config()
        if config.front.init_from and not saved.front.init_from:
            raise UserError(
                f"{self.path} holds a run that did not start from front.init_from="
                f"{config.front.init_from}. Choose another output_dir for the new run."
            )
        config = inherit_saved_settings(config, saved)
        config = config.resolve_defaults(config.model.revision or saved.model.revision)
        is_finished = self.is_finished(config)
        validate_resume_changes(
            self.path, saved, config, is_finished=is_finished, saved_steps=self.count_saved_steps()
        )
        if not self.list_checkpoints() and not is_finished:
            raise UserError(
                f"{self.checkpoints_directory} is empty, so the run cannot resume. "
                "Choose another output_dir."
            )
        return config

    def validate_refinement_config(self, config: Config) -> Config:
        """Return the config with which another run can start from this run's front."""
        if not self.is_finished():
            raise UserError(
                f"front.init_from={self.path} is not a finished run. Pass a run directory, or "
                "finish its training."
            )
        saved = self.read_config()
        config = inherit_saved_settings(config, saved, (*FRONT_SETTINGS, "front.route"))
        config = config.resolve_defaults(config.model.revision or saved.model.revision)
        validate_front_changes(self.path, saved, config)
        return config

    def get_warmup_checkpoint(self, config: Config) -> Path:
        """Return the warm-up's checkpoint, if a run with this config can resume from it."""
        if not self.warmup_path.is_file():
            raise UserError(
                f"front.warmup_from: {self.warmup_path} does not exist. "
                "Pass a run that has finished its warm-up."
            )
        if self.read_config().front.init_from:
            raise UserError(
                f"front.warmup_from={self.path} started from front.init_from, so it has no "
                "warm-up. Pass it as front.init_from."
            )
        validate_warmup_changes(self.path, self.read_config(), config)
        return self.warmup_path

    def write_config(self, config: Config) -> None:
        settings = {VERSION_KEY: FORMAT_VERSION} | config.model_dump(mode="json")
        text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
        write_text(self.config_path, CONFIG_HEADER + text)

    def get_archive_path(self) -> Path:
        return self.history_directory / f"step-{self.load_front().steps:08d}"

    def archive_results(self) -> Path:
        """Copy the finished front into `history_directory`, as a run that cannot be resumed."""
        archive_path = self.get_archive_path()
        if archive_path.exists():
            return archive_path
        partial_path = archive_path.with_name(f".{archive_path.name}.partial")
        excluded = {self.checkpoints_directory, self.trackers_directory}
        excluded |= {self.history_directory, self.snapshots_directory}
        paths = {*vars(self).values(), *self.path.glob("heldout.*jsonl")} - {self.path, *excluded}
        with wrap_write_errors(archive_path):
            try:
                shutil.rmtree(partial_path, ignore_errors=True)
                partial_path.mkdir(parents=True)
                for path in paths:
                    if path.parent == self.path and path.exists():
                        copy = shutil.copytree if path.is_dir() else shutil.copy2
                        copy(path, partial_path / path.name)
                archive = RunDirectory(partial_path)
                if archive.dump_settings() != self.dump_settings():
                    archive.write_config(self.read_config())  # config.yaml has relative paths
                partial_path.rename(archive_path)
            finally:
                shutil.rmtree(partial_path, ignore_errors=True)
        return archive_path

    def initialize_files(
        self, config: Config, splits: DataSplits, metrics_path: Path, step: int
    ) -> None:
        """Record the config and the data, and copy the first `step` lines of `metrics_path`."""
        self.write_config(config.resolve_data(splits.is_conversational(config.data)))
        write_typed_rows(self.heldout_path, splits.heldout)
        hashes = format_hashes(splits.trained_hashes, self.read_earlier_hashes(config))
        write_text(self.trained_sources_path, hashes)
        self.copy_metrics(metrics_path, step)

    def copy_metrics(self, metrics_path: Path, step: int) -> None:
        lines = metrics_path.read_bytes().splitlines(keepends=True) if metrics_path.exists() else []
        write_text(self.metrics_path, b"".join(lines[:step]).decode())

    def append_metrics(self, step_metrics: Row) -> None:
        with (
            wrap_write_errors(self.metrics_path),
            self.metrics_path.open("a", encoding="utf-8") as file,
        ):
            print(to_json(step_metrics), file=file, flush=True)
            os.fsync(file.fileno())  # a checkpoint must never be ahead of the log
