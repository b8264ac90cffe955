"""Choosing the next token from a distribution."""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from align.models.lm_head import normalize_logits
from align.models.policy import Policy

NOISE_BLOCK_TOKENS = 128


def sample_tokens(logprobs_V: Tensor, noise_2C: Tensor) -> Tensor:
    """Sample a token exactly, by two exponential races: a column of the vocabulary, then its row.

    That takes 2√V random numbers instead of V, and similar distributions that share their noise
    still tend to sample the same token, which an inverse CDF does not give.
    """
    side = noise_2C.shape[-1]
    probs_CC = F.pad(logprobs_V.exp(), (0, side * side - logprobs_V.shape[-1])).unflatten(
        -1, (side, side)
    )
    column = (probs_CC.sum(dim=-2) / noise_2C[..., 0, :]).argmax(dim=-1)
    # Not `take_along_dim`, which makes compiled code specialize on the batch size.
    index_C1 = column[..., None, None].expand(*probs_CC.shape[:-1], 1)
    probs_C = probs_CC.gather(-1, index_C1)[..., 0]
    return (probs_C / noise_2C[..., 1, :]).argmax(dim=-1) * side + column


def sample_from_logits(
    logits_NV: Tensor, noise_N2C: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """Return a token for each row, and its log-probability. Temperature 0 is greedy."""
    logprobs_NV = normalize_logits(logits_NV, temperature or 1.0)
    if torch.compiler.is_compiling():
        torch._dynamo.mark_static(noise_N2C, 2)
    tokens_N = sample_tokens(logprobs_NV, noise_N2C) if temperature else logprobs_NV.argmax(dim=1)
    return tokens_N, logprobs_NV.gather(1, tokens_N[:, None])[:, 0]


def iterate_noise_blocks(
    policy: Policy, seeds_B: Sequence[int] | NDArray, slot_count: int, max_new_tokens: int
) -> Iterator[Tensor]:
    """Yield exponential `noise_SBT2C` in equal blocks, which cover `max_new_tokens` tokens."""
    device, side = policy.device_config.device, math.ceil(math.sqrt(len(policy.head_VW)))
    block_length = min(NOISE_BLOCK_TOKENS, max_new_tokens)
    generators = [torch.Generator(device).manual_seed(int(seed)) for seed in seeds_B]
    for _ in range(0, max_new_tokens, block_length):
        noise_BST2C = torch.empty(len(seeds_B), slot_count, block_length, 2, side, device=device)
        for noise, generator in zip(noise_BST2C, generators, strict=True):
            noise.uniform_(generator=generator)
        yield noise_BST2C.log_().neg_().transpose(0, 1)


def apply_top_p(logprobs_NV: Tensor, top_ps_N1: Tensor) -> Tensor:
    """Keep the likeliest tokens whose probabilities sum to `top_p`, without renormalizing."""
    sorted_NV = logprobs_NV.sort(dim=1, descending=True).values
    last_N1 = (sorted_NV.exp().cumsum(dim=1)[:, :-1] < top_ps_N1).sum(dim=1, keepdim=True)
    return logprobs_NV.masked_fill(logprobs_NV < sorted_NV.gather(1, last_N1), -torch.inf)
