"""Fused projections for compiled layers: linear layers that share their inputs share one product.

The stock modules keep their adapters and their weights, which become views of one matrix. They
still run any pass whose updates are not plain LoRA factors.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from align.lora.linear import MultiLoRALinear, apply_factor
from align.lora.weights import LoRAWeights
lazy from align.lora import swiglu

MAX_FUSED_RANK = 32  # above it, the SwiGLU kernel exceeds the shared memory of consumer GPUs


def fuse_projections(layer: Any, fuse_mlp: bool) -> None:
    """Replace a decoder layer's q, k and v projections and, if `fuse_mlp`, its SwiGLU MLP."""
    attention = layer.self_attn
    attention.qkv_proj = qkv = QKVLinear([attention.q_proj, attention.k_proj, attention.v_proj])
    attention.q_proj, attention.k_proj, attention.v_proj = (QKVOutput(qkv, i) for i in range(3))
    if fuse_mlp:
        layer.mlp = FusedMLP(layer.mlp)


class MergedLinear(nn.Module):
    """The frozen weights of several layers, concatenated along their outputs."""

    def __init__(self, members: Sequence[MultiLoRALinear]) -> None:
        super().__init__()
        self.members: Any = nn.ModuleList(members)
        bases = [member.base for member in members]
        self.output_sizes = [base.out_features for base in bases]
        self.weight = self._merge_parameters([base.weight for base in bases])
        self.bias = (
            None if bases[0].bias is None else self._merge_parameters([base.bias for base in bases])
        )

    def _merge_parameters(self, parameters: Sequence[Tensor]) -> Tensor:
        merged = torch.cat(list(parameters))
        for parameter, view in zip(parameters, merged.split(self.output_sizes), strict=True):
            parameter.data = view
        return nn.Parameter(merged, requires_grad=False)

    def forward(self, inputs_STI: Tensor) -> tuple[Tensor, Tensor]:
        """Return the members' frozen outputs and their low-rank activations, each concatenated."""
        lora_a_SRI = torch.cat([member.lora.lora_a_SRI for member in self.members], dim=1)
        return F.linear(inputs_STI, self.weight, self.bias), apply_factor(inputs_STI, lora_a_SRI)


class QKVLinear(MergedLinear):
    def __init__(self, members: Sequence[MultiLoRALinear]) -> None:
        super().__init__(members)
        self.outputs: Sequence[Tensor] | None = None  # from the query's call to the value's

    def compute_outputs(self, inputs_STI: Tensor) -> Sequence[Tensor]:
        if _get_common_rank(self.members) is None:
            return [member(inputs_STI) for member in self.members]
        outputs_STO, low_rank_STR = self(inputs_STI)
        rank = low_rank_STR.shape[2] // 3
        diagonal_blocks = [
            F.pad(member.lora.lora_b_SOR, (index * rank, (2 - index) * rank))
            for index, member in enumerate(self.members)
        ]
        outputs_STO = outputs_STO + apply_factor(low_rank_STR, torch.cat(diagonal_blocks, dim=1))
        return outputs_STO.split(self.output_sizes, dim=2)


class QKVOutput(nn.Module):
    """Stands in for q_proj, k_proj or v_proj, which the stock attention calls in that order."""

    def __init__(self, qkv: QKVLinear, index: int) -> None:
        super().__init__()
        self.qkv, self.index = qkv, index

    def forward(self, inputs_STI: Tensor) -> Tensor:
        outputs = self.qkv.outputs if self.index else self.qkv.compute_outputs(inputs_STI)
        assert outputs is not None
        self.qkv.outputs = outputs if self.index < 2 else None
        return outputs[self.index]


class FusedMLP(nn.Module):
    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.mlp = mlp
        self.gate_up_proj = MergedLinear([mlp.gate_proj, mlp.up_proj])
        self.compute_swiglu = swiglu.compute_lora_swiglu  # imports Triton, before any tracing

    def forward(self, inputs_STW: Tensor) -> Tensor:
        gate, up, down = self.mlp.gate_proj, self.mlp.up_proj, self.mlp.down_proj
        rank = _get_common_rank([gate, up, down])
        if rank is None or rank > MAX_FUSED_RANK:
            return self.mlp(inputs_STW)
        factors_S3FR = torch.stack(
            [gate.lora.lora_b_SOR, up.lora.lora_b_SOR, down.lora.lora_a_SRI.mT], dim=1
        )
        hidden_STF, low_rank_STR = self.compute_swiglu(*self.gate_up_proj(inputs_STW), factors_S3FR)
        return down.base(hidden_STF) + apply_factor(low_rank_STR, down.lora.lora_b_SOR)


def _get_common_rank(linears: Sequence[MultiLoRALinear]) -> int | None:
    """Return the layers' LoRA rank, or None unless all have plain factors of one rank."""
    ranks = [
        linear.lora.lora_a_SRI.shape[1]
        for linear in linears
        if isinstance(linear.lora, LoRAWeights)
    ]
    is_common = len(ranks) == len(linears) and all(rank == ranks[0] for rank in ranks)
    return ranks[0] if is_common else None
