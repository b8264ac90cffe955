"""Generating every slot's completion of every prompt, in one batch with one KV cache."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map

from align.config.schema import SamplingParams
from align.engine.sampler import NOISE_BLOCK_TOKENS, iterate_noise_blocks, sample_from_logits
from align.engine.stop_checker import StopChecker
from align.lora.weights import Adapters, count_slots, slice_adapters
from align.models.packing import round_up, split_by_token_budget
from align.models.policy import Decoder, DecodeShape, Policy, PromptKVCache

BYTES_PER_LOGIT = 16  # including the copies that sampling makes
STOP_CHECK_INTERVAL = 8  # in steps. On a GPU, each check synchronizes with the host

HiddenStateMode = Literal["keep", "offload", "discard"]
"""With "offload", the states move to the CPU if the completions do not fit in one batch."""


class GenerationOutput(NamedTuple):
    """Entries after a completion's end are finite and arbitrary."""

    tokens_SBT: Tensor
    logprobs_SBT: Tensor
    hidden_SBTW: Tensor  # the state from which each token was sampled. W is 0 if discarded
    lengths_SB: Tensor  # including the token that ended the completion
    is_finished_SB: Tensor  # False if the completion was truncated


class BatchGenerator:
    def __init__(self, policy: Policy, sampling_params: SamplingParams) -> None:
        self.policy = policy
        self.sampling_params = sampling_params
        self.stop_checker = StopChecker(policy, sampling_params.stop)
        self.sample_from_logits = sample_from_logits
        if policy.device_config.fused_kernels:
            self.sample_from_logits = policy.device_config.compile_function(sample_from_logits)
        self._captured: tuple[DecodeState, Callable[[], None]] | None = None

    @torch.no_grad()
    def generate(
        self,
        adapters: Adapters,
        prompts: Sequence[NDArray],
        reference_kv_cache: PromptKVCache,
        seeds_B: NDArray,
        paired: bool = False,
        hidden_states: HiddenStateMode = "keep",
    ) -> GenerationOutput:
        """Complete the prompts, which the reference policy has prefilled.

        With G seeds for each prompt, each slot samples G completions of it, which are consecutive.
        A completion's noise comes from its own seed, so it does not depend on the batch.
        If `paired`, all slots get the same noise.
        """
        policy, device_config = self.policy, self.policy.device_config
        budget, max_new_tokens = device_config.cache_bytes, self.sampling_params.max_new_tokens
        seeds_BG = np.reshape(seeds_B, (len(prompts), -1))
        token_bytes = reference_kv_cache.count_token_bytes()
        lengths = set(map(len, prompts))

        def count_prompt_bytes(slot_count: int, length: int = max(lengths)) -> int:
            shape = DecodeShape(slot_count, seeds_BG.shape[1], max_new_tokens)
            logit_bytes = slot_count * shape.group_size * len(policy.head_VW) * BYTES_PER_LOGIT
            return policy.count_cache_tokens(length, shape) * token_bytes + logit_bytes

        slot_count = count_slots(adapters)
        batch_bytes = count_prompt_bytes(slot_count) * len(prompts)
        # A persistent graph's cache is live beside the next batch's, so both must fit the budget.
        is_persistent = 2 * batch_bytes <= budget and max_new_tokens <= NOISE_BLOCK_TOKENS
        decode: Callable[[DecodeState], GenerationOutput] = self._decode_with_persistent_graph
        if not (device_config.graph_capturer and is_persistent):
            decode = DecodeState.decode_all
            self._captured = None

        def generate_part(slots: slice, part: slice) -> GenerationOutput:
            shape = DecodeShape(slots.stop - slots.start, seeds_BG.shape[1], max_new_tokens)
            reference = reference_kv_cache.select_prompts(part)
            decoder = policy.start_decoding(
                slice_adapters(adapters, slots), prompts[part], reference, shape
            )
            blocks = iterate_noise_blocks(
                policy, seeds_BG[part].ravel(), 1 if paired else slot_count, max_new_tokens
            )
            blocks = blocks if paired else map(itemgetter(slots), blocks)
            is_kept = hidden_states != "discard"
            output = decode(DecodeState(self, decoder, shape.slot_count, blocks, is_kept))
            if hidden_states == "offload" and batch_bytes > budget:
                return output._replace(hidden_SBTW=output.hidden_SBTW.cpu())
            return output

        # The slots are divided only if the completions of one prompt exceed the budget.
        size = next((n for n in range(slot_count, 1, -1) if count_prompt_bytes(n) <= budget), 1)
        prompt_bytes = count_prompt_bytes(size)
        if batch_bytes > budget:  # a part of shorter prompts may share fewer rows, and need more
            prompt_bytes = max(count_prompt_bytes(size, length) for length in lengths)
        parts = list(split_by_token_budget([prompt_bytes] * len(prompts), budget))
        outputs = [
            _concatenate_outputs([generate_part(slots, part) for part in parts], dim=1)
            for slots in split_by_token_budget([1] * slot_count, size)
        ]
        return _concatenate_outputs(outputs, dim=0)

    def _decode_with_persistent_graph(self, state: DecodeState) -> GenerationOutput:
        """Capturing takes longer than a short completion, so one graph serves similar batches."""
        if not (self._captured and self._captured[0].load_batch(state)):
            state.decoder.own_inputs()
            self._captured = state, self.policy.device_config.wrap_cuda_graph(state.decode_step)
        state, decode_step = self._captured
        return tree_map(torch.clone, state.decode_all(decode_step))


