"""The frozen linear layer that applies each slot's update."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from align.lora.weights import LoRAUpdate, LoRAWeights

MAX_SKINNY_ROWS = 128  # up to here, the order of a CPU product's operands matters
BLOCK_ROWS = 8
LINEAR_TYPES = (nn.Linear, Conv1D)


def get_weight(linear: Any) -> Tensor:
    """Return `weight_OI`. GPT-2's Conv1D stores its transpose."""
    return linear.weight.T if isinstance(linear, Conv1D) else linear.weight


def is_quantized(linear: Any) -> bool:
    """Return whether `linear` is a `QuantizedLinear`, whose `weight` holds integer codes."""
    return not linear.weight.is_floating_point()


def get_feature_counts(linear: Any) -> tuple[int, int]:
    """Return the features in and out."""
    if is_quantized(linear):
        return linear.in_features, linear.out_features
    out_features, in_features = get_weight(linear).shape
    return in_features, out_features


class MultiLoRALinear(nn.Module):
    """A frozen linear layer plus, for each slot's consecutive tokens, that slot's update."""

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.in_features, self.out_features = get_feature_counts(base)
        self.is_quantized = is_quantized(base)
        self.lora: LoRAUpdate | None = None

    @property
    def weight(self) -> Tensor:
        return get_weight(self.base)

    @property
    def bias(self) -> Tensor | None:
        return self.base.bias

    def forward(self, inputs_I: Tensor) -> Tensor:
        if self.lora is None or (inputs_I.ndim == 3 and len(inputs_I) == self.lora.slot_count):
            return self._compute_outputs(inputs_I)
        inputs_STI = inputs_I.reshape(self.lora.slot_count, -1, inputs_I.shape[-1])
        return self._compute_outputs(inputs_STI).view(*inputs_I.shape[:-1], -1)

    def _compute_outputs(self, inputs_STI: Tensor) -> Tensor:
        if isinstance(self.lora, LoRAWeights) and torch.compiler.is_compiling():
            # The compiler fuses this sum into the next kernel, but copies before a sum in place.
            low_rank_STR = apply_factor(inputs_STI, self.lora.lora_a_SRI)
            return self.base(inputs_STI) + apply_factor(low_rank_STR, self.lora.lora_b_SOR)
        if self.is_quantized:
            outputs_STO = self.base(inputs_STI)
        else:
            outputs_STO = apply_frozen_weight(inputs_STI, self.weight)
            if self.base.bias is not None:
                outputs_STO += self.base.bias
        if self.lora is not None:
            self.lora.add_to(outputs_STO, inputs_STI)
        return outputs_STO


def apply_factor(inputs_STI: Tensor, factor_SOI: Tensor) -> Tensor:
    """Multiply by each slot's factor. Tracing `@` with symbolic sizes takes far longer than bmm."""
    return torch.bmm(inputs_STI, factor_SOI.mT)


def apply_frozen_weight(inputs_I: Tensor, weight_OI: Tensor) -> Tensor:
    """Multiply by a frozen matrix."""
    row_count = inputs_I.numel() // inputs_I.shape[-1]
    is_skinny = not torch.compiler.is_compiling() and 0 < row_count <= MAX_SKINNY_ROWS
    if not (is_skinny and inputs_I.is_cpu and weight_OI.is_contiguous()):
        return inputs_I @ weight_OI.T
    if row_count == 1 and len(weight_OI) % (thread_count := torch.get_num_threads()) == 0:
        # BLAS leaves a product with one vector to one thread, but spreads a batch of them.
        shards_POI = weight_OI.view(thread_count, -1, weight_OI.shape[1])
        inputs_P1I = inputs_I.reshape(1, 1, -1).expand(thread_count, 1, -1)
        return torch.bmm(inputs_P1I, shards_POI.mT).view(*inputs_I.shape[:-1], -1)
    inputs_NI = inputs_I.flatten(0, -2)
    if row_count > BLOCK_ROWS and row_count % BLOCK_ROWS:  # a partial block is slow
        inputs_NI = F.pad(inputs_NI, (0, 0, 0, -row_count % BLOCK_ROWS))
    # With the weight on the left, BLAS streams it instead of first repacking it.
    return (weight_OI @ inputs_NI.T).T[:row_count].contiguous().unflatten(0, inputs_I.shape[:-1])
