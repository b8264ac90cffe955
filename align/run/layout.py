"""The schema of layout.json: what converts a checkpoint's tensors to adapters without a model."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import torch

from align.config.schema import Config
from align.data.lazy_prompts import LazyPrompts
from align.data.prompts import Prompt, PromptEncoder
from align.data.table import RowTable
from align.errors import UserError
from align.models.backends import create_policy
from align.models.device import DeviceConfig
from align.models.loader import get_max_prompt_length, load_base_model
from align.models.policy import Policy
from align.run.directory import RunDirectory
from align.run.front import DataCounts
from align.run.records import StoredRecord
from align.run.typed_rows import read_typed_rows
from align.utils.files import wrap_read_errors


class LayoutRecord(StoredRecord):
    layer_sizes: dict[str, tuple[int, int]]  # input and output features, in the tensors' order
    invocation: list[int]
    data: DataCounts

    @classmethod
    def from_policy(cls, policy: Policy, data_counts: DataCounts) -> Self:
        return cls(layer_sizes=policy.layer_sizes, invocation=policy.invocation, data=data_counts)


def count_prompts(train_prompts: LazyPrompts, heldout_prompts: Sequence[Prompt]) -> DataCounts:
    prompts = [*train_prompts.sampled_prompts, *heldout_prompts]
    is_complete = len(train_prompts.sampled_prompts) == len(train_prompts)
    return DataCounts(
        train=len(train_prompts),
        heldout=len(heldout_prompts),
        truncated=sum(prompt.is_truncated for prompt in prompts),
        sampled=None if is_complete else len(prompts),
    )


def read_saved_invocation(run: RunDirectory) -> list[int]:
    """Return the invocation tokens of the run's checkpoints, or [] if none are recorded."""
    if not run.list_checkpoints():
        return []
    with suppress(OSError, ValueError):  # training rewrites the file
        return LayoutRecord.model_validate_json(run.layout_path.read_bytes()).invocation
    return run.load_front().invocation if run.front_path.exists() else []


def load_layout(run: RunDirectory, config: Config) -> LayoutRecord:
    """Without layout.json, as in format 1, derive it from the model and the data."""
    if run.layout_path.exists():
        with wrap_read_errors(run.layout_path) as path:
            return LayoutRecord.model_validate_json(path.read_bytes())
    base = load_base_model(config.model, torch.float32, {})
    encoder = PromptEncoder(base.tokenizer, config.data, get_max_prompt_length(base, config))
    heldout_prompts = encoder.encode(read_typed_rows(run.heldout_path))
    is_response_scope = config.lora.scope == "response"
    try:
        train_prompts = LazyPrompts(encoder, run.load_splits(config).train)
    except UserError:
        if is_response_scope:  # the invocation is the common suffix of all prompts
            raise
        train_prompts = LazyPrompts(encoder, RowTable([]))
    prompts = train_prompts.checked_prompts + heldout_prompts
    invocation = encoder.find_invocation_tokens(prompts) if is_response_scope else []
    device_config = DeviceConfig(torch.device("cpu"), torch.float32)
    policy = create_policy(base, device_config, invocation, encoder.renderer)
    return LayoutRecord.from_policy(policy, count_prompts(train_prompts, heldout_prompts))
