"""Refits an adapter's `lora_a`, in closed form, so that it is nearly inactive on prompts.

A layer's inputs on prompts and on completions differ enough for a linear map to separate them. With
their second moments P and C, the A′ that minimizes

    E_completion ‖(A′ − A) x‖² + λ E_prompt ‖A′ x‖²    is    A − λ A P (C + λ P)⁻¹.

Moments are block-diagonal, to bound their memory: N blocks of D input features.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from align.lora.weights import Adapters, LoRAWeights
from align.models.policy import Policy

FIRST_PROMPT_WEIGHT = 2.0  # λ of the first layer
LAST_PROMPT_WEIGHT = 0.05
RIDGE = 0.01  # relative to each feature's second moment
MAX_BLOCK_WIDTH = 2048


class AdapterRegression:
    """Run the prompts in `record_prompts`, and then the completions in `record_completions`."""

    def __init__(self, policy: Policy, teacher: Adapters) -> None:
        self.linears = {name: policy.model.linears[name] for name in teacher}
        self.teacher = teacher
        self.owners: dict[str, str] = {}  # by layer, the first layer that reads the same tensor
        self.moments: dict[
            str, Tensor
        ] = {}  # by owner: λ P, then C + λ P, then its Cholesky factor
        self.offsets: dict[str, Tensor] = {}  # by layer, A′ − A in whitened coordinates: [N, R, D]

    @contextmanager
    def record_prompts(self) -> Iterator[None]:
        with self._record_inputs(1.0) as token_counts:
            yield
        for index, (owner, moments_NDD) in enumerate(self.moments.items()):  # in the order of calls
            # A prompt token affects completions only through later layers' keys and values.
            decay = (1 - index / len(self.moments)) ** 4
            weight = LAST_PROMPT_WEIGHT + (FIRST_PROMPT_WEIGHT - LAST_PROMPT_WEIGHT) * decay
            moments_NDD *= weight / token_counts[owner]
        for name, (lora_a_1RI, _) in self.teacher.items():
            self.offsets[name] = -_split_blocks(lora_a_1RI[0]) @ self.moments[self.owners[name]]

    @contextmanager
    def record_completions(self, token_count: int) -> Iterator[None]:
        with self._record_inputs(1 / token_count):
            yield
        for owner, moments_NDD in self.moments.items():
            diagonal_ND = moments_NDD.diagonal(dim1=1, dim2=2)
            diagonal_ND += RIDGE * (diagonal_ND + 0.1 * diagonal_ND.median()) + 1e-12
            self.moments[owner] = torch.linalg.cholesky(moments_NDD)
        for name, offsets_NRD in self.offsets.items():
            factor_NDD = self.moments[self.owners[name]].mT
            solution_NRD = torch.linalg.solve_triangular(
                factor_NDD, offsets_NRD, upper=True, left=False
            )
            self.offsets[name] = solution_NRD.contiguous().requires_grad_()

    def build_adapter(self) -> Adapters:
        """Return the adapter of `offsets`. The loss is better conditioned in them than in A′."""
        adapter = {}
        for name, (lora_a_1RI, lora_b_1OR) in self.teacher.items():
            change_NRD = torch.linalg.solve_triangular(
                self.moments[self.owners[name]], self.offsets[name], upper=False, left=False
            )
            change_RI = change_NRD.transpose(0, 1).flatten(1)[:, : lora_a_1RI.shape[2]]
            adapter[name] = LoRAWeights(lora_a_1RI + change_RI, lora_b_1OR)
        return adapter

    @contextmanager
    def _record_inputs(self, weight: float) -> Iterator[dict[str, int]]:
        """Add `weight` times each input's outer product to `moments`. Yield the token counts."""
        token_counts: dict[str, int] = {}
        previous: tuple[str, Tensor | None] = "", None

        def record_input(name: str, _: Any, inputs: tuple[Tensor]) -> None:
            nonlocal previous
            owner = self.owners.setdefault(name, previous[0] if inputs[0] is previous[1] else name)
            previous = owner, inputs[0]
            if owner != name:
                return
            inputs_NTD = _split_blocks(inputs[0].flatten(0, -2))
            block_count, token_count, width = inputs_NTD.shape
            if name not in self.moments:
                self.moments[name] = inputs_NTD.new_zeros(block_count, width, width)
            self.moments[name].baddbmm_(inputs_NTD.mT, inputs_NTD, alpha=weight)
            token_counts[name] = token_counts.get(name, 0) + token_count

        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            for name, linear in self.linears.items():
                stack.enter_context(linear.register_forward_pre_hook(partial(record_input, name)))
            yield token_counts


def _split_blocks(rows_TI: Tensor) -> Tensor:
    """Return `rows_NTD`, with zeros that fill the last block."""
    block_count = math.ceil(rows_TI.shape[1] / MAX_BLOCK_WIDTH)
    padded_TI = F.pad(rows_TI, (0, -rows_TI.shape[1] % block_count))
    return padded_TI.unflatten(1, (block_count, -1)).transpose(0, 1)
