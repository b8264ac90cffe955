"""Chooses the back end of a model, by comparing each with the stock forward pass."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from align.data.chat import ChatRenderer
from align.errors import UserError
from align.models.adapted import TOLERANCES, AdaptedModel, UnsupportedModelError
from align.models.device import DeviceConfig
from align.models.loader import BaseModelBundle, get_context_length
from align.models.logprobs import compute_completion_states, make_micro_batches
from align.models.packed import PackedPolicy
from align.models.padded import PaddedPolicy
from align.models.policy import DecodeShape, Policy
from align.models.upcasting import use_full_precision

PROBE_TEXT = "The rent of a cabin by the beach rose again in May, so we packed up and came back."
PROMPT_LENGTHS = 9, 21, 14
COMPLETION_LENGTH = 4
WINDOW_SETTINGS = ("sliding_window", "attention_chunk_size", "window_size", "attention_window_size")


class Probe(NamedTuple):
    """Uneven prompts with completions, and the stock model's results for each alone."""

    prompts: list[NDArray]
    completion_ids_BT: NDArray
    hidden_BTW: Tensor
    logits_BTV: Tensor


def create_policy(
    base: BaseModelBundle,
    device_config: DeviceConfig,
    invocation: Sequence[int] = (),
    renderer: ChatRenderer | None = None,
) -> Policy:
    """Return the first back end that reproduces the stock model, or `device_config.backend`."""
    model = base.model.to(device_config.device)
    stock_attention = {"": model.config._attn_implementation}
    for name in model.config.sub_configs:
        stock_attention[name] = getattr(getattr(model.config, name), "_attn_implementation", None)
    reasons = []
    try:
        probe = _make_probe(base, max(1, len(invocation)))
        upcasts = probe.hidden_BTW.dtype != model.dtype
        adapted = AdaptedModel(model, adapts_prompts=not invocation)
        with use_full_precision(upcasts):
            logits_BTV = adapted.head.compute_logits(probe.hidden_BTW)
        _require_close("logits", logits_BTV, probe.logits_BTV)
    except Exception as error:
        raise _make_refusal(base, [f"each back end {_describe_error(error)}"]) from error
    for backend in (PackedPolicy, PaddedPolicy):
        if device_config.backend not in (None, backend.backend_name):
            continue
        try:
            # FlashAttention has no float32 kernel.
            unfused_config = replace(device_config, fused_kernels=False)
            policy = backend(base, adapted, unfused_config, invocation, renderer)
            with use_full_precision(upcasts):
                _verify_policy(policy, probe)
        except Exception as error:  # an architecture can fail in any way on inputs new to it
            reasons.append(f"the {backend.backend_name} back end {_describe_error(error)}")
            if backend is PackedPolicy:
                model.set_attn_implementation({k: v for k, v in stock_attention.items() if v})
            continue
        if isinstance(policy, PackedPolicy):
            policy.optimize_for_device(device_config)
        return policy
    raise _make_refusal(base, reasons)


def _describe_error(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError | MemoryError | UserError):
        raise error
    if isinstance(error, UnsupportedModelError):
        return str(error)
    return f"fails with {type(error).__name__}: {str(error).partition('\n')[0][:200]}"


def _make_refusal(base: BaseModelBundle, reasons: list[str]) -> UserError:
    return UserError(
        f"pareto-align cannot run model.name={base.model.name_or_path}, a "
        f"{base.model.config.model_type} model, exactly: {'; '.join(reasons)}. Use another "
        "model, or unset runtime.backend if it is set."
    )


def _make_probe(base: BaseModelBundle, suffix_length: int) -> Probe:
    """Compare in float32 if the kernels allow it: bfloat16's rounding can hide a wrong mask."""
    if base.model.dtype != torch.float32:
        with suppress(RuntimeError, AssertionError), use_full_precision(upcasts=True):
            return _run_stock_model(base, suffix_length)
    with use_full_precision(upcasts=False):
        return _run_stock_model(base, suffix_length)


