"""Distills a response-scope adapter, the teacher, into a student that acts on every token.

The student starts from a closed-form regression. It then minimizes the forward KL divergence over
the whole vocabulary on the teacher's completions. A is a completion token.
"""

import itertools
import logging
import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map

from align.config.schema import SamplingParams
from align.engine.generator import BatchGenerator
from align.exporter.regression import AdapterRegression
from align.lora.weights import Adapters, LoRAWeights
from align.models.lm_head import CPU_CHUNK_LOGITS, LMHead, normalize_logits
from align.models.logprobs import compute_completion_states, make_micro_batches
from align.models.policy import Policy, PromptKVCache
from align.rollout.collector import LOG_INTERVAL_SECONDS, make_completion_mask

logger = logging.getLogger(__name__)

BATCH_SIZE = 16  # prompts whose completions are sampled together
MINIBATCH_SIZE = 4  # prompts per optimizer step
GROUP_SIZE = 3  # completions per prompt, which share the pass over it
REGRESSION_BATCHES = 2
IN_SAMPLE_CORRECTION = 1.5  # the loss on the regression's own completions underestimates the KL
POLYAK_FRACTION = 0.5  # of the loss, which a step would remove if the loss were linear
ADAM_BETAS = 0.5, 0.9
# Distillation has stalled if doubling the batch count lowered the loss by less than this factor.
MIN_IMPROVEMENT = 1.1
MIN_STALLED_BATCHES = 32


class Samples(NamedTuple):
    tokens_1BT: NDArray
    lengths_1B: NDArray
    hidden_1BTW: Tensor  # the state from which each token was sampled

    def select_rows(self, rows: slice) -> Samples:
        return Samples(
            self.tokens_1BT[:, rows], self.lengths_1B[:, rows], self.hidden_1BTW[:, rows]
        )


class DistillationResult(NamedTuple):
    student: Adapters
    step_count: int
    is_stalled: bool


def distill_adapter(
    policy: Policy,
    teacher: Adapters,
    batches: Iterator[tuple[list[NDArray], NDArray]],
    sampling_params: SamplingParams,
    target_kl: float,
    max_steps: int,
) -> DistillationResult:
    """Train on `batches` of prompts and `seeds_B` until the KL is below `target_kl`, or stalls.

    A completion's loss is computed before the step that trains on it, so it is also the validation.
    """
    generator = BatchGenerator(policy, sampling_params)
    regression, prompts, samples = _fit_regression(generator, teacher, batches)
    optimizer = PolyakAdam(list(regression.offsets.values()))

    def train_on_batch(prompts: list[NDArray], samples: Samples) -> float:
        losses = []
        for start in range(0, len(prompts), MINIBATCH_SIZE)[: max_steps - optimizer.step_count]:
            end = start + MINIBATCH_SIZE
            minibatch = samples.select_rows(slice(GROUP_SIZE * start, GROUP_SIZE * end))
            losses.append(
                _accumulate_gradients(generator, regression, prompts[start:end], minibatch)
            )
            optimizer.update_parameters(losses[-1])
        return float(np.mean(losses))

    kl = IN_SAMPLE_CORRECTION * train_on_batch(prompts, samples)
    losses: list[float] = []
    last_log_time = time.monotonic()
    while kl > target_kl and optimizer.step_count < max_steps and not _is_stalled(losses):
        prompts, seeds_B = next(batches)
        cache = policy.prefill({}, prompts)
        losses.append(
            train_on_batch(
                prompts, _sample_completions(generator, teacher, prompts, cache, seeds_B)
            )
        )
        # One batch is a noisy estimate, and the least of many would be biased low.
        kl = float(np.mean(losses[-math.ceil(len(losses) / 3) :]))
        if time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
            logger.info(f"  step {optimizer.step_count}: {losses[-1]:.3f} nats per completion")
            last_log_time = time.monotonic()
    student = tree_map(Tensor.detach, regression.build_adapter())
    return DistillationResult(student, optimizer.step_count, _is_stalled(losses))


def _fit_regression(
    generator: BatchGenerator, teacher: Adapters, batches: Iterator[tuple[list[NDArray], NDArray]]
) -> tuple[AdapterRegression, list[NDArray], Samples]:
    """Return the regression, and the prompts and completions that it was fitted on."""
    policy = generator.policy
    prompt_lists, seeds = zip(*itertools.islice(batches, REGRESSION_BATCHES), strict=True)
    prompts = list(itertools.chain(*prompt_lists))
    regression = AdapterRegression(policy, teacher)
    with regression.record_prompts():
        cache = policy.prefill({}, prompts)
    samples = _sample_completions(generator, teacher, prompts, cache, np.concatenate(seeds))
    tokens_1BT, lengths_1B, _ = samples
    budget = policy.device_config.forward_tokens
    # Decoding may replay a CUDA graph, which runs no hook, so the completions are passed again.
    with regression.record_completions(int((lengths_1B + policy.suffix_length - 1).sum())):
        for *_, batch in make_micro_batches(policy, cache, tokens_1BT, lengths_1B, budget):
            compute_completion_states(policy, teacher, batch)
    return regression, prompts, samples


