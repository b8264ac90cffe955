"""The held-out examples that the report quotes."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from align.config.schema import DataConfig
from align.data.conversations import (
    add_system_prompt,
    get_source_text,
    get_target_text,
    make_message,
)
from align.errors import UserError
from align.evaluation.results import EvaluationResults
from align.utils.templates import fill_template
from reward_models.interface import Message

SAMPLE_COUNT = 8
LOWEST_COUNT = 3  # for each slot and objective


class DisplayedExample(NamedTuple):
    row: int  # an index on axis B of the results
    source: str
    messages: list[Message]  # with the system prompt, and before truncation
    target: str  # empty if the data has none


def list_samples(results: EvaluationResults, config: DataConfig) -> list[DisplayedExample]:
    rows = range(min(SAMPLE_COUNT, len(results.rows)))
    return [_make_example(results, row, config) for row in rows]


def list_lowest_scoring(
    results: EvaluationResults, config: DataConfig
) -> list[list[list[DisplayedExample]]]:
    """Return the lowest-scoring examples by slot and objective, without the unscored ones."""
    scores_SKB = results.rollout_results.scores_SBK[results.slot_indices].swapaxes(1, 2)
    return [
        [
            [
                _make_example(results, row, config)
                for row in np.argsort(scores_B, kind="stable")[:LOWEST_COUNT].tolist()
                if not np.isnan(scores_B[row])
            ]
            for scores_B in scores_KB
        ]
        for scores_KB in scores_SKB
    ]


def _make_example(results: EvaluationResults, index: int, config: DataConfig) -> DisplayedExample:
    row = results.rows[index]
    source = row[config.source_column]
    text = get_source_text(source)
    messages = source if isinstance(source, list) else [make_message("user", source)]
    system_prompt = fill_template(config.system or "", row | {config.source_column: text})
    target = ""
    with suppress(UserError):  # a column that no metric reads may hold something other than text
        target = get_target_text(row, config.reference_column).strip()
    return DisplayedExample(index, text, add_system_prompt(messages, system_prompt), target)
