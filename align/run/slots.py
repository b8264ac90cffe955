"""A front's slots, of a finished run or of a snapshot: their preferences and their files."""

from numpy.typing import NDArray

from align.config.schema import Config
from align.lora.peft_files import save_adapter
from align.lora.weights import Adapters, slice_adapters, sum_adapters
from align.pareto.rays import lattice
from align.pareto.spacing import ArcLength
from align.run.directory import RunDirectory
from align.run.front import FrontRecord


def get_slot_preferences(config: Config, arc_length_cdf: ArcLength) -> NDArray:
    if config.uses_surf:
        return arc_length_cdf.even_preferences(config.front.slots)
    return lattice(len(config.objectives), config.front.slots)


def save_slot_adapters(
    run: RunDirectory,
    front: FrontRecord,
    adapters: Adapters,
    initial_adapter: Adapters,
    config: Config,
    revision: str | None,
) -> None:
    """Each slot's file holds the ranks of `initial_adapter`, then its trained ranks."""
    metadata = config, revision, front.invocation
    for slot, point in enumerate(front.points):
        adapter = sum_adapters([initial_adapter, slice_adapters(adapters, slice(slot, slot + 1))])
        save_adapter(run.path / point.adapter, adapter, *metadata)
    if initial_adapter:
        save_adapter(run.initial_adapter_directory, initial_adapter, *metadata)
