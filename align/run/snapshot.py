"""Opens an unfinished run as a snapshot: its newest checkpoint, converted to a run directory.

A snapshot's weights and front.json never change, and its results stay inside it, so a score cannot
be attributed to another step. Creating one takes no lock, and writes only under `snapshots/`.
"""

import atexit
import hashlib
import json
import math
import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import numpy as np
import torch
from torch import Tensor

from align.config.schema import Config, ModelConfig
from align.errors import UserError
from align.lora.grid import LoRAGrid
from align.lora.hypernetwork import LoRAHypernetwork
from align.models.loader import load_base_model
from align.pareto.spacing import ArcLength
from align.run.checkpoint import CorruptCheckpointError, read_checkpoint, read_checkpoint_state
from align.run.directory import RunDirectory
from align.run.front import CheckpointRecord, FrontMetrics, FrontRecord, PointRecord, SlotRecord
from align.run.layout import LayoutRecord, load_layout
from align.run.slots import get_slot_preferences, save_slot_adapters
from align.utils.files import wrap_write_errors


def open_run(path: Path | str, overrides: Mapping[str, Any] | None = None) -> RunDirectory:
    """Return the directory that holds the newest front of the run at `path`.

    `overrides` locate the model, if a snapshot needs it.
    """
    run = RunDirectory(path)
    corrupt_paths: set[Path] = set()
    while checkpoint_path := _find_newest_checkpoint(run, corrupt_paths):
        try:
            snapshot = _get_or_create_snapshot(run, checkpoint_path, overrides)
        except CorruptCheckpointError as error:
            print(f"{checkpoint_path} is corrupt ({error}); skipping it", file=sys.stderr)
            corrupt_paths.add(checkpoint_path)
        except FileNotFoundError:
            if checkpoint_path in run.list_checkpoints():  # otherwise the trainer has pruned it
                raise
        else:
            _print_notice(run, snapshot)
            return snapshot
    if run.front_path.exists():
        # A run that is being extended is locked, and its trainer will replace these adapters.
        archive = RunDirectory(run.get_archive_path())
        if not archive.path.exists() or run.is_finished():
            return run
        print(
            f"{run.path} is unfinished. Using its last finished front, {archive.path}.",
            file=sys.stderr,
        )
        return archive
    if run.has_started():
        raise UserError(
            f"{run.path} has no front.json and no readable checkpoint. Training saves one after "
            "the warm-up and each round, and every runtime.checkpoint_minutes: wait for it, or "
            "resume the run with `align train`."
        )
    return run


def require_unchanged_weights(run: RunDirectory, config: ModelConfig) -> None:
    """A checkpoint holds only updates of the base model and of `model.adapter`."""
    fingerprint = run.load_fingerprint()
    if fingerprint and (keys := fingerprint.find_changed_weights(config)):
        name = config.adapter if keys[0] == "model.adapter" else config.name
        raise UserError(
            f"the weights of {keys[0]}={name} are not those that {run.path} was trained with, so "
            "its checkpoint would give another policy. Restore them."
        )


def _find_newest_checkpoint(run: RunDirectory, excluded_paths: set[Path]) -> Path | None:
    """Return None if the run's front is at least as new."""
    paths = [path for path in run.list_checkpoints() if path not in excluded_paths]
    if paths and run.front_path.exists():
        return paths[0] if paths[0] > run.get_checkpoint_path(run.load_front().steps) else None
    return next(iter(paths), None)


def _print_notice(run: RunDirectory, snapshot: RunDirectory) -> None:
    checkpoint = snapshot.load_front().checkpoint
    assert checkpoint
    config = snapshot.read_config()
    text = (
        f"{run.path} is unfinished. Using its newest checkpoint, step {checkpoint.step} of "
        f"{checkpoint.total_steps}."
    )
    if snapshot.path.parent == run.snapshots_directory:
        text += f" To use this step again, pass {snapshot.path} as the run."
    else:
        text += f" The run is read-only, so {snapshot.path} and its results are deleted on exit."
    if config.front.route == "grid" and checkpoint.step <= config.front.warmup_steps:
        text += " In the warm-up, all slots have the same weights."
    print(text, file=sys.stderr)


