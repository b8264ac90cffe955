"""The log-probabilities of given completions: the pass behind the KL and the PPO update."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from align.lora.weights import Adapters
from align.models.lm_head import compute_token_logprobs
from align.models.packing import MAX_SHORT_COMPLETION, pad_sequences, split_by_padded_budget
from align.models.policy import ModelInput, Policy, PromptKVCache


class MicroBatch(NamedTuple):
    """Prompts and completions for one pass. A is a completion token, of any slot."""

    model_input: ModelInput
    hidden_index_A: Tensor  # the token, in the flattened input, whose state predicts this one
    labels_A: Tensor
    label_index_SBT: Tensor  # each completion token's index in A; arbitrary after the end


def make_micro_batches(
    policy: Policy,
    context: PromptKVCache | Sequence[NDArray],
    completion_ids_SBT: NDArray,
    lengths_SB: NDArray,
    budget: int | None = None,
) -> Iterator[tuple[slice, slice | NDArray, MicroBatch]]:
    """Yield indices of the slots and of the completions, with a batch of at most `budget` tokens.

    The default budget is that of a backward pass.
    `context` is the reference policy's KV cache, or the whole prompts if adapters act on them. Each
    prompt has the same number of consecutive completions, which share the pass over it.
    """
    prefix = context if isinstance(context, PromptKVCache) else None
    context_ids = context.suffix_ids_BL if isinstance(context, PromptKVCache) else context
    group_size = lengths_SB.shape[1] // len(context_ids)
    prompts_B = np.arange(len(context_ids)).repeat(group_size)
    prefix_lengths_B = np.array([len(ids) - 1 for ids in context_ids])[prompts_B]

    def count_tokens(size: int) -> NDArray:
        return prefix_lengths_B[::size] + lengths_SB.reshape(len(lengths_SB), -1, size).sum(axis=2)

    budget = budget or policy.device_config.get_backward_tokens(int(count_tokens(1).max()))
    is_recomputed = policy.recomputes_prompts and policy.device_config.needs_checkpointing(budget)
    # A group that exceeds the budget is divided evenly.
    is_shared = group_size > 1 and not (prefix or is_recomputed) and policy.can_share_prompts()
    sizes = [size for size in range(group_size, 1, -1) if is_shared and group_size % size == 0]
    size = next((size for size in sizes if count_tokens(size).max() <= budget), 1)
    costs_SN = count_tokens(size)
    if prefix and is_recomputed:
        costs_SN += prefix.lengths_B[prompts_B]
    parts: Iterator[tuple[slice, slice | NDArray]]
    if lengths_SB.max() > MAX_SHORT_COMPLETION and 2 * costs_SN.sum(axis=1).mean() >= budget:
        parts = _split_by_slot_and_length(costs_SN, budget)
    else:
        parts = policy.split_batch(costs_SN, prefix is not None, budget)
    for slots, groups in parts:
        rows: slice | NDArray
        if isinstance(groups, slice):
            rows = slice(size * groups.start, size * groups.stop)
        else:
            rows = (size * groups[:, None] + np.arange(size)).ravel()
        batch = _make_micro_batch(
            policy,
            prefix and prefix.select_prompts(prompts_B[rows] if group_size > 1 else rows),
            [context_ids[prompt] for prompt in prompts_B[rows]],
            completion_ids_SBT[slots, rows],
            lengths_SB[slots, rows],
            prefix_lengths_B[rows][::size] if size > 1 else None,
        )
        yield slots, rows, batch


def _split_by_slot_and_length(costs_SN: NDArray, budget: int) -> Iterator[tuple[slice, NDArray]]:
    """Slots are padded to the longest, and attention to the longest sequence. This avoids both."""
    for slot, costs_N in enumerate(costs_SN):
        order_N = np.argsort(-costs_N, kind="stable")
        for part in split_by_padded_budget(costs_N[order_N], budget):
            yield slice(slot, slot + 1), order_N[part]


def _make_micro_batch(
    policy: Policy,
    prefix: PromptKVCache | None,
    context_ids: Sequence[NDArray],
    completion_ids_SBT: NDArray,
    lengths_SB: NDArray,
    group_prefix_lengths: NDArray | None,
) -> MicroBatch:
    get_padded_length = policy.device_config.get_padded_length
    to_device = policy.device_config.to_device
    slot_count, _, max_length = completion_ids_SBT.shape
    context_lengths_B = np.array([len(ids) for ids in context_ids])
    input_lengths_SB = context_lengths_B + lengths_SB - 1  # the last token predicts nothing
    width = get_padded_length(input_lengths_SB.max())
    positions_1BT = (context_lengths_B[:, None] + np.arange(max_length))[None]
    tokens_SBL = np.stack([pad_sequences(context_ids, width + max_length)] * slot_count)
    np.put_along_axis(tokens_SBL, positions_1BT, completion_ids_SBT, axis=2)
    model_input, index_SBL = policy.prepare_input(
        tokens_SBL[..., :width], input_lengths_SB, prefix, group_prefix_lengths
    )

    mask_SBT = np.arange(max_length) < lengths_SB[..., None]
    index_SBT = np.take_along_axis(index_SBL, (positions_1BT - 1).clip(max=width - 1), 2)
    # Behind a prefix nearly every token has a label, so CUDA graphs need not vary in their count.
    is_static = prefix is not None and policy.device_config.static_shapes
    label_count = (
        model_input.tokens_NT.numel() if is_static else get_padded_length(int(mask_SBT.sum()))
    )
    index_A, labels_A = pad_sequences(
        [index_SBT[mask_SBT], completion_ids_SBT[mask_SBT]], label_count
    )
    label_index_SBT = mask_SBT.cumsum().reshape(mask_SBT.shape) - 1
    return MicroBatch(model_input, *map(to_device, (index_A, labels_A, label_index_SBT)))


def compute_completion_states(policy: Policy, adapters: Adapters, batch: MicroBatch) -> Tensor:
    """Return `hidden_AW`, the state that predicts each label."""
    hidden_NTW = policy.compute_hidden_states(adapters, batch.model_input)
    return hidden_NTW.flatten(0, 1).index_select(0, batch.hidden_index_A)


def compute_completion_logprobs(
    policy: Policy, adapters: Adapters, batch: MicroBatch, temperature: float
) -> Tensor:
    """Return `logprobs_SBT`. Entries after a completion's end are finite and arbitrary."""
    hidden_AW = compute_completion_states(policy, adapters, batch)
    logprobs_A = compute_token_logprobs(
        hidden_AW, policy.head, batch.labels_A, temperature, policy.select_logprobs
    )
    index_SBT = batch.label_index_SBT
    return logprobs_A.index_select(0, index_SBT.flatten()).view_as(index_SBT)


