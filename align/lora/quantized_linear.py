"""A frozen linear layer that stores bitsandbytes' codes, and dequantizes them for each product.

Activations are never quantized, so a row's output does not depend on the rest of its batch.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
lazy import bitsandbytes.functional

from align.lora.linear import apply_frozen_weight

INT8_MAX = 127


class QuantizedLinear(nn.Linear):
    """As in bitsandbytes' own layers, `weight` holds the codes and not the matrix."""

    def __init__(self, layer: Any) -> None:
        """Take the tensors of a `Linear4bit` in nf4, or of a `Linear8bitLt`."""
        nn.Module.__init__(self)  # nn.Linear's would allocate the matrix
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        self.is_conv1d = issubclass(layer.source_cls, Conv1D)
        if state := getattr(layer.weight, "quant_state", None):
            codes = layer.weight.data.view(torch.uint8)
            scales = state.absmax
            if state.nested:  # double quantization
                scales = bitsandbytes.functional.dequantize_blockwise(scales, state.state2)
                scales += state.offset
            self.block_size = state.blocksize
        else:
            codes = layer.weight.data
            scales = layer.weight.SCB / INT8_MAX
            self.block_size = self.in_features
        self.register_buffer("weight", codes)
        self.scales = nn.Buffer(scales.float())
        self.register_parameter("bias", layer.bias)
        self.lora_a_RI: Tensor | None = None
        self.lora_b_OR: Tensor | None = None

    def set_frozen_update(self, lora_a_RI: Tensor, lora_b_OR: Tensor) -> None:
        """Add `lora_b_OR @ lora_a_RI` to the matrix. It stays factored: merging would round it."""
        self.lora_a_RI = nn.Parameter(lora_a_RI, requires_grad=False)
        self.lora_b_OR = nn.Parameter(lora_b_OR, requires_grad=False)

    def forward(self, inputs_I: Tensor) -> Tensor:
        outputs_O = _apply_quantized_weight(inputs_I, *self._get_operands(), False)
        if self.bias is not None:
            outputs_O += self.bias
        if self.lora_a_RI is not None and self.lora_b_OR is not None:
            outputs_O += F.linear(F.linear(inputs_I, self.lora_a_RI), self.lora_b_OR)
        return outputs_O

    def dequantize_layer(self) -> nn.Module:
        """Return the stock float32 layer that computes the same function."""
        weight_OI = _dequantize_weight(*self._get_operands(), torch.float32)
        if self.lora_a_RI is not None and self.lora_b_OR is not None:
            weight_OI += self.lora_b_OR @ self.lora_a_RI
        with torch.device("meta"):
            layer: Any = (
                Conv1D(self.out_features, self.in_features)
                if self.is_conv1d
                else nn.Linear(self.in_features, self.out_features)
            )
        weight = weight_OI.T.contiguous() if self.is_conv1d else weight_OI
        layer.weight = nn.Parameter(weight, requires_grad=False)
        layer.bias = self.bias
        return layer

    def _get_operands(self) -> tuple[Tensor, Tensor, int, list[int]]:
        return self.weight, self.scales, self.block_size, [self.out_features, self.in_features]


def _dequantize_weight(
    codes: Tensor, scales: Tensor, block_size: int, shape: list[int], dtype: torch.dtype
) -> Tensor:
    if codes.dtype == torch.int8:
        return torch.mul(codes, scales[:, None], out=torch.empty_like(codes, dtype=dtype))
    return torch.ops.bitsandbytes.dequantize_4bit.default(
        codes, scales, block_size, "nf4", shape, dtype
    )


# An opaque operator, so that neither autograd nor torch.compile saves the dequantized matrix.
@torch.library.custom_op("align::apply_quantized_weight", mutates_args=())
def _apply_quantized_weight(
    inputs: Tensor,
    codes: Tensor,
    scales: Tensor,
    block_size: int,
    shape: list[int],
    is_backward: bool,
) -> Tensor:
    weight_OI = _dequantize_weight(codes, scales, block_size, shape, inputs.dtype)
    outputs = inputs @ weight_OI if is_backward else apply_frozen_weight(inputs, weight_OI)
    return outputs.detach()  # autograd forbids adding in place to a view that an operator returns


@_apply_quantized_weight.register_fake
def _make_fake_outputs(inputs: Tensor, *operands: Any) -> Tensor:
    *_, (out_features, in_features), is_backward = operands
    return inputs.new_empty(*inputs.shape[:-1], in_features if is_backward else out_features)


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, codes, scales, ctx.block_size, ctx.shape, _ = inputs
    ctx.save_for_backward(codes, scales)


def _compute_input_gradient(ctx: Any, gradient_O: Tensor) -> tuple[Tensor | None, ...]:
    operands = *ctx.saved_tensors, ctx.block_size, ctx.shape
    return _apply_quantized_weight(gradient_O, *operands, True), None, None, None, None, None


_apply_quantized_weight.register_autograd(_compute_input_gradient, setup_context=_save_operands)
