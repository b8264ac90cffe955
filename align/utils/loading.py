"""Loading code shared by the policy and the reward models."""

from typing import Any

import torch
from torch.nn.attention import SDPBackend
from transformers import AutoTokenizer

from align.errors import UserError

# Excludes cuDNN attention, whose planning for a new shape takes longer than a forward pass.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def resolve_device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if (name := {"cuda": "cuda:0"}.get(name, name)) not in available:
        raise UserError(f"device={name} is not available. Choose from: {', '.join(available)}.")
    return torch.device(name)


def resolve_dtype(device: torch.device, name: str | None = None) -> torch.dtype:
    """Return the dtype of frozen weights: the named one, or the device's default."""
    if name or device.type != "cuda":
        return getattr(torch, name or "float32")
    with torch.cuda.device(-1 if device.index is None else device.index):  # -1 is the current one
        # Emulated bfloat16, as on a T4, is slow, and the fused attention kernels reject it.
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if is_native else torch.float32


def load_tokenizer(
    name: str, revision: str | None = None, trust_remote_code: bool = False, **overrides: Any
) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(
        name, revision=revision, trust_remote_code=trust_remote_code, **overrides
    )
    # Without tokenizer files, transformers builds a tokenizer of special tokens only.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise ValueError("it has no tokenizer. Save the tokenizer in the model's directory.")
    return tokenizer
