"""The built-in measures of completions, which reports show and constraints can bound."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from align.config.constraints import MeasureName
from align.data.conversations import Source, get_source_text
from align.evaluation.text_metrics import compute_copy_rates, compute_repetition
from align.rollout.results import RolloutResults


def compute_measure(
    name: MeasureName, results: RolloutResults, sources: Sequence[Source]
) -> NDArray:
    """Return `values_SB`. `sources` has one item for each index of axis B."""
    match name:
        case "kl":
            values_SB = results.kl_SB
        case "length":
            values_SB = results.lengths_SB
        case "cut_off_rate":
            values_SB = results.is_truncated_SB
        case "copy_rate":
            pairs = zip(map(get_source_text, sources), results.completions_SB.T, strict=True)
            values_SB = np.transpose([compute_copy_rates(*pair) for pair in pairs])
        case "repetition":
            values_SB = np.vectorize(compute_repetition, otypes=[float])(results.completions_SB)
    return values_SB.astype(float)
