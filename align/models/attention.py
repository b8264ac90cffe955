"""The attention function that the stock model calls, and the one builder of its masks.

Linear layers see packed tokens, `[S, T, W]`. The padded implementation gathers them into N rows of
Q queries. A row holds one sequence or, behind one prompt, those of its slots or its group.
Further axes: H heads, D head width, M key columns.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from align.models.flash_attention import VarlenMetadata, compute_varlen_attention

IMPLEMENTATION_NAME = "pareto_align"


Biases = dict[tuple[int, int], Tensor]
"""`bias_N1QM` by a layer's query heads per key head and its window, which is 0 if it has none."""


class AttentionCall(NamedTuple):
    """What a probe pass shows of one attention module."""

    module: Any
    key_heads: int
    query_groups: int
    head_width: int
    window: int | None


class AttentionMetadata(NamedTuple):
    """How packed tokens map to padded rows, and what each row attends to."""

    gather_index_NQ: Tensor  # for each query, its token in the flattened [S, T]
    scatter_index_ST: Tensor  # for each token, its query in the flattened [N, Q]
    biases: Biases | None = None  # None is causal attention that does not read the cache
    cache_positions_NQ: Tensor | None = None  # N may be 1. None does not write the cache
    varlen: VarlenMetadata | None = None  # if set, the padded rows only serve the cache write
    is_cached_NM: Tensor | None = None  # the leading columns that take their keys from the cache


class SharedPrefix(NamedTuple):
    """The layout of rows in which several sequences continue one prefix."""

    lengths_N: Tensor
    sequence_index_M: Tensor  # the sequence that owns each column; -1 in the prefix's columns


class BiasBuilder(NamedTuple):
    kinds: list[tuple[int, int]]  # the keys of `Biases` that the model's layers need
    dtype: torch.dtype

    def make_causal_biases(
        self, query_columns_NQ: Tensor, column_count: int, prefix: SharedPrefix | None = None
    ) -> Biases:
        """A query attends to its row's prefix, and to its own sequence up to itself.

        Q is repeated, since the heads that share a key head attend as one long query.
        """
        columns_M = torch.arange(column_count, device=query_columns_NQ.device)
        causal_NQM = columns_M <= query_columns_NQ[..., None]
        if prefix is not None:
            sequence_index_M = prefix.sequence_index_M
            is_own_NQM = sequence_index_M == sequence_index_M[query_columns_NQ][..., None]
            causal_NQM = causal_NQM & (is_own_NQM | (columns_M < prefix.lengths_N[:, None, None]))
        biases = {}
        for query_groups, window in self.kinds:
            mask_NQM = _apply_window(causal_NQM, window)
            bias_NQM = torch.zeros_like(mask_NQM, dtype=self.dtype).masked_fill_(
                ~mask_NQM, -torch.inf
            )
            biases[query_groups, window] = bias_NQM[:, None].repeat(1, 1, query_groups, 1)
        return biases


def _apply_window(mask_M: Tensor, window: int) -> Tensor:
    """Keep each query's last `window` keys, wherever their columns are."""
    if not 0 < window < mask_M.shape[-1]:
        return mask_M
    counts_M = mask_M.cumsum(dim=-1, dtype=torch.int32)
    return mask_M & (counts_M > counts_M[..., -1:] - window)


def compute_attention(
    module: Any,
    queries_SHTD: Tensor,
    keys_SHTD: Tensor,
    values_SHTD: Tensor,
    attention_mask: None,
    *,
    attention_metadata: AttentionMetadata | VarlenMetadata | list[AttentionCall],
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # each head's sink logit
    **_: Any,
) -> tuple[Tensor, None]:
    """Return `outputs_STHD`. The policy binds the layer's KV cache to `module`.

    Given a list, only record the call in it. The start-up check finds an ignored argument's effect.
    """
    metadata = attention_metadata
    queries, keys, values = (s.transpose(1, 2) for s in (queries_SHTD, keys_SHTD, values_SHTD))
    key_heads, head_width = keys.shape[2:]
    value_width = values.shape[3]
    if isinstance(metadata, list):
        query_groups = queries.shape[2] // key_heads
        metadata.append(AttentionCall(module, key_heads, query_groups, head_width, sliding_window))
        return queries.new_zeros(*queries.shape[:3], value_width), None
    cache = module.kv_cache
    scale = head_width**-0.5 if scaling is None else scaling
    if isinstance(metadata, VarlenMetadata):
        return compute_varlen_attention(queries, keys, values, cache, metadata, scale), None
    if value_width < head_width:  # as in latent attention. The cache has one width for both
        values = F.pad(values, (0, head_width - value_width))
    keys_NQHD = _gather(keys, metadata.gather_index_NQ)
    values_NQHD = _gather(values, metadata.gather_index_NQ)
    if metadata.cache_positions_NQ is not None:
        # Not `scatter_`, which compiles to a copy of the whole cache.
        rows_N1 = torch.arange(len(keys_NQHD), device=keys.device)[:, None]
        new_NQ2HD = torch.stack([keys_NQHD, values_NQHD], dim=2)
        cache[:, rows_N1, :, metadata.cache_positions_NQ] = new_NQ2HD
    if metadata.varlen is not None:
        return compute_varlen_attention(queries, keys, values, None, metadata.varlen, scale), None
    queries_NQHD = _Permute.apply(queries, metadata.gather_index_NQ, metadata.scatter_index_ST)
    states_NHQD = [s.transpose(1, 2) for s in (queries_NQHD, keys_NQHD, values_NQHD)]
    if metadata.is_cached_NM is not None:
        states_NHQD[1:] = (
            _insert_prefixes(states, cached_BHMD, metadata.is_cached_NM)
            for states, cached_BHMD in zip(states_NHQD[1:], cache, strict=True)
        )
    outputs_NHQD = _attend_rows(
        states_NHQD, cache, metadata, scale, sliding_window or 0, softcap, s_aux
    )
    outputs_NQHD = outputs_NHQD.transpose(1, 2)[..., :value_width]
    return _Permute.apply(outputs_NQHD, metadata.scatter_index_ST, metadata.gather_index_NQ), None