def _get_or_create_snapshot(
    run: RunDirectory, checkpoint_path: Path, overrides: Mapping[str, Any] | None
) -> RunDirectory:
    state = read_checkpoint_state(checkpoint_path)
    # A step number recurs if the run is restarted, or resumed with other settings.
    digest = hashlib.sha256((json.dumps(state) + run.dump_settings()).encode()).hexdigest()
    snapshot = RunDirectory(run.snapshots_directory / f"{checkpoint_path.stem}-{digest[:6]}")
    if snapshot.front_path.exists():
        return snapshot
    config = run.read_config(overrides)
    require_unchanged_weights(run, config.model)
    tensors, state = read_checkpoint(checkpoint_path)
    if not os.access(run.snapshots_directory if snapshot.path.parent.exists() else run, os.W_OK):
        temporary_root = mkdtemp(prefix="align-")
        atexit.register(shutil.rmtree, temporary_root, ignore_errors=True)
        snapshot = RunDirectory(Path(temporary_root, run.name, *snapshot.path.parts[-2:]))
    with wrap_write_errors(snapshot.path):
        snapshot.path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=snapshot.path.parent, prefix=".partial-") as temporary:
            staging = RunDirectory(Path(temporary, "staging"))
            staging.write_config(run.read_config())  # with absolute paths
            _copy_inputs(run, staging, state["step"])
            with torch.random.fork_rng(devices=[]):  # a callback may open its own run
                _write_front(staging, config, load_layout(run, config), tensors, state)
            try:
                staging.path.rename(snapshot.path)
            except OSError:
                if not snapshot.front_path.exists():  # otherwise another reader created it first
                    raise
    return snapshot


def _copy_inputs(run: RunDirectory, snapshot: RunDirectory, step: int) -> None:
    paths = run.trained_sources_path, run.fingerprint_path
    for path in filter(Path.exists, [*paths, *run.path.glob("heldout.*jsonl")]):
        shutil.copyfile(path, snapshot.path / path.name)
    snapshot.copy_metrics(run.metrics_path, step)


@torch.no_grad()
def _write_front(
    snapshot: RunDirectory,
    config: Config,
    layout: LayoutRecord,
    tensors: Mapping[str, Tensor],
    state: Mapping[str, Any],
) -> None:
    front = _build_unscored_front(config, layout, state)
    actor: LoRAGrid | LoRAHypernetwork = LoRAGrid(layout.layer_sizes, config.lora)
    if config.front.route == "hyper":
        actor = LoRAHypernetwork(layout.layer_sizes, config.lora, len(config.objectives))
    # As at the end of a run, use the weights' running mean, once the current round has one.
    prefix = "average" if state["evidence"] else "route"
    for key, parameter in actor.get_stored_parameters().items():
        parameter.data = tensors[f"{prefix}.{key}"]
        if isinstance(actor, LoRAGrid):  # the warm-up trains a single slot
            parameter.data = parameter.data.expand(config.front.slots, -1)
    adapters = actor(torch.from_numpy(front.preferences_SK).float(), torch.float32)
    model = config.model
    initial_adapter = load_base_model(model, torch.float32).initial_adapter if model.adapter else {}
    save_slot_adapters(snapshot, front, adapters, initial_adapter, config, model.revision)
    if isinstance(actor, LoRAHypernetwork):
        actor.save(snapshot.hypernetwork_path)
        shutil.copymode(snapshot.config_path, snapshot.hypernetwork_path)
    snapshot.write_front(front)


def _build_unscored_front(
    config: Config, layout: LayoutRecord, state: Mapping[str, Any]
) -> FrontRecord:
    """Without scores there is no measured arc length, so the slots' positions are evenly spaced."""
    names = list(config.objectives)

    def key_by_objective(values_K: list[float]) -> dict[str, float]:
        return dict(zip(names, values_K, strict=True))

    missing = dict.fromkeys(names, math.nan)
    reference = PointRecord(
        name="reference",
        scores=missing,
        standard_errors=missing,
        standard_deviations=missing,
        j=missing,
        j_standard_errors=missing,
        kl=math.nan,
        truncation_rate=math.nan,
        length=math.nan,
        completion_count=0,
    )
    preferences_SK = get_slot_preferences(config, ArcLength(np.array(state["arc"])))
    means, scales, _ = map(key_by_objective, state["calibration"])
    ideal, floor = map(key_by_objective, state["span"])
    return FrontRecord(
        objectives=names,
        reference=reference,
        points=[
            SlotRecord(
                **dict(reference.model_copy(update={"name": f"slot-{slot}"})),
                adapter=f"adapters/slot-{slot}",
                preference=key_by_objective(preference_K),
                position=slot / (len(preferences_SK) - 1) if len(names) == 2 else None,
            )
            for slot, preference_K in enumerate(preferences_SK.tolist())
        ],
        metrics=FrontMetrics(hypervolume=math.nan, spacing_cv=math.nan, gap_ratio=math.nan),
        trade_off=None,
        means=means,
        scales=scales,
        score_ranges=state.get("score_ranges", ()),
        kl_coef=config.ppo.kl_coef,
        missing_eos_penalty=config.ppo.missing_eos_penalty,
        hypervolume_reference=key_by_objective(
            np.full(len(names), config.front.hypervolume_reference).tolist()
        ),
        ideal=ideal,
        floor=floor,
        cdf=state["arc"] if config.front.route == "hyper" and config.uses_surf else None,
        invocation=layout.invocation,
        steps=state["step"],
        rounds=state["rounds"],
        data=layout.data,
        checkpoint=CheckpointRecord(step=state["step"], total_steps=config.total_steps),
        constraints=config.constraints,
    )
