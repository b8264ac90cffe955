"""Audits objectives on labelled data sets, excluding the sources that they were trained on."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

import torch

from align.config.schema import Config, ModelConfig
from align.data.labelled import LabelledDataset
from align.errors import UserError
from align.utils.loading import load_tokenizer
from reward_models.audit import AuditResult, audit_objectives
from reward_models.labels import LabelledExample, get_reward_inputs, read_trained_sources
from reward_models.manager import RewardManager
from reward_models.model_runner import wrap_load_errors
from reward_models.specs import ObjectiveSpec


def audit_datasets(
    datasets: Sequence[LabelledDataset],
    specs: Mapping[str, ObjectiveSpec],
    config: Config | None,
    device: torch.device,
) -> Iterator[AuditResult]:
    """Yield the audit of each data set. All are validated before any model is loaded."""
    trained_hashes = {value for spec in specs.values() for value in read_trained_sources(spec)}
    unseen_examples = [_exclude_trained_sources(dataset, trained_hashes) for dataset in datasets]
    if config and any(spec.type == "python" for spec in specs.values()):
        _add_completion_ids(list(chain(*unseen_examples)), config.model)
    reward_manager = RewardManager(specs, device, dtype=config.runtime.dtype if config else None)
    if config:
        reward_manager.set_progress(0, config.total_steps)
    for dataset, examples in zip(datasets, unseen_examples, strict=True):
        trained_count = len(dataset.examples) - len(examples)
        yield audit_objectives(
            reward_manager, examples, dataset.name, dataset.skipped_row_count, trained_count
        )


def _exclude_trained_sources(
    dataset: LabelledDataset, trained_hashes: set[str]
) -> list[LabelledExample]:
    # `align reward train` does not apply data.extract, so it may have hashed the raw text.
    examples = [
        example
        for example in dataset.examples
        if example.source_hash not in trained_hashes
        and dataset.raw_source_hashes.get(example.source_hash) not in trained_hashes
    ]
    if not examples:
        raise UserError(
            f"an objective was trained on every source in {dataset.name}. Set --data to others."
        )
    return examples


def _add_completion_ids(examples: Sequence[LabelledExample], config: ModelConfig) -> None:
    """A Python reward may read `completion_ids`, which in training are the policy's token ids."""
    with wrap_load_errors(config.name):
        tokenizer = load_tokenizer(config.name, config.revision)
    for item in get_reward_inputs(examples):
        token_ids = tokenizer.encode(item.completion, add_special_tokens=False, verbose=False)
        item.completion_ids[:] = [*token_ids, tokenizer.eos_token_id]
