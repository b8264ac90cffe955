"""SwiGLU with the LoRA products on both sides of it, as one Triton kernel for each direction.

The MLP's intermediate activations are the widest in the model. With library kernels, each of the
three adapters adds passes over them. By count, about 26 values a feature then cross GPU memory in a
forward and a backward pass, and here 8 do. The frozen matrices stay with cuBLAS.

F is an intermediate feature. The gate and up projections are side by side in `projections_ST2F`,
and their low-rank activations in `low_rank_ST2R`. `factors_S3FR` stacks the gate and up
projections' lora_b and the down projection's transposed lora_a.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

FORWARD_CONFIG = {"BLOCK_T": 64, "BLOCK_F": 64, "num_warps": 4, "num_stages": 3}
BACKWARD_CONFIG = {"BLOCK_T": 64, "BLOCK_F": 64, "num_warps": 4, "num_stages": 3}
FORWARD_BLOCKS_PER_PROGRAM = 4
MIN_BACKWARD_PROGRAMS = 1024  # several for each multiprocessor


@triton.jit
def _make_block(base, rows, row_count, row_stride, columns, column_count):  # type: ignore[no-untyped-def]
    """Return the pointers and the mask of a block of a row-major matrix."""
    mask = (rows[:, None] < row_count) & (columns[None, :] < column_count)
    return base + rows[:, None] * row_stride + columns[None, :], mask


@triton.jit
def _load_block(base, rows, row_count, row_stride, columns, column_count):  # type: ignore[no-untyped-def]
    pointers, mask = _make_block(base, rows, row_count, row_stride, columns, column_count)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def _store_block(values, base, rows, row_count, row_stride, columns, column_count):  # type: ignore[no-untyped-def]
    pointers, mask = _make_block(base, rows, row_count, row_stride, columns, column_count)
    tl.store(pointers, values.to(base.dtype.element_ty), mask)


@triton.jit
def _add_product(total, left, right):  # type: ignore[no-untyped-def]
    return tl.dot(left, right, total.to(tl.float32), input_precision="ieee")


@triton.jit(do_not_specialize=["T"])
def _forward_kernel(  # type: ignore[no-untyped-def]
    projections,
    low,
    factors,
    hidden,
    partial_low_down,
    T,
    F: tl.constexpr,
    R: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_F: tl.constexpr,
    BLOCK_R: tl.constexpr,
):
    """A program takes BLOCK_T tokens of one slot through BLOCK_COUNT blocks of features."""
    split, slot = tl.program_id(0), tl.program_id(2).to(tl.int64)
    first_token = tl.program_id(1) * BLOCK_T
    token_count = T - first_token
    tokens, ranks = tl.arange(0, BLOCK_T), tl.arange(0, BLOCK_R)
    row = slot * T + first_token
    projections += row * 2 * F
    low += row * 2 * R
    factors += slot * 3 * F * R
    low_gate = _load_block(low, tokens, token_count, 2 * R, ranks, R)
    low_up = _load_block(low + R, tokens, token_count, 2 * R, ranks, R)
    low_down = tl.zeros((BLOCK_T, BLOCK_R), tl.float32)
    for block in range(BLOCK_COUNT):
        features = (split * BLOCK_COUNT + block) * BLOCK_F + tl.arange(0, BLOCK_F)
        gate = _load_block(projections, tokens, token_count, 2 * F, features, F)
        up = _load_block(projections + F, tokens, token_count, 2 * F, features, F)
        gate_factor = _load_block(factors, features, F, R, ranks, R)
        up_factor = _load_block(factors + F * R, features, F, R, ranks, R)
        down_factor = _load_block(factors + 2 * F * R, features, F, R, ranks, R)
        gate = _add_product(gate, low_gate, gate_factor.T)
        up = _add_product(up, low_up, up_factor.T)
        output = (gate * tl.sigmoid(gate) * up).to(down_factor.dtype)
        _store_block(output, hidden + row * F, tokens, token_count, F, features, F)
        low_down = _add_product(low_down, output, down_factor)
    partial_low_down += (split.to(tl.int64) * tl.num_programs(2) * T + row) * R
    _store_block(low_down, partial_low_down, tokens, token_count, R, ranks, R)


@triton.jit(do_not_specialize=["T", "block_count"])
def _backward_kernel(  # type: ignore[no-untyped-def]
    grad_hidden,
    grad_low_down,
    projections,
    low,
    factors,
    grad_projections,
    partial_grad_low,
    partial_grad_factors,
    T,
    block_count,
    F: tl.constexpr,
    R: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_F: tl.constexpr,
    BLOCK_R: tl.constexpr,
):
    """A program takes BLOCK_F features of one slot through `block_count` blocks of tokens."""
    feature_block, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot, slot_count = tl.program_id(2).to(tl.int64), tl.num_programs(2)
    features = tl.program_id(0) * BLOCK_F + tl.arange(0, BLOCK_F)
    ranks = tl.arange(0, BLOCK_R)
    first_token = split * block_count * BLOCK_T
    token_count = T - first_token
    row = slot * T + first_token
    grad_hidden += row * F
    grad_low_down += row * R
    projections += row * 2 * F
    grad_projections += row * 2 * F
    low += row * 2 * R
    partial_grad_low += (feature_block * slot_count * T + row) * 2 * R
    factors += slot * 3 * F * R
    gate_factor = _load_block(factors, features, F, R, ranks, R)
    up_factor = _load_block(factors + F * R, features, F, R, ranks, R)
    down_factor = _load_block(factors + 2 * F * R, features, F, R, ranks, R)
    grad_gate_factor = tl.zeros((BLOCK_F, BLOCK_R), tl.float32)
    grad_up_factor = tl.zeros((BLOCK_F, BLOCK_R), tl.float32)
    grad_down_factor = tl.zeros((BLOCK_F, BLOCK_R), tl.float32)
    zeros = tl.zeros((BLOCK_T, BLOCK_R), tl.float32)
    for block in range(block_count):
        tokens = block * BLOCK_T + tl.arange(0, BLOCK_T)
        gate = _load_block(projections, tokens, token_count, 2 * F, features, F)
        up = _load_block(projections + F, tokens, token_count, 2 * F, features, F)
        grad = _load_block(grad_hidden, tokens, token_count, F, features, F)
        low_gate = _load_block(low, tokens, token_count, 2 * R, ranks, R)
        low_up = _load_block(low + R, tokens, token_count, 2 * R, ranks, R)
        grad_low = _load_block(grad_low_down, tokens, token_count, R, ranks, R)
        gate = _add_product(gate, low_gate, gate_factor.T)
        up = _add_product(up, low_up, up_factor.T)
        grad = _add_product(grad, grad_low, down_factor.T)
        sigmoid = tl.sigmoid(gate)
        activation = gate * sigmoid
        output = (activation * up).to(grad_low.dtype)
        grad_gate = (grad * up * (sigmoid + activation * (1 - sigmoid))).to(grad_low.dtype)
        grad_up = (grad * activation).to(grad_low.dtype)
        _store_block(grad_gate, grad_projections, tokens, token_count, 2 * F, features, F)
        _store_block(grad_up, grad_projections + F, tokens, token_count, 2 * F, features, F)
        grad_gate_factor = _add_product(grad_gate_factor, grad_gate.T, low_gate)
        grad_up_factor = _add_product(grad_up_factor, grad_up.T, low_up)
        grad_down_factor = _add_product(grad_down_factor, output.T, grad_low)
        grad_low_gate = _add_product(zeros, grad_gate, gate_factor)
        grad_low_up = _add_product(zeros, grad_up, up_factor)
        _store_block(grad_low_gate, partial_grad_low, tokens, token_count, 2 * R, ranks, R)
        _store_block(grad_low_up, partial_grad_low + R, tokens, token_count, 2 * R, ranks, R)
    partial_grad_factors += (split * slot_count + slot) * 3 * F * R
    _store_block(grad_gate_factor, partial_grad_factors, features, F, R, ranks, R)
    _store_block(grad_up_factor, partial_grad_factors + F * R, features, F, R, ranks, R)
    _store_block(grad_down_factor, partial_grad_factors + 2 * F * R, features, F, R, ranks, R)


def _get_size_arguments(factors_S3FR: Tensor) -> dict[str, int]:
    feature_count, rank = factors_S3FR.shape[2:]
    return {"F": feature_count, "R": rank, "BLOCK_R": max(16, triton.next_power_of_2(rank))}


@torch.library.custom_op("pareto_align::lora_swiglu", mutates_args=())
def compute_lora_swiglu(
    projections_ST2F: Tensor, low_rank_ST2R: Tensor, factors_S3FR: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `hidden_STF` = silu(gate) · up with both adapters applied, and its `low_down_STR`."""
    (slot_count, token_count, _), sizes = low_rank_ST2R.shape, _get_size_arguments(factors_S3FR)
    split_count = triton.cdiv(sizes["F"], FORWARD_CONFIG["BLOCK_F"] * FORWARD_BLOCKS_PER_PROGRAM)
    hidden_STF = low_rank_ST2R.new_empty(slot_count, token_count, sizes["F"])
    partial_sums = low_rank_ST2R.new_empty(split_count, slot_count, token_count, sizes["R"])
    _forward_kernel[split_count, triton.cdiv(token_count, FORWARD_CONFIG["BLOCK_T"]), slot_count](
        *(tensor.contiguous() for tensor in (projections_ST2F, low_rank_ST2R, factors_S3FR)),
        hidden_STF,
        partial_sums,
        token_count,
        BLOCK_COUNT=FORWARD_BLOCKS_PER_PROGRAM,
        **sizes | FORWARD_CONFIG,
    )
    return hidden_STF, partial_sums.sum(dim=0)


