"""Attention on packed tokens with torch's variable-length FlashAttention: no padding, no mask.

P is a token of the flattened [S, T]. The operators are called directly because
`torch.nn.attention.varlen` has no backward pass through the log-sum-exp.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from align.models.packing import PackedBatch, round_up

LENGTH_MULTIPLE = 256  # a CUDA graph is captured for each maximum length, so these are rounded


class SequenceBounds(NamedTuple):
    """The kernel's `cu_seqlens` and `max_seqlen` arguments."""

    query_offsets: Tensor
    key_offsets: Tensor
    max_query_length: int
    max_key_length: int


class PrefixMetadata(NamedTuple):
    """All slots' tokens, grouped by the prompt whose cached prefix they attend to."""

    bounds: SequenceBounds
    order_P: Tensor
    inverse_order_P: Tensor


class VarlenMetadata(NamedTuple):
    """Packed sequences. Exactly one of `key_index` and `prefix` is set."""

    bounds: SequenceBounds
    key_index: Tensor | None  # each whole sequence's tokens, which repeats a shared prefix
    prefix: PrefixMetadata | None


def make_varlen_metadata(
    packed: PackedBatch,
    lengths_SB: NDArray,
    prefix_lengths_B: NDArray | None,
    to_device: Callable[[NDArray], Tensor],
) -> VarlenMetadata:
    """The padding at the end of each slot's row is one more sequence, so every token is in one."""
    (slot_count, row_length), prompt_count = packed.tokens_ST.shape, lengths_SB.shape[1]
    padding_S = row_length - packed.token_counts_SB.sum(axis=1)
    query_counts_N = np.column_stack([packed.token_counts_SB, padding_S]).ravel()
    key_counts_N = np.column_stack([lengths_SB, padding_S]).ravel()

    def make_bounds(*counts: NDArray) -> SequenceBounds:
        queries, keys = (to_device(np.cumsum([0, *c], dtype=np.int32)) for c in counts)
        max_queries, max_keys = (round_up(c.max(), LENGTH_MULTIPLE) for c in counts)
        return SequenceBounds(queries, keys, max_queries, max_keys)

    bounds = make_bounds(query_counts_N, key_counts_N)
    if prefix_lengths_B is None:
        key_index = []
        for slot, end in enumerate(row_length * np.arange(1, slot_count + 1)):
            is_token_BL = np.arange(packed.index_SBL.shape[2]) < lengths_SB[slot, :, None]
            key_index += [
                packed.index_SBL[slot][is_token_BL],
                np.arange(end - padding_S[slot], end),
            ]
        return VarlenMetadata(bounds, to_device(np.concatenate(key_index)), None)
    # Padding attends to the first prompt's prefix.
    prompts_P = np.tile([*range(prompt_count), 0], slot_count).repeat(query_counts_N)
    order_P = prompts_P.argsort(kind="stable")
    prefix_bounds = make_bounds(np.bincount(prompts_P, minlength=prompt_count), prefix_lengths_B)
    prefix = PrefixMetadata(prefix_bounds, to_device(order_P), to_device(order_P.argsort()))
    return VarlenMetadata(bounds, None, prefix)


def compute_varlen_attention(
    queries_STHD: Tensor,
    keys_STHD: Tensor,
    values_STHD: Tensor,
    prefix_2MHD: Tensor | None,
    metadata: VarlenMetadata,
    scale: float,
) -> Tensor:
    """Return `outputs_STHD`. `prefix_2MHD` holds the prefixes' keys and values, end to end."""
    queries, keys, values = (s.flatten(0, 1) for s in (queries_STHD, keys_STHD, values_STHD))
    if metadata.key_index is None:
        outputs = _PrefixAttention.apply(queries, keys, values, prefix_2MHD, metadata, scale)
    else:
        # In float32, because the gradient of a shared prefix is a sum over many sequences.
        keys, values = (
            s.float().index_select(0, metadata.key_index).to(s.dtype) for s in (keys, values)
        )
        outputs, *_ = _run_forward(queries, keys, values, metadata.bounds, True, scale)
    return outputs.reshape(queries_STHD.shape)