def _insert_prefixes(states_NHQD: Tensor, cached_BHMD: Tensor, is_cached_NM: Tensor) -> Tensor:
    """Each of the B prefixes begins N / B consecutive rows."""
    width = cached_BHMD.shape[2]
    cached_NHMD = cached_BHMD.repeat_interleave(len(states_NHQD) // len(cached_BHMD), dim=0)
    leading_NHMD = cached_NHMD.where(is_cached_NM[:, None, :, None], states_NHQD[:, :, :width])
    return torch.cat([leading_NHMD, states_NHQD[:, :, width:]], dim=2)


def _attend_rows(
    states_NHQD: list[Tensor],
    cache_2NHMD: Tensor | None,
    metadata: AttentionMetadata,
    scale: float,
    window: int,
    softcap: float | None,
    sinks_H: Tensor | None,
) -> Tensor:
    queries, keys, values = states_NHQD
    query_groups, length = queries.shape[1] // keys.shape[1], queries.shape[2]
    needs_scores = bool(softcap) or sinks_H is not None  # which no fused kernel takes
    biases = metadata.biases
    if biases is None and not (needs_scores or 0 < window < length):
        return F.scaled_dot_product_attention(
            queries, keys, values, is_causal=True, scale=scale, enable_gqa=True
        )
    if biases is None:
        columns_1Q = torch.arange(length, device=keys.device)[None]
        biases = BiasBuilder([(1, window)], keys.dtype).make_causal_biases(columns_1Q, length)
    if metadata.biases is None or cache_2NHMD is None:
        # A square bias is larger than the keys, so those are repeated instead.
        keys, values = (states.repeat_interleave(query_groups, dim=1) for states in (keys, values))
    elif metadata.cache_positions_NQ is None:
        keys = torch.cat([cache_2NHMD[0], keys], dim=2)
        values = torch.cat([cache_2NHMD[1], values], dim=2)
    else:
        keys, values = cache_2NHMD[0], cache_2NHMD[1]
    bias_N1QM = biases[queries.shape[1] // keys.shape[1], window]
    # The heads that share a key head attend as one long query.
    grouped_queries = queries.reshape(len(queries), keys.shape[1], -1, queries.shape[3])
    if needs_scores:
        scores = (grouped_queries @ keys.mT).float() * scale
        scores = (torch.tanh(scores / softcap) * softcap if softcap else scores) + bias_N1QM
        normalizers = scores.logsumexp(dim=3, keepdim=True)
        if sinks_H is not None:
            sinks = sinks_H.float().repeat_interleave(length).view(keys.shape[1], -1, 1)
            normalizers = normalizers.logaddexp(sinks)
        outputs = (scores - normalizers).exp().to(values.dtype) @ values
    else:
        outputs = F.scaled_dot_product_attention(
            grouped_queries, keys, values, attn_mask=bias_N1QM, scale=scale
        )
    return outputs.reshape(queries.shape)


def _gather(states: Tensor, index: Tensor) -> Tensor:
    """Index the two leading axes as one."""
    return states.flatten(0, 1).index_select(0, index.flatten()).unflatten(0, index.shape)


class _Permute(torch.autograd.Function):
    """`_gather` between packed and padded layouts, where padding has no gradient.

    That holds for queries and outputs, so their gradient is also a gather, which is far faster
    than a scatter's atomic sums. A shared prefix's keys and values do need the sums.
    """

    @staticmethod
    def forward(ctx: Any, states: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(index, inverse)
        return _gather(states, index)

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor, None, None]:
        index, inverse = ctx.saved_tensors
        identity = torch.arange(inverse.numel(), device=inverse.device).view_as(inverse)
        is_padding = _gather(index, inverse) != identity
        return _gather(grads, inverse).masked_fill_(is_padding[..., None, None], 0), None, None


AttentionInterface.register(IMPLEMENTATION_NAME, compute_attention)