@torch.library.custom_op("pareto_align::lora_swiglu_backward", mutates_args=())
def _compute_gradients(
    grad_hidden_STF: Tensor,
    grad_low_down_STR: Tensor,
    projections_ST2F: Tensor,
    low_rank_ST2R: Tensor,
    factors_S3FR: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = grad_hidden_STF, grad_low_down_STR, projections_ST2F, low_rank_ST2R, factors_S3FR
    (slot_count, token_count, _), sizes = low_rank_ST2R.shape, _get_size_arguments(factors_S3FR)
    feature_blocks = triton.cdiv(sizes["F"], BACKWARD_CONFIG["BLOCK_F"])
    token_blocks = triton.cdiv(token_count, BACKWARD_CONFIG["BLOCK_T"])
    max_splits = triton.cdiv(MIN_BACKWARD_PROGRAMS, feature_blocks * slot_count)
    blocks_per_program = triton.cdiv(token_blocks, max_splits)
    split_count = triton.cdiv(token_blocks, blocks_per_program)
    grad_projections_ST2F = low_rank_ST2R.new_empty(projections_ST2F.shape)
    # Partial sums, not atomic additions, add no run-to-run variation.
    partial_grad_low = low_rank_ST2R.new_empty(feature_blocks, *low_rank_ST2R.shape)
    partial_grad_factors = low_rank_ST2R.new_empty(split_count, *factors_S3FR.shape)
    _backward_kernel[feature_blocks, split_count, slot_count](
        *(tensor.contiguous() for tensor in inputs),
        grad_projections_ST2F,
        partial_grad_low,
        partial_grad_factors,
        token_count,
        blocks_per_program,
        **sizes | BACKWARD_CONFIG,
    )
    return grad_projections_ST2F, partial_grad_low.sum(dim=0), partial_grad_factors.sum(dim=0)


@compute_lora_swiglu.register_fake
def _(projections_ST2F: Tensor, low_rank_ST2R: Tensor, factors_S3FR: Tensor) -> tuple[Tensor, ...]:
    return tuple(
        low_rank_ST2R.new_empty(*low_rank_ST2R.shape[:2], size) for size in factors_S3FR.shape[2:]
    )


@_compute_gradients.register_fake
def _(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in tensors[2:])


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs)


compute_lora_swiglu.register_autograd(
    lambda ctx, *grads: _compute_gradients(*grads, *ctx.saved_tensors), setup_context=_save_inputs
)
