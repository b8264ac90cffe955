"""CPU implementations of FlashAttention's variable-length operators, which torch has for GPUs."""

from itertools import pairwise

import torch

aten = torch.ops.aten


def compute_attention(queries, keys, values, query_offsets, key_offsets, maxima, is_causal, scale):
    """Return the outputs `[T, H, D]` and the log-sum-exp `[H, T]`, NaN outside all sequences."""
    outputs = torch.full(queries.shape, torch.nan)
    logsumexp = torch.full(queries.shape[1::-1], torch.nan)
    for rows, _, scores, group_values in iterate_scores(
        queries, keys, values, query_offsets, key_offsets, maxima, is_causal, scale
    ):
        outputs[rows] = (scores.softmax(dim=2) @ group_values).transpose(0, 1)
        # The kernel gives a query with no keys a log-sum-exp of +inf.
        logsumexp[:, rows] = scores.logsumexp(dim=2) if scores.shape[2] else torch.inf
    return outputs.to(queries.dtype), logsumexp


def expand_heads(states_THD, head_count):
    return (
        states_THD.float().repeat_interleave(head_count // states_THD.shape[1], 1).transpose(0, 1)
    )


def iterate_scores(queries, keys, values, query_offsets, key_offsets, maxima, is_causal, scale):
    assert query_offsets.dtype == key_offsets.dtype == torch.int32
    assert query_offsets.diff().max() <= maxima[0]
    assert key_offsets.diff().max() <= maxima[1]
    head_count = queries.shape[1]
    bounds = pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist())
    for query_bounds, key_bounds in zip(*bounds, strict=True):
        rows, columns = slice(*query_bounds), slice(*key_bounds)
        scores = (
            expand_heads(queries[rows], head_count) @ expand_heads(keys[columns], head_count).mT
        )
        if is_causal:
            is_future = torch.ones(scores.shape[1:], dtype=torch.bool)
            scores.masked_fill_(is_future.triu(scores.shape[2] - scores.shape[1] + 1), -torch.inf)
        yield rows, columns, scale * scores, expand_heads(values[columns], head_count)


@torch.library.impl("aten::_flash_attention_forward", "cpu")
def run_forward(q, k, v, cum_q, cum_k, max_q, max_k, dropout_p, is_causal, debug, *, scale, **_):
    outputs, logsumexp = compute_attention(q, k, v, cum_q, cum_k, (max_q, max_k), is_causal, scale)
    state = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    return outputs, logsumexp, *state, q.new_empty(0)


@torch.library.impl("aten::_flash_attention_backward", "cpu")
def run_backward(
    grad, q, k, v, outputs, logsumexp, cum_q, cum_k, max_q, max_k, _, is_causal, *__, scale, **___
):
    """Like the kernel, it recomputes the probabilities from the given log-sum-exp."""
    grad_q, grad_k, grad_v = (torch.full_like(states, torch.nan) for states in (q, k, v))
    head_count, groups = q.shape[1], (k.shape[1], q.shape[1] // k.shape[1])
    for rows, columns, scores, values in iterate_scores(
        q, k, v, cum_q, cum_k, (max_q, max_k), is_causal, scale
    ):
        grads, queries, keys, outs = (
            expand_heads(states, head_count)
            for states in (grad[rows], q[rows], k[columns], outputs[rows])
        )
        probs = (scores - logsumexp[:, rows, None]).exp()
        grad_scores = scale * probs * (grads @ values.mT - (grads * outs).sum(2, keepdim=True))
        grad_q[rows] = (grad_scores @ keys).transpose(0, 1)
        grad_k[columns] = (grad_scores.mT @ queries).unflatten(0, groups).sum(1).transpose(0, 1)
        grad_v[columns] = (probs.mT @ grads).unflatten(0, groups).sum(1).transpose(0, 1)
    return grad_q, grad_k, grad_v
