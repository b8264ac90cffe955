"""Loading a base model through bitsandbytes, for `model.quantization`."""

from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import Any

from torch import nn
from transformers import BitsAndBytesConfig
lazy import bitsandbytes.nn

from align.config.schema import ModelConfig
from align.errors import UserError
from align.lora.quantized_linear import QuantizedLinear
from align.utils.malloc import trim_heap

# The arguments of BitsAndBytesConfig with which stock transformers computes our policy.
BITSANDBYTES_KWARGS: dict[str, dict[str, Any]] = {
    # No double quantization: it saves 0.4 bits a weight, and its codes depend on the device.
    "nf4": {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_compute_dtype": "float32",
    },
    # LLM.int8 rounds the activations of each column that no row of the batch has an outlier in.
    # At this threshold, the smallest that float16 holds well, every column has one.
    "int8": {"load_in_8bit": True, "llm_int8_threshold": 1e-4},
}


def make_quantization_options(config: ModelConfig, architecture: Any) -> dict[str, Any]:
    """Return `from_pretrained`'s arguments for `config.quantization`, given the model's config.

    Pass dtype=float32 with them, so that the codes do not depend on `runtime.dtype`.
    """
    validate_saved_quantization(config, architecture)
    if not config.quantization:
        return {}
    if not find_spec("bitsandbytes"):
        raise UserError(
            f"model.quantization={config.quantization} needs bitsandbytes. Install the "
            "`quantization` extra, or run `pip install bitsandbytes`."
        )
    kwargs = BITSANDBYTES_KWARGS[config.quantization]
    # Each matrix is quantized as it is read. On the CPU, so that every device gets the same codes.
    options: dict[str, Any] = {"device_map": "cpu"}
    if not (saved := getattr(architecture, "quantization_config", None)):
        return options | {"quantization_config": BitsAndBytesConfig(**kwargs)}
    architecture.quantization_config = saved | kwargs  # it takes precedence over an argument
    return options | {"config": architecture}


def validate_saved_quantization(config: ModelConfig, architecture: Any) -> None:
    """Raise if the checkpoint is quantized in a format other than `config.quantization`."""
    if not (saved := getattr(architecture, "quantization_config", None)):
        return
    method = saved.get("quant_method", "bitsandbytes")
    if method == "bitsandbytes":
        method = "int8" if saved.get("load_in_8bit") else saved.get("bnb_4bit_quant_type", "fp4")
    if method not in BITSANDBYTES_KWARGS:
        raise UserError(
            f"model.name={config.name} is quantized with {method}, which pareto-align cannot run "
            "exactly. Use the unquantized checkpoint, with model.quantization=nf4 or int8."
        )
    if method != config.quantization:
        raise UserError(
            f"model.name={config.name} is quantized with {method}, but model.quantization="
            f"{config.quantization or 'null'}. Set model.quantization={method}, or use the "
            "unquantized checkpoint."
        )


def release_quantized_matrices() -> AbstractContextManager[Any]:
    """While loading, return each float32 matrix's memory to the OS once its codes are stored.

    The codes fragment glibc's heap, which would otherwise grow to the unquantized model's size.
    """

    def trim_after_codes(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if not (parameter.is_floating_point() or parameter.is_meta):
            trim_heap()

    return nn.modules.module.register_module_parameter_registration_hook(trim_after_codes)


def replace_bitsandbytes_layers(model: Any) -> None:
    """Replace them with `QuantizedLinear`. transformers and PEFT then see an ordinary model."""
    head = model.get_output_embeddings()
    for name, module in list(model.named_modules()):
        if isinstance(module, bitsandbytes.nn.Linear4bit | bitsandbytes.nn.Linear8bitLt):
            layer = QuantizedLinear(module)
            model.set_submodule(name, layer.dequantize_layer() if module is head else layer)
    model.hf_quantizer.remove_quantization_config(model)
    for name in ("is_loaded_in_4bit", "is_loaded_in_8bit", "hf_device_map"):
        vars(model).pop(name, None)


def dequantize_layers(model: Any) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module, QuantizedLinear):
            model.set_submodule(name, module.dequantize_layer())