def _sample_completions(
    generator: BatchGenerator,
    teacher: Adapters,
    prompts: list[NDArray],
    cache: PromptKVCache,
    seeds_B: NDArray,
) -> Samples:
    tokens, _, hidden, lengths, _ = generator.generate(teacher, prompts, cache, seeds_B)
    return Samples(tokens.cpu().numpy(), lengths.cpu().numpy(), hidden)


def _accumulate_gradients(
    generator: BatchGenerator,
    regression: AdapterRegression,
    prompts: list[NDArray],
    samples: Samples,
) -> float:
    """Set the gradient of `regression.offsets`, and return the loss."""
    adapter = regression.build_adapter()
    # Micro-batches accumulate into leaves, so that the whitening is differentiated once.
    leaves = {name: LoRAWeights(a.detach().requires_grad_(), b) for name, (a, b) in adapter.items()}
    temperature = generator.sampling_params.temperature
    kl_B = compute_completion_kl(generator.policy, leaves, prompts, samples, temperature)
    for name, (lora_a_1RI, _) in leaves.items():
        if lora_a_1RI.grad is not None:
            adapter[name].lora_a_SRI.backward(lora_a_1RI.grad)
    return float(kl_B.mean())


def _is_stalled(losses: list[float]) -> bool:
    count = len(losses)
    return count >= MIN_STALLED_BATCHES and bool(
        np.mean(losses[count // 4 : count // 2]) < MIN_IMPROVEMENT * np.mean(losses[count // 2 :])
    )


class PolyakAdam:
    """Adam with Polyak's step size, which needs no tuning because the loss's minimum is near 0.

    The learning rate is POLYAK_FRACTION · loss / (gᵀ P g) for Adam's preconditioner P = 1 / √v.
    In expectation, the denominator is the sum of √v.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self.optimizer = torch.optim.Adam(parameters, betas=ADAM_BETAS, eps=1e-12, fused=True)
        self.step_count = 0
        self.loss_sum = self.gradient_sum = 0.0  # with exponential decay

    def update_parameters(self, loss: float) -> None:
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        self.loss_sum = ADAM_BETAS[1] * self.loss_sum + max(0, loss)
        gradient_norm = float(torch.nn.utils.get_total_norm(gradients, norm_type=1))
        self.gradient_sum = ADAM_BETAS[1] * self.gradient_sum + gradient_norm
        if self.gradient_sum:
            learning_rate = POLYAK_FRACTION * self.loss_sum / self.gradient_sum
            self.optimizer.param_groups[0]["lr"] = learning_rate
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.step_count += 1


def compute_completion_kl(
    policy: Policy,
    adapter: Adapters,
    context: PromptKVCache | Sequence[NDArray],
    samples: Samples,
    temperature: float,
) -> NDArray:
    """Return `kl_B`: each token's exact KL(sampling policy ‖ `adapter`), summed over a completion.

    `adapter` acts on `context` unless that is a cache. If it requires a gradient, that of the
    mean of `kl_B` is accumulated.
    """
    tokens_1BT, lengths_1B, sampled_1BTW = samples
    mask_BT = policy.device_config.to_device(make_completion_mask(lengths_1B, tokens_1BT.shape[2]))[
        0
    ]
    kl_BT = torch.zeros(mask_BT.shape, device=mask_BT.device)
    for _, part, batch in make_micro_batches(policy, context, tokens_1BT, lengths_1B):
        sampled_AW = sampled_1BTW[0, part][mask_BT[part]]
        hidden_AW = compute_completion_states(policy, adapter, batch)[: len(sampled_AW)]
        kl_A, gradients_AW = _compute_token_kl(policy.head, sampled_AW, hidden_AW, temperature)
        kl_BT[part] = kl_BT[part].masked_scatter(mask_BT[part], kl_A)
        if gradients_AW is not None:
            hidden_AW.backward(gradients_AW / len(kl_BT))
    return kl_BT.sum(dim=1).cpu().numpy()


@torch.no_grad()
def _compute_token_kl(
    head: LMHead, target_AW: Tensor, hidden_AW: Tensor, temperature: float
) -> tuple[Tensor, Tensor | None]:
    """Return `kl_A` and, if `hidden_AW` requires it, its gradient. Logits are held in chunks."""
    chunk_size = max(1, CPU_CHUNK_LOGITS // len(head.weight_VW))
    kl_values, gradients = [], []
    chunks = target_AW.split(chunk_size), hidden_AW.split(chunk_size)
    for target, hidden in zip(*chunks, strict=True):
        logits_AV = head.compute_logits(hidden)
        logprobs_AV = normalize_logits(logits_AV, temperature)
        target_logprobs_AV = normalize_logits(head.compute_logits(target), temperature)
        targets_AV = target_logprobs_AV.exp()
        kl_values.append((targets_AV * (target_logprobs_AV - logprobs_AV)).sum(dim=1))
        if hidden_AW.requires_grad:
            residuals_AV = (logprobs_AV.exp() - targets_AV) / temperature
            gradients.append(head.compute_input_gradient(residuals_AV, logits_AV))
    return torch.cat(kl_values), torch.cat(gradients) if gradients else None