@torch.no_grad()
def compute_reference_logprobs(
    policy: Policy,
    prefix: PromptKVCache,
    completion_ids_SBT: NDArray,
    lengths_SB: NDArray,
    temperature: float,
) -> Tensor:
    """Return the completions' `logprobs_SBT` under the reference policy.

    In evaluation, slots share their noise and often sample one completion, which is run once.
    """
    # Without adapters, a group's completions are like those of more slots.
    slot_count, prompt_count = len(lengths_SB), len(prefix.lengths_B)
    completion_ids_SBT, lengths_SB = (
        array.reshape(slot_count, prompt_count, -1, *array.shape[2:])
        .swapaxes(1, 2)
        .reshape(-1, prompt_count, *array.shape[2:])
        for array in (completion_ids_SBT, lengths_SB)
    )
    index = _assign_distinct_rows(completion_ids_SBT, lengths_SB), np.arange(lengths_SB.shape[1])
    distinct_ids_SBT = completion_ids_SBT.copy()
    distinct_ids_SBT[index] = completion_ids_SBT
    distinct_lengths_SB = np.ones_like(lengths_SB)
    distinct_lengths_SB[index] = lengths_SB
    logprobs_SBT = torch.empty(completion_ids_SBT.shape, device=policy.device_config.device)
    for slots, prompts, batch in make_micro_batches(
        policy, prefix, distinct_ids_SBT, distinct_lengths_SB, policy.device_config.forward_tokens
    ):
        logprobs_SBT[slots, prompts] = compute_completion_logprobs(policy, {}, batch, temperature)
    logprobs_SBT = logprobs_SBT[tuple(map(policy.device_config.to_device, index))]
    return logprobs_SBT.unflatten(0, (slot_count, -1)).transpose(1, 2).flatten(1, 2)


def _assign_distinct_rows(completion_ids_SBT: NDArray, lengths_SB: NDArray) -> NDArray:
    """Assign distinct completions to the S rows round-robin: the longest row sets the cost."""
    assigned_rows: dict[tuple[int, bytes], int] = {}
    rows_SB = np.empty(lengths_SB.shape, int)
    for (prompt, slot), length in np.ndenumerate(lengths_SB.T):
        key = prompt, completion_ids_SBT[slot, prompt, :length].tobytes()
        rows_SB[slot, prompt] = assigned_rows.setdefault(key, len(assigned_rows) % len(rows_SB))
    return rows_SB
