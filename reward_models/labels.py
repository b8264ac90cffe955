"""Labelled examples: preference pairs, or single completions with a faithfulness label."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from align.errors import UserError
from reward_models.interface import RewardInput
from reward_models.specs import ModelSpec, Spec

# In a trained reward model's directory: the hashes of its training sources, which audits skip.
TRAINED_SOURCES_FILE = "trained_posts.txt"


class LabelledExample(NamedTuple):
    source_hash: str
    inputs: tuple[RewardInput, ...]  # (chosen, rejected), or the one that `is_faithful` labels
    is_faithful: bool | None = None


def get_reward_inputs(examples: Sequence[LabelledExample]) -> list[RewardInput]:
    return [item for example in examples for item in example.inputs]


def split_by_source(
    examples: Sequence[LabelledExample], heldout_fraction: float
) -> tuple[list[LabelledExample], list[LabelledExample]]:
    """Return the training and the held-out examples. The split ignores row order."""
    hashes = sorted({example.source_hash for example in examples})
    heldout_hashes = set(hashes[: max(1, round(heldout_fraction * len(hashes)))])
    if len(heldout_hashes) == len(hashes):
        raise UserError(
            f"--heldout {heldout_fraction:g} of {len(hashes)} sources leaves none to train on. "
            "Add pairs on other sources, or lower --heldout."
        )
    return (
        [example for example in examples if example.source_hash not in heldout_hashes],
        [example for example in examples if example.source_hash in heldout_hashes],
    )


def read_trained_sources(spec: Spec) -> list[str]:
    """Return the hashes of the sources that an objective is known to have been trained on."""
    if isinstance(spec, ModelSpec) and (path := Path(spec.model, TRAINED_SOURCES_FILE)).is_file():
        return path.read_text().split()
    return []