def _run_forward(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    bounds: SequenceBounds,
    causal: bool,
    scale: float,
) -> tuple[Tensor, ...]:
    """Return the outputs, `logsumexp_HP`, and two RNG states that the backward kernel takes.

    Where a sequence has more keys than queries, the causal mask is aligned at its last token.
    """
    return torch.ops.aten._flash_attention_forward(
        queries, keys, values, *bounds, 0.0, causal, False, scale=scale
    )[:4]


@torch.library.custom_op("pareto_align::flash_attention_backward", mutates_args=())
def _run_backward(
    inputs: list[Tensor],
    query_offsets: Tensor,
    key_offsets: Tensor,
    max_query_length: int,
    max_key_length: int,
    causal: bool,
    rng: list[Tensor],
    scale: float,
) -> list[Tensor]:
    """Return the gradients of queries, keys and values.

    `inputs` are the outputs' gradient, queries, keys, values, outputs and log-sum-exp. The kernel
    ignores the last one's strides, and the compiler drops `contiguous` outside a custom operator.
    """
    bounds = query_offsets, key_offsets, max_query_length, max_key_length
    grads = torch.ops.aten._flash_attention_backward(
        *inputs[:5], inputs[5].contiguous(), *bounds, 0.0, causal, *rng, scale=scale
    )
    return [grad.contiguous() for grad in grads]


_run_backward.register_fake(lambda inputs, *_: [s.new_empty(s.shape) for s in inputs[1:4]])


class _PrefixAttention(torch.autograd.Function):
    """Attend to the frozen prefix and to the sequence's own tokens, then merge the two softmaxes.

    All slots read one copy of a prefix, and no slot attends to another slot's keys.
    """

    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        prefix_2MHD: Tensor,
        metadata: Any,
        scale: float,
    ) -> Tensor:
        bounds, order_P, inverse_order_P = metadata.prefix
        own_outputs, own_logsumexp_HP, *rng = _run_forward(
            queries, keys, values, metadata.bounds, True, scale
        )
        sorted_queries = queries[order_P]
        prefix_outputs, prefix_logsumexp_HP, *_ = _run_forward(
            sorted_queries, prefix_2MHD[0], prefix_2MHD[1], bounds, False, scale
        )
        # The kernel returns +inf for an empty prefix.
        prefix_logsumexp_HP = prefix_logsumexp_HP[:, inverse_order_P].nan_to_num(posinf=-1e30)
        logsumexp_HP = torch.logaddexp(own_logsumexp_HP, prefix_logsumexp_HP)
        own_weights_PH1 = (own_logsumexp_HP - logsumexp_HP).exp().T[..., None]
        outputs = prefix_outputs[inverse_order_P].float().lerp(own_outputs.float(), own_weights_PH1)
        # A copy even in float32: the compiler can drop the gradient of an aliased output.
        outputs = outputs.to(own_outputs.dtype, copy=True)
        ctx.save_for_backward(
            queries, sorted_queries, keys, values, prefix_2MHD, outputs, logsumexp_HP, *rng
        )
        ctx.varlen = metadata
        ctx.scale = scale
        return outputs

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None, None]:
        """Given the merged outputs and log-sum-exp, each part's kernel returns its exact term."""
        queries, sorted_queries, keys, values, prefix_2MHD, outputs, logsumexp_HP, *rng = (
            ctx.saved_tensors
        )
        bounds, order_P, inverse_order_P = ctx.varlen.prefix
        own_inputs = [grads, queries, keys, values, outputs, logsumexp_HP]
        grad_queries, grad_keys, grad_values = _run_backward(
            own_inputs, *ctx.varlen.bounds, True, rng, ctx.scale
        )
        prefix_inputs = [grads[order_P], sorted_queries, prefix_2MHD[0], prefix_2MHD[1]]
        prefix_inputs += [outputs[order_P], logsumexp_HP[:, order_P]]
        grad_sorted_queries, _, _ = _run_backward(prefix_inputs, *bounds, False, rng, ctx.scale)
        grad_queries = grad_queries + grad_sorted_queries[inverse_order_P]
        return grad_queries, grad_keys, grad_values, None, None, None