@torch.no_grad()
def _run_stock_model(base: BaseModelBundle, suffix_length: int) -> Probe:
    model, config = base.model, base.model.config.get_text_config()
    max_length = get_context_length(config) - COMPLETION_LENGTH
    lengths = [min(length + suffix_length, max_length) for length in PROMPT_LENGTHS]
    windows = [getattr(config, name, None) for name in WINDOW_SETTINGS]
    if windows := [size for size in windows if isinstance(size, int) and 0 < size < max_length]:
        lengths[1] = min(lengths[1] + max(windows) * 5 // 4, max_length)
    vocabulary = base.tokenizer.encode(PROBE_TEXT, add_special_tokens=False)
    rng = np.random.default_rng(0)
    sequences = [rng.choice(vocabulary, length + COMPLETION_LENGTH) for length in lengths]
    hidden = []

    def keep_last_states(_: Any, inputs: tuple[Tensor]) -> Tensor:
        hidden.append(inputs[0][:, -COMPLETION_LENGTH:])
        return hidden[-1]

    with model.get_output_embeddings().register_forward_pre_hook(keep_last_states):
        logits = [
            model(
                input_ids=torch.tensor(ids[None, :-1], device=model.device), use_cache=False
            ).logits
            for ids in sequences
        ]
    prompts = [ids[:-COMPLETION_LENGTH] for ids in sequences]
    completion_ids_BT = np.stack([ids[-COMPLETION_LENGTH:] for ids in sequences])
    return Probe(prompts, completion_ids_BT, torch.cat(hidden), torch.cat(logits))


@torch.no_grad()
def _verify_policy(policy: Policy, probe: Probe) -> None:
    """Compare the three kinds of pass: whole sequences, behind a cached prompt, and decoding."""
    prompts, completion_ids_BT, expected_BTW, _ = probe
    reference = policy.prefill({}, prompts)
    lengths_1B = np.full((1, len(prompts)), COMPLETION_LENGTH)
    for name, context in (("states", prompts), ("states behind a cache", reference)):
        batches = make_micro_batches(
            policy,
            context,
            completion_ids_BT[None],
            lengths_1B,
            policy.device_config.forward_tokens,
        )
        hidden = [
            compute_completion_states(policy, {}, batch)[batch.label_index_SBT[0]]
            for *_, batch in batches
        ]
        _require_close(name, torch.cat(hidden), expected_BTW)
    _verify_decoding(policy, probe)


def _verify_decoding(policy: Policy, probe: Probe) -> None:
    """Prompts are prefilled apart and then joined, and the longest leaves before the last step."""
    prompts, completion_ids_BT, expected_BTW, _ = probe
    device_config = policy.device_config
    policy.device_config = replace(device_config, forward_tokens=1)
    reference = policy.prefill({}, prompts)
    policy.device_config = device_config
    decoder = policy.start_decoding({}, prompts, reference, DecodeShape(1, 1, COMPLETION_LENGTH))
    rows = device_config.to_device(np.arange(len(prompts)))
    tokens = device_config.to_device(completion_ids_BT[:, :-1]).split(1, dim=1)
    hidden = []
    for step, ids_BL in enumerate((decoder.suffix_ids_BL, *tokens), 1):
        active_A = rows[::2] if step == COMPLETION_LENGTH else rows
        is_active_1B = np.isin(range(len(prompts)), active_A.tolist())[None]
        decoder.resize_cache(is_active_1B, policy.suffix_length + step - 1)
        hidden.append(decoder.run_step(active_A[None], ids_BL[None, active_A])[0])
    _require_close("states in decoding", torch.stack(hidden[:-1], dim=1), expected_BTW[:, :-1])
    hidden_ATW = torch.stack([*(states[::2] for states in hidden[:-1]), hidden[-1]], dim=1)
    _require_close("states in a smaller batch", hidden_ATW, expected_BTW[::2])


def _require_close(name: str, actual_BTW: Tensor, expected_BTW: Tensor) -> None:
    errors_BT = (actual_BTW - expected_BTW).float().norm(dim=2) / expected_BTW.float().norm(dim=2)
    # Rounding can route a token to another expert, so take each prompt's median.
    error = float(errors_BT.quantile(0.5, dim=1).nan_to_num().max())
    if error > TOLERANCES[actual_BTW.dtype] or not actual_BTW.isfinite().all():
        raise UnsupportedModelError(
            f"gives {name} that differ from the stock model's by {error:.1%}"
        )
