"""Fusing and compiling the decoder layers of a model on the packed back end."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from align.lora.fusion import fuse_projections
from align.lora.linear import MultiLoRALinear
from align.lora.quantized_linear import QuantizedLinear
from align.lora.weights import LoRAWeights
from align.models.device import DeviceConfig


def optimize_layers(model: Any, device_config: DeviceConfig) -> None:
    if device_config.fused_kernels:
        for name, module in list(model.named_modules()):
            if type(module) is type(model.model.norm) and module is not model.model.norm:
                norm = nn.RMSNorm(module.weight.shape, module.variance_epsilon)  # one kernel
                norm.weight = module.weight
                model.set_submodule(name, norm)
    if not device_config.compiler:
        return
    # Otherwise the first layer's input, which needs no gradient, has a graph of its own.
    model.get_input_embeddings().register_forward_hook(
        lambda _, __, output: output.requires_grad_(torch.is_grad_enabled())
    )
    # All layers share one compiled graph for each kind of pass.
    for layer in [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]:
        is_quantized = any(isinstance(module, QuantizedLinear) for module in layer.modules())
        if device_config.fused_kernels and not is_quantized:
            fuse_projections(layer, device_config.fused_mlp)
        layer.forward = device_config.compile_function(_specialize_widths(layer))


def _specialize_widths(layer: nn.Module) -> Callable[..., Tensor]:
    """Return the layer's forward pass, traced with constant widths and ranks.

    Each symbolic size adds to the tracing time, which a warm compilation cache does not save.
    """
    forward = layer.forward
    linears = [module for module in layer.modules() if isinstance(module, MultiLoRALinear)]

    def run_layer(hidden_STW: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        if torch.compiler.is_compiling():
            factors = [f for m in linears if isinstance(m.lora, LoRAWeights) for f in m.lora]
            for factor in factors:
                torch._dynamo.mark_static(factor, 1)
            embeddings = keywords.get("position_embeddings")
            for tensor in (
                *factors,
                hidden_STW,
                *(embeddings if type(embeddings) is tuple else ()),
            ):
                torch._dynamo.mark_static(tensor, 2)
        return forward(hidden_STW, *arguments, **keywords)

    return run_layer