def _concatenate_outputs(outputs: Sequence[GenerationOutput], dim: int) -> GenerationOutput:
    if len(outputs) == 1:
        return outputs[0]
    return GenerationOutput(*(torch.cat(field, dim) for field in zip(*outputs, strict=True)))


class DecodeState:
    """One batch's decoding. Its tensors are updated in place, so a step can be a CUDA graph.

    A is an active prompt of a slot.
    """

    def __init__(
        self,
        generator: BatchGenerator,
        decoder: Decoder,
        slot_count: int,
        noise_blocks: Iterator[Tensor],
        keeps_hidden_states: bool,
    ) -> None:
        self.policy = generator.policy
        self.sampling_params = generator.sampling_params
        self.stop_checker = generator.stop_checker
        self.sample_from_logits = generator.sample_from_logits
        self.decoder = decoder
        self.noise_blocks = noise_blocks
        self.noise_SBT2C = next(noise_blocks)
        device = self.policy.device_config.device
        prompt_count = len(decoder.suffix_ids_BL)
        shape = slot_count, prompt_count, self.sampling_params.max_new_tokens
        self.output = GenerationOutput(
            torch.zeros(shape, dtype=torch.long, device=device),
            torch.zeros(shape, device=device),
            self.policy.head_VW.new_zeros(
                *shape, self.policy.head_VW.shape[1] * keeps_hidden_states
            ),
            torch.zeros(shape[:2], dtype=torch.long, device=device),
            torch.zeros(shape[:2], dtype=torch.bool, device=device),
        )
        self.slots_S1 = torch.arange(slot_count, device=device)[:, None]
        self.all_prompts_SB = torch.arange(prompt_count, device=device).expand(slot_count, -1)
        self.step = torch.zeros(1, dtype=torch.long, device=device)

    def load_batch(self, other: DecodeState) -> bool:
        """Copy `other` into the tensors that this state's graph reads. Return whether it fits."""
        targets, sources = (
            [state.noise_SBT2C, *state.output, state.step] for state in (self, other)
        )
        is_same_shape = [tensor.shape for tensor in targets] == [tensor.shape for tensor in sources]
        if not (is_same_shape and self.decoder.load_batch(other.decoder)):
            return False
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
        return True

    def decode_all(self, decode_step: Callable[[], None] | None = None) -> GenerationOutput:
        """Finished sequences leave the batch at every step or, with static shapes, every block.

        `decode_step` is a graph of the method, for completions of at most one block.
        """
        device_config, is_finished_SB = self.policy.device_config, self.output.is_finished_SB
        max_new_tokens = self.sampling_params.max_new_tokens
        self._sample_next(
            self.all_prompts_SB, self.decoder.suffix_ids_BL.expand(len(is_finished_SB), -1, -1)
        )
        check_interval = STOP_CHECK_INTERVAL if device_config.static_shapes else 1
        for step in range(1, max_new_tokens):
            if step % check_interval == 0 and is_finished_SB.all():
                break
            if is_new_block := step % NOISE_BLOCK_TOKENS == 0:
                self.noise_SBT2C.copy_(next(self.noise_blocks))
            if not device_config.static_shapes:
                decode_step = partial(self.decode_step, self._release_finished(step + 1))
            elif is_new_block or decode_step is None:
                active_SA = self._release_finished(round_up(step + 1, NOISE_BLOCK_TOKENS))
                decode_step = device_config.wrap_cuda_graph(partial(self.decode_step, active_SA))
            decode_step()
        return self.output

    def _release_finished(self, end_step: int) -> Tensor:
        """Return `active_SA` for the steps before `end_step`. Finished sequences pad its rows."""
        is_finished_SB = self.output.is_finished_SB
        is_active_SB = ~is_finished_SB.cpu().numpy()
        self.decoder.resize_cache(is_active_SB, self.policy.suffix_length + end_step - 1)
        active_count = self.policy.device_config.get_padded_length(is_active_SB.sum(axis=1).max())
        return is_finished_SB.argsort(dim=1, stable=True)[:, :active_count]

    def decode_step(self, active_SA: Tensor | None = None) -> None:
        active_SA = self.all_prompts_SB if active_SA is None else active_SA
        last_tokens_SA = self.output.tokens_SBT[self.slots_S1, active_SA, self.step - 1]
        self._sample_next(active_SA, last_tokens_SA[..., None])

    def _sample_next(self, active_SA: Tensor, tokens_SAL: Tensor) -> None:
        """Run `tokens_SAL` through the model, then sample and store each sequence's next token."""
        output = self.output
        sequences, index = (self.slots_S1, active_SA), (self.slots_S1, active_SA, self.step)
        hidden_SAW = self.decoder.run_step(active_SA, tokens_SAL)
        logits_NV = self.policy.head.compute_logits(hidden_SAW).flatten(0, 1)
        noise_SBT2C = self.noise_SBT2C.expand(len(active_SA), -1, -1, -1, -1)
        noise_N2C = noise_SBT2C[*sequences, self.step % NOISE_BLOCK_TOKENS].flatten(0, 1)
        tokens_N, logprobs_N = self.sample_from_logits(
            logits_NV, noise_N2C, self.sampling_params.temperature
        )
        output.tokens_SBT[index] = tokens_N.view_as(active_SA)
        output.logprobs_SBT[index] = logprobs_N.view_as(active_SA)
        if output.hidden_SBTW.numel():
            output.hidden_SBTW[index] = hidden_SAW.to(output.hidden_SBTW.dtype)
        output.lengths_SB.add_(~output.is_finished_SB)
        is_stopped_SA = self.stop_checker.check_stop(output.tokens_SBT[sequences], self.step)
        output.is_finished_SB[sequences] |= is_stopped_SA
        self.step.add_(1)
