"""Verifies an export against log-probabilities that the trainer recorded on the run's prompts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from safetensors.torch import load_file, save
from torch import Tensor
lazy import peft

from align.config.schema import ModelConfig, SamplingParams
from align.data.prompts import Prompt, PromptEncoder
from align.engine.generator import BatchGenerator
from align.errors import UserError
from align.lora.interpolation import compute_interpolation_weights
from align.lora.weights import Adapters
from align.models.loader import get_auto_class
from align.models.policy import Policy
from align.models.quantization import make_quantization_options
from align.run.snapshot import require_unchanged_weights
from align.run.trained_front import TrainedFront
from align.run.typed_rows import read_typed_rows
from align.utils.files import wrap_read_errors, wrap_write_errors

LOGPROB_TOLERANCE = 2e-3  # nats, for any token
ROUNDING_TOLERANCE = 1.0  # nats, between float32 on a CPU and another dtype or device
RECORDED_TOKEN_COUNT = 8  # the most probable next tokens, N, of each slot and prompt


class ExpectedLogprobs(NamedTuple):
    prompts: list[NDArray]
    logprobs_BV: Tensor


class ExportVerification(NamedTuple):
    logit_gap: float  # the largest error of a log-probability
    auto_class: str  # the name of the transformers class that loaded the model
    is_checkpoint_quantized: bool = False  # the base model's files hold codes


def save_trained_logprobs(
    path: Path, policy: Policy, adapters: Adapters, prompts: Sequence[Prompt]
) -> None:
    """Record each slot's next-token log-probabilities on the shortest and the longest prompt."""
    shortest, longest = _select_prompts(prompts)
    top = _compute_logprobs(policy, adapters, [shortest, longest]).topk(
        min(RECORDED_TOKEN_COUNT, len(policy.head_VW))
    )
    is_exact = policy.head_VW.dtype == torch.float32 and policy.head_VW.is_cpu
    tensors = {
        "shortest_prompt": torch.tensor(shortest),
        "longest_prompt": torch.tensor(longest),
        "token_ids": top.indices.cpu().contiguous(),
        "logprobs": top.values.cpu().contiguous(),
        "tolerance": torch.tensor(LOGPROB_TOLERANCE if is_exact else ROUNDING_TOLERANCE),
    }
    with wrap_write_errors(path):
        path.write_bytes(save(tensors))


def verify_run(
    trained_front: TrainedFront,
    policy: Policy,
    prompt_encoder: PromptEncoder,
    preference_K: NDArray,
) -> tuple[list[NDArray], float | None]:
    """Raise if the reloaded policy is not the trained one.

    Return the prompts to verify an export on, and the slots' largest error if the run has a record.
    """
    run = trained_front.run
    trainer_gap = None
    if trained_front.front.checkpoint:  # a snapshot has no record, and its own model.adapter
        model_config = trained_front.config.model.model_copy(update={"adapter": None})
        require_unchanged_weights(run, model_config)
    if run.verification_path.exists():
        prompts, trainer_gap = _verify_reloaded_slots(trained_front, policy, preference_K)
    elif run.heldout_path.exists():  # a format-1 run has no record
        prompts = _select_prompts(prompt_encoder.encode(read_typed_rows(run.heldout_path)))
    else:
        texts = ["The bus was late.", "The bus was late. " * prompt_encoder.max_tokens]
        prompts = _select_prompts(prompt_encoder.make_dummy_prompts(texts))
    return prompts, trainer_gap


def compute_expected_logprobs(
    policy: Policy, adapter: Adapters, prompts: list[NDArray], is_converted: bool
) -> ExpectedLogprobs:
    """If `is_converted`, `adapter` also acts before the invocation of a response-scope policy."""
    prefix_adapter = adapter if is_converted else {}
    return ExpectedLogprobs(prompts, _compute_logprobs(policy, adapter, prompts, prefix_adapter)[0])


