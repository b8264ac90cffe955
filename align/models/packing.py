"""Packing uneven sequences end to end, so that the linear layers do no work on padding.

L is a position in one sequence. All of this is index arithmetic on the host.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Beyond this length, a completion's attention to itself is a large part of its cost.
MAX_SHORT_COMPLETION = 128


class PackedBatch(NamedTuple):
    tokens_ST: NDArray
    positions_ST: NDArray
    gather_index_NQ: NDArray  # as in `AttentionMetadata`
    scatter_index_ST: NDArray
    index_SBL: NDArray  # each input token's index in the flattened [S, T]
    token_counts_SB: NDArray  # a shared prefix counts only for the first sequence that has it


def round_up(size: int, multiple: int) -> int:
    return max(1, -(-int(size) // multiple)) * multiple


def pad_sequences(sequences: Sequence[NDArray], width: int) -> NDArray:
    padded_BL = np.zeros((len(sequences), width), dtype=np.int64)
    for row, sequence in zip(padded_BL, sequences, strict=True):
        row[: len(sequence)] = sequence
    return padded_BL


def split_by_token_budget(costs: Sequence[int] | NDArray, budget: int) -> Iterator[slice]:
    """Yield consecutive slices of similar total cost, each within `budget` or of one item."""
    total_cost = int(np.sum(costs))
    slice_count = -(-max(1, total_cost) // budget)
    max_cost = min(budget, total_cost / slice_count + np.max(costs))
    start = slice_cost = 0
    for index, cost in enumerate(costs):
        if slice_cost + cost > max_cost and index > start:
            yield slice(start, index)
            start = index
            slice_cost = 0
        slice_cost += cost
    yield slice(start, len(costs))


def split_by_padded_budget(lengths: NDArray, budget: int) -> Iterator[slice]:
    """Yield consecutive slices that fit `budget` when padded to their longest, or of one item."""
    start = width = 0
    for index, length in enumerate(lengths):
        width = max(width, length)
        if index > start and (index + 1 - start) * width > budget:
            yield slice(start, index)
            start = index
            width = length
    yield slice(start, len(lengths))


def pack_sequences(
    tokens_SBL: NDArray,
    lengths_SB: NDArray,
    prefix_lengths_B: NDArray | None = None,
    get_padded_length: Callable[[int], int] = int,
) -> PackedBatch:
    """Pack each slot's sequences into one row, as long as the longest slot needs.

    Sequences that continue cached prefixes attend as B rows of S sequences. Whole sequences attend
    as B·S rows, and the prefix that one shares with the sequence before it is packed once: a system
    prompt, or the prompt of a group.
    """
    slot_count, prompt_count, width = tokens_SBL.shape
    positions_L = np.arange(width)
    is_packed_SBL = positions_L < lengths_SB[..., None]
    is_shared_SBL = np.zeros_like(is_packed_SBL)
    if prefix_lengths_B is None:
        is_equal_SBL = tokens_SBL[:, 1:] == tokens_SBL[:, :-1]
        is_equal_SBL &= is_packed_SBL[:, 1:] & is_packed_SBL[:, :-1]
        is_shared_SBL[:, 1:] = np.logical_and.accumulate(is_equal_SBL, axis=2)
        is_packed_SBL &= ~is_shared_SBL
    # Padding gets the index of the token before it. Nothing attends to it or reads its output.
    offsets_SBL = is_packed_SBL.reshape(slot_count, -1).cumsum(axis=1).reshape(tokens_SBL.shape)
    owners_SBL = np.where(is_shared_SBL, 0, np.arange(prompt_count)[:, None])
    owners_SBL = np.maximum.accumulate(owners_SBL, axis=1)
    offsets_SBL = np.take_along_axis((offsets_SBL - 1).clip(0), owners_SBL, axis=1)
    token_counts_SB = is_packed_SBL.sum(axis=2)
    row_length = get_padded_length(max(1, int(token_counts_SB.sum(axis=1).max())))
    index_SBL = offsets_SBL + row_length * np.arange(slot_count)[:, None, None]

    def pack_values(values_SBL: NDArray) -> NDArray:
        packed = np.zeros(slot_count * row_length, dtype=np.int64)
        packed[index_SBL[is_packed_SBL]] = np.broadcast_to(values_SBL, index_SBL.shape)[
            is_packed_SBL
        ]
        return packed.reshape(slot_count, row_length)

    query_index_BSL = np.arange(tokens_SBL.size).reshape(prompt_count, slot_count, width)
    start_positions = 0 if prefix_lengths_B is None else prefix_lengths_B[:, None]
    row_count = prompt_count * slot_count if prefix_lengths_B is None else prompt_count
    return PackedBatch(
        tokens_ST=pack_values(tokens_SBL),
        positions_ST=pack_values(positions_L + start_positions),
        gather_index_NQ=index_SBL.swapaxes(0, 1).reshape(row_count, -1),
        scatter_index_ST=pack_values(query_index_BSL.swapaxes(0, 1)),
        index_SBL=index_SBL,
        token_counts_SB=token_counts_SB,
    )


def merge_group_rows(
    packed: PackedBatch, lengths_SB: NDArray, prefix_lengths: NDArray, widths: tuple[int, int]
) -> PackedBatch:
    """Attend in one row for each group and slot: the group's prefix, then each sequence's rest.

    `widths` are the padded lengths of a prefix and of a rest.
    """
    slot_count, sequence_count, max_length = packed.index_SBL.shape
    group_size = sequence_count // len(prefix_lengths)
    # N is a group, and Q a column of its row.
    members_Q = np.concatenate([np.zeros(widths[0], int), np.arange(group_size).repeat(widths[1])])
    offsets_Q = np.concatenate([np.arange(widths[0]), np.tile(np.arange(widths[1]), group_size)])
    is_prefix_Q = np.arange(len(members_Q)) < widths[0]
    sequences_NQ = np.arange(0, sequence_count, group_size)[:, None] + members_Q
    positions_NQ = offsets_Q + ~is_prefix_Q * prefix_lengths[:, None]
    ends_SNQ = np.where(is_prefix_Q, prefix_lengths[:, None], lengths_SB[:, sequences_NQ])
    is_token_NSQ = (positions_NQ < ends_SNQ).swapaxes(0, 1)
    index_NSQ = packed.index_SBL[:, sequences_NQ, positions_NQ.clip(max=max_length - 1)]
    index_NSQ = index_NSQ.swapaxes(0, 1)
    scatter_index = np.zeros(packed.tokens_ST.size, np.int64)
    scatter_index[index_NSQ[is_token_NSQ]] = np.flatnonzero(is_token_NSQ)
    return packed._replace(
        gather_index_NQ=index_NSQ.reshape(-1, len(members_Q)),
        scatter_index_ST=scatter_index.reshape(slot_count, -1),
    )


def separate_slot_rows(packed: PackedBatch, prefix_lengths_B: NDArray, padding: int) -> PackedBatch:
    """Attend in one row for each prompt and slot, whose sequence starts after its prefix.

    The rows get `padding` more columns, at least the longest prefix.
    """
    slot_count, _, width = packed.index_SBL.shape
    starts_N = prefix_lengths_B.repeat(slot_count)
    offsets_NQ = (np.arange(width + padding) - starts_N[:, None]).clip(0, width - 1)
    index_NL = packed.gather_index_NQ.reshape(-1, width)
    rows_ST, offsets_ST = np.divmod(packed.scatter_index_ST, width)
    return packed._replace(
        gather_index_NQ=np.take_along_axis(index_NL, offsets_NQ, axis=1),
        scatter_index_ST=rows_ST * (width + padding) + starts_N[rows_ST] + offsets_ST,
    )
