"""Reads preference pairs and faithfulness labels, for `align reward train` and `audit`."""

import sys
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from align.config.schema import DataConfig
from align.data.columns import find_matching_columns, normalize_column_names
from align.data.conversations import Source, detect_conversations, get_source_text, get_target_text
from align.data.hashes import hash_source
from align.data.options import DEFAULT_READ_OPTIONS, ReadOptions
from align.data.readers import Row, read_rows
from align.data.skipped_rows import SkippedRows
from align.data.splits import parse_source, preprocess_rows
from align.errors import UserError, format_suggestion
from reward_models.interface import RewardInput
from reward_models.labels import LabelledExample
from reward_models.messages import format_transcript
lazy from align.data.prompts import build_messages

DEFAULT_SOURCE_COLUMNS = ("source", "post", "prompt", "text")
TRUE_LABELS = ("true", "yes", "y", "1", "1.0", "faithful")
FALSE_LABELS = ("false", "no", "n", "0", "0.0", "unfaithful")


class ColumnOverrides(NamedTuple):
    """Column names set by the user. A name that is None is detected from the defaults."""

    source: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    summary: str | None = None
    label: str | None = None


class LabelledDataset(NamedTuple):
    name: str
    examples: list[LabelledExample]
    skipped_rows: SkippedRows
    raw_source_hashes: dict[str, str]  # by source hash, that of the text before data.extract

    @property
    def skipped_row_count(self) -> int:
        return self.skipped_rows.total()


def load_labelled_dataset(
    dataset_name: str,
    split: str,
    overrides: ColumnOverrides,
    config: DataConfig | None = None,
    options: ReadOptions = DEFAULT_READ_OPTIONS,
) -> LabelledDataset:
    """Prompts follow the template of `config`. Without one, the source is the prompt, as text."""
    default_sources = [*([config.source_column] if config else []), *DEFAULT_SOURCE_COLUMNS]
    sources = [overrides.source] if overrides.source else default_sources
    formats = _get_candidate_formats(overrides)
    raw_columns = list(config.extract) if config else []
    expected_columns = [*sources, *raw_columns, *chain(*formats.values())]
    if not (rows := read_rows(dataset_name, split, expected_columns, options, keep_empty=True)):
        raise UserError(f"{dataset_name} has no rows. Set --data to labelled completions.")
    skipped_rows = SkippedRows()
    raw_column = None
    if config and raw_columns and _get_present_columns(rows, raw_columns) == raw_columns:
        raw_column = raw_columns[0]
        rows = list(filter(None, preprocess_rows(rows, config, dataset_name, (), skipped_rows)))
        if not rows:
            raise UserError(f"data.extract finds no source in {dataset_name}. Change the pattern.")
    if not (source := next(iter(_get_present_columns(rows, sources)), None)):
        hint = format_suggestion(sources[0], rows[0])
        raise UserError(f"{dataset_name} has no column {sources[0]}. Set --source-column. {hint}")
    format_name = max(formats, key=lambda name: len(_get_present_columns(rows, formats[name])))
    columns = [source, *formats[format_name]]

    config = config or DataConfig(
        train=dataset_name, source_column=source, conversational=False, task="general"
    )
    sources = [row[source] for row in normalize_column_names(rows, [source], dataset_name)]
    config = config.resolve_format(detect_conversations(sources))
    fields = sorted(set(config.prompt_columns) - {config.source_column})
    if missing := sorted({*fields} - {*_get_present_columns(rows, fields)}):
        print(f"{dataset_name} has no {', '.join(missing)}: empty in prompts.", file=sys.stderr)
        rows = [row | dict.fromkeys(missing) for row in rows]
    rows = normalize_column_names(rows, [*columns, *fields], dataset_name)
    examples = _make_examples(
        rows, columns, format_name == "pairs", config, dataset_name, skipped_rows
    )
    raw_source_hashes = {
        hash_source(str(row[source])): hash_source(str(row[raw_column]))
        for row in rows
        if raw_column is not None
    }
    return LabelledDataset(dataset_name, examples, +skipped_rows, raw_source_hashes)


def _get_candidate_formats(overrides: ColumnOverrides) -> dict[str, list[str]]:
    """Return the columns of each file format that the overrides allow."""
    pair_columns = [overrides.chosen or "chosen", overrides.rejected or "rejected"]
    label_columns = [overrides.summary or "summary", overrides.label or "faithful"]
    if overrides.chosen or overrides.rejected:
        return {"pairs": pair_columns}
    if overrides.summary or overrides.label:
        return {"labels": label_columns}
    return {"pairs": pair_columns, "labels": label_columns}


def _get_present_columns(rows: list[Row], columns: Iterable[str]) -> list[str]:
    return [column for column in columns if find_matching_columns(column, rows[0])]


def _make_examples(
    rows: Sequence[Row],
    columns: Sequence[str],
    is_paired: bool,
    config: DataConfig,
    dataset_name: str,
    skipped_rows: SkippedRows,
) -> list[LabelledExample]:
    """`columns` are (source, chosen, rejected) if `is_paired`, else (source, summary, label).

    The template and the objectives receive the source as `config.source_column`.
    """
    examples = []
    completion_columns = columns[1:] if is_paired else columns[1:2]
    for row_number, row in enumerate(rows, start=1):
        location = f"row {row_number} of {dataset_name}"
        source: Source
        if config.conversational:
            source = parse_source(row[columns[0]], config, location)
        else:
            source = _get_text(row, columns[0], location) or ""
        completions = [
            get_target_text(row, column)
            if config.conversational and row[column]
            else _get_text(row, column, location)
            for column in completion_columns
        ]
        label = None if is_paired else _parse_label(row, columns[2], location)
        values = completions if is_paired else [*completions, label]
        if not get_source_text(source).strip():
            skipped_rows[f"have an empty `{columns[0]}`"] += 1
        elif None in values:
            skipped_rows[f"have an empty `{columns[1 + values.index(None)]}`"] += 1
        elif len(set(completions)) < len(completions):
            skipped_rows["have identical completions"] += 1
        else:
            # An objective must not read its label, or mistake the completion for a target.
            fields = {key: row[key] for key in row if key not in columns}
            fields[config.source_column] = source
            inputs = [_make_reward_input(config, fields, str(text)) for text in completions]
            examples.append(LabelledExample(hash_source(source), tuple(inputs), label))
    if not examples:
        raise UserError(
            f"every row of {dataset_name} has an empty cell or identical completions in "
            f"{', '.join(columns)}. Select other columns."
        )
    return examples


def _make_reward_input(config: DataConfig, row: Row, completion: str) -> RewardInput:
    source = get_source_text(row[config.source_column])
    messages = build_messages(config, row, source)
    is_conversational = bool(config.conversational)
    prompt = format_transcript(messages) if is_conversational else messages[-1]["content"]
    has_messages = is_conversational or len(messages) > 1
    return RewardInput(
        prompt, source, completion, [], row, messages if has_messages else None, is_conversational
    )


def _get_text(row: Row, column: str, location: str) -> str | None:
    if not isinstance(row[column], str | None):
        raise UserError(f"{location} has {column}={row[column]!r:.60}. Write it as one string.")
    return row[column]


def _parse_label(row: Row, column: str, location: str) -> bool | None:
    text = "" if row[column] is None else str(row[column]).strip().casefold()
    if text and text not in TRUE_LABELS + FALSE_LABELS:
        raise UserError(
            f"{location} has {column}={row[column]!r:.60}, which is not a boolean. Write true, "
            "yes or 1 for a faithful summary, and false, no or 0 otherwise."
        )
    return text in TRUE_LABELS if text else None
