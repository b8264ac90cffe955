"""LoRA factors stacked over slots."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor


class LoRAWeights(NamedTuple):
    """One layer's update for each slot: ΔW = lora_b @ lora_a, with any scaling folded in."""

    lora_a_SRI: Tensor
    lora_b_SOR: Tensor

    @property
    def slot_count(self) -> int:
        return len(self.lora_a_SRI)

    def add_to(self, outputs_STO: Tensor, inputs_STI: Tensor) -> None:
        outputs_STO.baddbmm_(inputs_STI @ self.lora_a_SRI.mT, self.lora_b_SOR.mT)


class LoRAUpdate(Protocol):
    @property
    def slot_count(self) -> int: ...

    def add_to(self, outputs_STO: Tensor, inputs_STI: Tensor) -> None:
        """Add inputs · ΔWᵀ to the outputs, in place."""


Adapters = Mapping[str, LoRAWeights]
"""Factors by layer name. The empty mapping is the reference policy."""

LayerSizes = Mapping[str, tuple[int, int]]
"""Features in and out, by layer name."""


def count_slots(adapters: Adapters) -> int:
    return next((len(lora.lora_a_SRI) for lora in adapters.values()), 1)


def slice_adapters(adapters: Adapters, slots: slice) -> Adapters:
    return {
        name: LoRAWeights(lora_a[slots], lora_b[slots])
        for name, (lora_a, lora_b) in adapters.items()
    }


def sum_adapters(stacks: Sequence[Adapters]) -> Adapters:
    """Return the adapters whose updates are the sums of the stacks' updates. Ranks add."""
    # Summing factors would add the cross terms lora_b[i] @ lora_a[j]. Concatenating ranks is exact.
    total = {}
    for name in dict.fromkeys(name for stack in stacks for name in stack):
        factors_a, factors_b = zip(*(stack[name] for stack in stacks if name in stack), strict=True)
        total[name] = LoRAWeights(torch.cat(factors_a, dim=1), torch.cat(factors_b, dim=2))
    return total


def pad_rank(lora: LoRAWeights, rank: int) -> LoRAWeights:
    """Return the same update at a higher rank."""
    padding = rank - lora.lora_a_SRI.shape[1]
    return LoRAWeights(
        F.pad(lora.lora_a_SRI, (0, 0, 0, padding)), F.pad(lora.lora_b_SOR, (0, padding))
    )


def stack_adapters(stacks: Sequence[Adapters]) -> Adapters:
    """Return one stack of all the stacks' slots, at the highest of their ranks."""
    stacked = {}
    for name in stacks[0]:
        rank = max(stack[name].lora_a_SRI.shape[1] for stack in stacks)
        factors_a, factors_b = zip(*(pad_rank(stack[name], rank) for stack in stacks), strict=True)
        stacked[name] = LoRAWeights(torch.cat(factors_a), torch.cat(factors_b))
    return stacked


def cast_adapters(adapters: Adapters, like: Tensor) -> Adapters:
    """Return the adapters with the device and dtype of `like`."""
    return {
        name: LoRAWeights(lora_a.to(like), lora_b.to(like))
        for name, (lora_a, lora_b) in adapters.items()
    }