@torch.no_grad()
def verify_export(
    model_config: ModelConfig, directory: Path, is_merged: bool, expected: ExpectedLogprobs
) -> ExportVerification:
    """Raise if the export's largest log-probability error exceeds the tolerance."""
    # The policy has just been loaded from these files, so the Hub is not asked again.
    options: dict[str, Any] = {"revision": model_config.revision, "local_files_only": True}
    architecture = transformers.AutoConfig.from_pretrained(
        directory if is_merged else model_config.name, **options
    )
    is_checkpoint_quantized = bool(getattr(architecture, "quantization_config", None))
    auto_class = get_auto_class(architecture)
    load_model = auto_class.from_pretrained
    if is_merged:
        model: Any = load_model(directory, dtype=torch.float32)
    else:
        options["adapter_kwargs"] = {"local_files_only": True}
        options |= make_quantization_options(model_config, architecture)
        base = load_model(model_config.name, dtype=torch.float32, **options)
        if model_config.quantization == "nf4":
            for module in base.modules():  # bitsandbytes would compute in bfloat16 on such a CPU
                module.support_avx512bf16_for_cpu = False
        model = peft.PeftModel.from_pretrained(base, directory, torch_device="cpu")
    logits_BV = torch.cat(
        [
            model(input_ids=torch.tensor(token_ids_T)[None].long(), logits_to_keep=1).logits[0, -1:]
            for token_ids_T in expected.prompts
        ]
    )
    max_error = float((logits_BV.log_softmax(dim=1) - expected.logprobs_BV).abs().max())
    if not max_error <= LOGPROB_TOLERANCE:
        raise UserError(
            f"in transformers {transformers.__version__} and PEFT {peft.__version__}, the export's "
            f"log-probabilities differ from the reloaded policy's by {max_error:.2g} nats, so it "
            "was discarded. Check that the run's adapters are intact, or try other versions."
        )
    return ExportVerification(max_error, auto_class.__name__, is_checkpoint_quantized)


def _verify_reloaded_slots(
    trained_front: TrainedFront, policy: Policy, preference_K: NDArray
) -> tuple[list[NDArray], float]:
    """Return the record's prompts, and the largest error of the slots around `preference_K`."""
    with wrap_read_errors(trained_front.run.verification_path) as path:
        record = load_file(path)
        prompts = [record["shortest_prompt"].numpy(), record["longest_prompt"].numpy()]
    slots_SK = trained_front.slots_SK
    trainer_gap = 0.0
    for slot in np.flatnonzero(compute_interpolation_weights(slots_SK, preference_K)):
        adapter = trained_front.build_adapter(slots_SK[slot])
        logprobs_BV = _compute_logprobs(policy, adapter, prompts)[0]
        errors_BN = logprobs_BV.gather(1, record["token_ids"][slot]) - record["logprobs"][slot]
        if not (max_error := float(errors_BN.abs().max())) <= record["tolerance"]:
            raise UserError(
                f"slot {slot} differs from the trained policy by {max_error:.2g} nats, so nothing "
                f"was exported. Restore the weights of model.name={trained_front.config.model.name}"
                f" and {trained_front.run.adapters_directory} as they were in training."
            )
        trainer_gap = max(trainer_gap, max_error)
    return prompts, trainer_gap


def _select_prompts(prompts: Sequence[Prompt]) -> list[NDArray]:
    token_ids = [prompt.token_ids_T for prompt in prompts]
    return [min(token_ids, key=len), max(token_ids, key=len)]


@torch.no_grad()
def _compute_logprobs(
    policy: Policy,
    adapters: Adapters,
    prompts: list[NDArray],
    prefix_adapter: Adapters | None = None,
) -> Tensor:
    """Return `logprobs_SBV` of the first completion token."""
    output = BatchGenerator(policy, SamplingParams(max_new_tokens=1)).generate(
        adapters, prompts, policy.prefill(prefix_adapter or {}, prompts), np.arange(len(prompts))
    )
    hidden_SBW = output.hidden_SBTW[:, :, 0]
    logprobs = policy.head.compute_log_softmax(hidden_SBW.flatten(0, 1))
    return logprobs.unflatten(0, hidden_SBW.shape[:2])
