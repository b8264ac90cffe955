"""Saving and loading one adapter in PEFT's format."""

import re
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from safetensors.torch import load_file, save_file
lazy import peft

from align.config.schema import Config, LoRAConfig
from align.lora.weights import Adapters, LoRAWeights, pad_rank
from align.utils.files import wrap_read_errors

WEIGHTS_NAME = "adapter_model.safetensors"
KEY_PREFIX = "base_model.model."
LORA_A_SUFFIX = ".lora_A.weight"
LORA_B_SUFFIX = ".lora_B.weight"
LLAMA_LAYER_PATTERN = re.compile(r"model\.layers\.\d+\.(self_attn|mlp)\.\w+")


def save_adapter(
    directory: Path,
    adapter: Adapters,
    config: Config,
    revision: str | None,
    invocation: Sequence[int],
) -> int:
    """Save a stack of one slot, and return its rank. At any rank, alpha / rank is the config's."""
    rank = max(lora.lora_a_SRI.shape[1] for lora in adapter.values())
    scale = config.lora.alpha / config.lora.rank
    tensors = {}
    for name, lora in adapter.items():
        (lora_a_RI,), (lora_b_OR,) = pad_rank(lora, rank)  # vLLM takes one rank for all layers
        tensors[KEY_PREFIX + name + LORA_A_SUFFIX] = lora_a_RI
        tensors[KEY_PREFIX + name + LORA_B_SUFFIX] = lora_b_OR / scale
    alpha = scale * rank
    peft_config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=config.model.name,
        revision=revision,
        r=rank,
        lora_alpha=int(alpha) if alpha.is_integer() else alpha,  # type: ignore[arg-type]
        target_modules=_list_target_modules(adapter),
        alora_invocation_tokens=list(invocation) or None,
        inference_mode=True,
    )
    peft_config.save_pretrained(str(directory))
    save_file(
        {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()},
        directory / WEIGHTS_NAME,
        metadata={"format": "pt"},
    )
    # safetensors writes files with mode 0600.
    shutil.copymode(directory / "adapter_config.json", directory / WEIGHTS_NAME)
    return rank


def _list_target_modules(adapter: Adapters) -> list[str]:
    """Outside the Llama layout, a short name may also match an expert or a vision tower."""
    layer_counts = Counter(name.rpartition(".")[2] for name in adapter)
    is_uniform = len(set(layer_counts.values())) == 1
    if is_uniform and all(LLAMA_LAYER_PATTERN.fullmatch(name) for name in adapter):
        return sorted(layer_counts)
    return list(adapter)


def load_adapter(directory: Path, config: LoRAConfig) -> Adapters:
    """Read what `save_adapter` wrote."""
    with wrap_read_errors(directory / WEIGHTS_NAME) as path:
        tensors = {key.removeprefix(KEY_PREFIX): t[None] for key, t in load_file(path).items()}
    names = [key.removesuffix(LORA_A_SUFFIX) for key in tensors if key.endswith(LORA_A_SUFFIX)]
    return {
        n: LoRAWeights(
            tensors[n + LORA_A_SUFFIX], tensors[n + LORA_B_SUFFIX] * config.alpha / config.rank
        )
        for n in names
    }
