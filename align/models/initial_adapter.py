"""Reads `model.adapter` as an update of the unmodified base model."""

from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
lazy import peft

from align.errors import UserError
from align.lora.linear import LINEAR_TYPES, get_weight, is_quantized
from align.lora.weights import Adapters, LoRAWeights, sum_adapters

# Their change of the base weights has full rank, or depends on data that the adapter lacks.
UNSUPPORTED_INITIALIZATIONS = ("loftq", "corda", "astra")
# These neither read nor change the base weights, which a quantized layer does not hold.
WEIGHT_FREE_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
RELATIVE_TOLERANCE = 1e-4  # of a layer's output; float32 rounding is about 1e-6
# Of `is_base_component`: near 1 for PiSSA and OLoRA, and near 0 for a LoRA that started at zero.
MIN_COMPONENT_COSINE = 0.5
MERGE_HINT = "Merge it into the model, and give that directory as model.name."


class InitialAdapter(NamedTuple):
    update: Adapters  # the whole difference from the base model
    saved_factors: Adapters  # the adapter file's part of it, which is reproducible bit for bit


@torch.no_grad()
def load_initial_adapter(model: Any, name: str) -> InitialAdapter:
    """Return the update that PEFT's load of the adapter applies. `model` keeps its weights.

    PiSSA and OLoRA subtract their initial factors from the base weights. That is part of the
    update, which then has twice the rank, as in PEFT's own conversion to a plain LoRA.
    """
    linears = {key: m for key, m in model.named_modules() if isinstance(m, LINEAR_TYPES)}
    original_outputs = {key: _probe_weight(m) for key, m in linears.items() if not is_quantized(m)}
    has_quantized_layers = len(original_outputs) < len(linears)
    # An adapter of a multimodal checkpoint may have been trained on its text model alone.
    is_nested = any(key.startswith("model.language_model.") for key in linears)
    key_mapping = {r"^model\.layers\.": "model.language_model.layers."} if is_nested else {}
    try:
        config = peft.PeftConfig.from_pretrained(name)
        if not isinstance(config, peft.LoraConfig) or config.layer_replication:
            raise _make_unsupported_error(name)
        if config.init_lora_weights in UNSUPPORTED_INITIALIZATIONS:
            raise _make_initialization_error(name, config.init_lora_weights)
        if has_quantized_layers and config.init_lora_weights not in WEIGHT_FREE_INITIALIZATIONS:
            raise UserError(
                f"model.adapter={name} has init_lora_weights={config.init_lora_weights}, which "
                f"needs the unquantized weights. {MERGE_HINT} Or unset model.quantization."
            )
        # pissa_niter_N uses a randomized SVD, and every process must get the same weights.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            wrapped = peft.PeftModel(model, config)
        initial_factors = _copy_factors(model)
        wrapped.load_adapter(name, "default", torch_device="cpu", key_mapping=key_mapping)
        saved = peft.load_peft_weights(name, device="cpu", key_mapping=key_mapping)
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        raise UserError(f"cannot load model.adapter={name}: {error}") from error
    factors = _copy_factors(model)
    wrapped.unload()
    expected_keys = {f"base_model.model.{key}.lora_{x}.weight" for key in factors for x in "AB"}
    if saved.keys() != expected_keys | _find_untrained_keys(saved, config):
        raise _make_unsupported_error(name)
    offsets = {}
    for key, (lora_a_1RI, lora_b_1OR) in initial_factors.items():
        linear = model.get_submodule(key)
        if is_quantized(linear):
            continue
        if not _is_unchanged(linear, original_outputs[key]):
            get_weight(linear).add_(lora_b_1OR[0] @ lora_a_1RI[0])
            offsets[key] = LoRAWeights(lora_a_1RI, -lora_b_1OR)
        if not _is_unchanged(linear, original_outputs[key]):
            raise _make_initialization_error(name, config.init_lora_weights)
    return InitialAdapter(sum_adapters([offsets, factors]), factors)


def changes_base_weights(name: str) -> bool | None:
    """Return whether the adapter is a PiSSA or OLoRA adapter, or None if it cannot be read."""
    try:
        config = peft.PeftConfig.from_pretrained(name)
    except OSError, ValueError:
        return None
    return str(getattr(config, "init_lora_weights", "")).lower().startswith(("pissa", "olora"))


@torch.no_grad()
def is_base_component(model: Any, factors: Adapters) -> bool:
    """Return whether the factors were initialized from `model`'s weights, as by PiSSA or OLoRA.

    Both start at a multiple of the weight's projection onto the columns of B.
    """
    cosines = []
    for key, ((lora_a_RI,), (lora_b_OR,)) in factors.items():
        projection_OI = lora_b_OR @ (torch.linalg.pinv(lora_b_OR) @ model.get_submodule(key).weight)
        update_OI = lora_b_OR @ lora_a_RI
        cosines.append(torch.cosine_similarity(update_OI.flatten(), projection_OI.flatten(), dim=0))
    return bool(torch.stack(cosines).median() > MIN_COMPONENT_COSINE)


def _find_untrained_keys(saved: dict[str, Tensor], config: Any) -> set[str]:
    """Return the keys of the layers whose update is zero, as a vision tower's is after text."""
    if config.init_lora_weights not in (True, "gaussian"):  # others may change the base weights
        return set()
    keys_b = [key for key in saved if key.endswith(".lora_B.weight") and not saved[key].any()]
    return {*keys_b, *(key.replace(".lora_B.", ".lora_A.") for key in keys_b)}


def _copy_factors(model: Any) -> Adapters:
    """Return the decoder layers' plain LoRA factors, as PEFT itself scales them."""
    layers: dict[str, Any] = {
        key: layer
        for key, layer in model.named_modules()
        if isinstance(layer, peft.tuners.lora.Linear)
        and any(part.isdigit() for part in key.split("."))
        and not layer.lora_variant
    }
    return {
        key: LoRAWeights(
            layer.lora_A["default"].weight[None].detach().clone(),
            layer.lora_B["default"].weight[None].detach() * layer.scaling["default"],
        )
        for key, layer in layers.items()
    }


def _probe_weight(linear: nn.Module) -> Tensor:
    """Return the weight's product with a fixed vector, which is far smaller than a copy of it."""
    weight_OI = get_weight(linear)
    probe_I = torch.randn(weight_OI.shape[1], generator=torch.Generator().manual_seed(0))
    return weight_OI @ probe_I


def _is_unchanged(linear: nn.Linear, original_O: Tensor) -> bool:
    error = (_probe_weight(linear) - original_O).norm()
    return bool(error <= RELATIVE_TOLERANCE * original_O.norm())


def _make_initialization_error(name: str, initialization: object) -> UserError:
    return UserError(
        f"model.adapter={name} has init_lora_weights={initialization}, whose change of the base "
        f"weights exports could not include. {MERGE_HINT}"
    )


def _make_unsupported_error(name: str) -> UserError:
    return UserError(
        f"model.adapter={name} is not a plain LoRA of this model's decoder layers, so exports "
        f"could not include it. {MERGE_HINT}"
    )
