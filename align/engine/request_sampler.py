"""Sampling for a batch in which each request has its own settings and seed.

The order is vLLM's: penalties, temperature, top_k, top_p. Only the rows that use a setting pay
for it. Reported log-probabilities are the model's own, before all four.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from align.engine.request import GenerationRequest, SequenceState, TokenLogprobs
from align.engine.sampler import apply_top_p, sample_tokens
from align.models.device import DeviceConfig

MIN_TEMPERATURE = 1e-6  # a smaller one is greedy anyway, and would overflow


def sample_request_tokens(
    logits_NV: Tensor, sequences: Sequence[SequenceState], device_config: DeviceConfig
) -> tuple[list[int], dict[int, TokenLogprobs]]:
    """Return each sequence's next token and, by row, the requested log-probabilities.

    This overwrites `logits_NV`.
    """
    requests = [sequence.request for sequence in sequences]
    counts = {row: r.logprobs for row, r in enumerate(requests) if r.logprobs is not None}
    logprobs_RV = logits_NV[list(counts)].log_softmax(dim=1) if counts else None
    _apply_penalties(logits_NV, requests, device_config)
    tokens_N = _select_tokens(logits_NV, sequences, device_config)
    if logprobs_RV is None:
        return tokens_N.tolist(), {}
    return tokens_N.tolist(), _gather_logprobs(logprobs_RV, tokens_N, counts)


def _select_tokens(
    logits_NV: Tensor, sequences: Sequence[SequenceState], device_config: DeviceConfig
) -> Tensor:
    """Temperature 0 is greedy."""
    settings = [(s.request.sampling_params.temperature, s.request.top_p) for s in sequences]
    max_logits_N1, greedy_N1 = logits_NV.max(dim=1, keepdim=True)
    if not any(temperature for temperature, _ in settings):
        return greedy_N1[:, 0]
    settings_N2 = device_config.to_device(np.array(settings, np.float32))
    temperatures_N1, top_ps_N1 = settings_N2.split(1, dim=1)
    scaled_NV = (logits_NV - max_logits_N1) / temperatures_N1.clamp(min=MIN_TEMPERATURE)
    _apply_top_k(scaled_NV, [sequence.request.top_k for sequence in sequences])
    logprobs_NV = scaled_NV.log_softmax(dim=1)
    if top_p_rows := [row for row, (_, top_p) in enumerate(settings) if top_p < 1]:
        logprobs_NV[top_p_rows] = apply_top_p(logprobs_NV[top_p_rows], top_ps_N1[top_p_rows])
    noise_N2C = torch.stack([s.noise_T2C[len(s.request.output_token_ids)] for s in sequences])
    sampled_N = sample_tokens(logprobs_NV, noise_N2C)
    return torch.where(temperatures_N1[:, 0] > 0, sampled_N, greedy_N1[:, 0])


def _apply_top_k(logits_NV: Tensor, top_ks: Sequence[int]) -> None:
    """Mask, in place, the logits below each row's k-th largest."""
    for top_k in {k for k in top_ks if 0 < k < logits_NV.shape[1]}:
        rows = [row for row, k in enumerate(top_ks) if k == top_k]
        logits_RV = logits_NV[rows]
        thresholds_R1 = logits_RV.topk(top_k, sorted=False).values.amin(dim=1, keepdim=True)
        logits_NV[rows] = logits_RV.masked_fill_(logits_RV < thresholds_R1, -torch.inf)


def _apply_penalties(
    logits_NV: Tensor, requests: Sequence[GenerationRequest], device_config: DeviceConfig
) -> None:
    """Penalize, in place, the P tokens that the rows have seen."""
    entries = [_list_penalties(row, r) for row, r in enumerate(requests) if r.has_penalties]
    if not entries:
        return
    rows_P, ids_P, factors_P, offsets_P = (
        device_config.to_device(np.concatenate(column)) for column in zip(*entries, strict=True)
    )
    logits_P = logits_NV[rows_P, ids_P]
    scaled_P = torch.where(logits_P > 0, logits_P / factors_P, logits_P * factors_P)
    logits_NV[rows_P, ids_P] = scaled_P - offsets_P


def _list_penalties(row: int, request: GenerationRequest) -> tuple[NDArray, ...]:
    """Return `rows_P`, `ids_P`, `factors_P` and `offsets_P`. Only the factor counts the prompt."""
    output_ids_T = np.array(request.output_token_ids, dtype=np.int64)
    ids_P = np.union1d(output_ids_T, request.prompt_token_ids)
    counts_P = np.bincount(ids_P.searchsorted(output_ids_T), minlength=len(ids_P))
    factors_P = np.full(len(ids_P), request.repetition_penalty, np.float32)
    offsets_P = request.frequency_penalty * counts_P + request.presence_penalty * (counts_P > 0)
    return np.full(len(ids_P), row), ids_P, factors_P, offsets_P.astype(np.float32)


def _gather_logprobs(
    logprobs_RV: Tensor, tokens_N: Tensor, counts: dict[int, int]
) -> dict[int, TokenLogprobs]:
    """`counts` has, for each of the R rows, its number of most likely tokens."""
    top_ids_RC = logprobs_RV.topk(min(max(counts.values()), logprobs_RV.shape[1])).indices
    ids_RC = torch.cat([tokens_N[list(counts), None], top_ids_RC], dim=1)
    rows = zip(counts.items(), ids_RC.tolist(), logprobs_RV.gather(1, ids_RC).tolist(), strict=True)
    return {
        row: TokenLogprobs(ids[: 1 + count], logprobs[: 1 + count])
        for (row, count), ids, logprobs in rows
    }
