"""Compares training, export and serving with stock PEFT, on a tiny model of each architecture.

    python -m scripts.sweep_models [MODEL_TYPE ...]

Prints one line for each architecture: its back end, or why it is refused, or how it differs.
"""

import argparse
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import peft
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from align.config.schema import Config, LoRAConfig, ModelConfig, SamplingParams
from align.engine.generator import BatchGenerator
from align.engine.llm_engine import LLMEngine
from align.engine.request import GenerationRequest
from align.errors import UserError
from align.lora.peft_files import save_adapter
from align.lora.per_request import GridAdapterProvider
from align.lora.weights import Adapters, LoRAWeights, slice_adapters
from align.models.backends import create_policy
from align.models.device import DeviceConfig
from align.models.loader import get_auto_class, load_base_model
from align.models.logprobs import compute_completion_logprobs, make_micro_batches
from align.models.policy import Policy
from scripts.tiny_architectures import VOCAB_SIZE, save_tiny_architecture

TOLERANCE = 1e-4  # in nats, and of the largest gradient
INVOCATION = [1, 17, 18]
PROMPT_LENGTHS = 5, 30, 19  # the tiny models' window is 8
NEW_TOKENS = 4
RANK = 2
SLOTS_SK = np.eye(2)


def compare_with_peft(
    model: str, scope: str, backend: str | None = None, lengths: Sequence[int] = PROMPT_LENGTHS
) -> str:
    """Return the back end that ran. Raise AssertionError where a result differs from PEFT's."""
    base = load_base_model(ModelConfig(name=model), torch.float32)
    device_config = DeviceConfig(torch.device("cpu"), torch.float32, backend=backend)
    policy = create_policy(base, device_config, INVOCATION if scope == "response" else [])
    torch.manual_seed(0)
    adapters = {
        name: LoRAWeights(torch.randn(2, RANK, i) / i**0.5, 0.1 * torch.randn(2, o, RANK))
        for name, (i, o) in policy.layer_sizes.items()
    }
    rng = np.random.default_rng(0)
    prompts = [np.append(rng.integers(20, VOCAB_SIZE, n), INVOCATION) for n in lengths]
    stock = _load_export(model, slice_adapters(adapters, slice(1, 2)), policy)
    _compare_training(policy, adapters, prompts, stock)
    for stream in (False, True):  # beside a stream, prompts are prefilled in chunks
        _compare_serving(policy, adapters, prompts, stock, stream)
    return policy.backend_name + ("" if policy.can_share_prompts() else ", unshared")


def _load_export(model: str, adapter: Adapters, policy: Policy) -> Any:
    lora_config = LoRAConfig(rank=RANK, alpha=RANK)
    config = Config.model_construct(model=ModelConfig(name=model), lora=lora_config)
    auto_class = get_auto_class(transformers.AutoConfig.from_pretrained(model))
    # Only eager attention applies a soft cap.
    base = auto_class.from_pretrained(model, attn_implementation="eager")
    with TemporaryDirectory() as directory:
        save_adapter(Path(directory), adapter, config, None, policy.invocation)
        return peft.PeftModel.from_pretrained(base, directory, is_trainable=True).eval()


def _compute_stock_logprobs(stock: Any, prompt_T: NDArray, completion: Any) -> Tensor:
    """Return `logprobs_TV` of each completion token's position."""
    token_ids = torch.tensor([[*prompt_T, *completion[:-1]]])
    logits_TV = stock(input_ids=token_ids, use_cache=False).logits[0, len(prompt_T) - 1 :]
    return logits_TV.log_softmax(dim=1)


def _compare_training(
    policy: Policy, adapters: Adapters, prompts: list[NDArray], stock: Any
) -> None:
    """Each slot samples two completions of each prompt, which share the pass over it."""
    reference = policy.prefill({}, prompts)
    generator = BatchGenerator(policy, SamplingParams(max_new_tokens=NEW_TOKENS))
    output = generator.generate(adapters, prompts, reference, np.arange(2 * len(prompts)))
    tokens_SBT = output.tokens_SBT.numpy()
    lengths_SB = np.minimum(output.lengths_SB.numpy(), [[1, 4, 3, 3, 2, 4], [4, 2, 4, 1, 3, 4]])
    mask_BT = torch.arange(NEW_TOKENS) < torch.tensor(lengths_SB[1])[:, None]
    factors = [factor.requires_grad_() for lora in adapters.values() for factor in lora]
    context = reference if policy.invocation else prompts
    ((*_, batch),) = make_micro_batches(policy, context, tokens_SBT, lengths_SB, 10_000)
    actual_A = compute_completion_logprobs(policy, adapters, batch, 1.0)[1][mask_BT]
    gradients = torch.autograd.grad(actual_A.sum(), factors, materialize_grads=True)

    expected = []
    for index, (tokens_T, length) in enumerate(zip(tokens_SBT[1], lengths_SB[1], strict=True)):
        logprobs_TV = _compute_stock_logprobs(stock, prompts[index // 2], tokens_T[:length])
        expected.append(logprobs_TV[range(length), tokens_T[:length]])
        expected[-1].sum().backward()
    layers = [stock.base_model.model.get_submodule(name) for name in adapters]
    weights = [factor.default.weight for m in layers for factor in (m.lora_A, m.lora_B)]
    expected_P = torch.cat(
        [(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights]
    )
    actual_P = torch.cat([gradient[1].flatten() for gradient in gradients])
    _require_small(
        "sampled log-probabilities", output.logprobs_SBT[1][mask_BT] - torch.cat(expected)
    )
    _require_small("log-probabilities", actual_A - torch.cat(expected))
    _require_small("gradients", (actual_P - expected_P) / expected_P.abs().max())


@torch.no_grad()
def _compare_serving(
    policy: Policy, adapters: Adapters, prompts: list[NDArray], stock: Any, stream: bool
) -> None:
    """Requests at both preferences join and leave the running batch at different steps."""
    provider = GridAdapterProvider(
        lambda slot: slice_adapters(adapters, slice(slot, slot + 1)), SLOTS_SK, RANK
    )
    engine = LLMEngine(policy, provider)
    engine.scheduler.chunk_tokens = 5
    requests = []
    for prompt_T, token_count in zip(prompts, (NEW_TOKENS + 2, 2, NEW_TOKENS), strict=True):
        params = SamplingParams(max_new_tokens=token_count, temperature=0)
        requests += [
            GenerationRequest(prompt_T, weights_K, params, 0, stream=stream, logprobs=0)
            for weights_K in SLOTS_SK
        ]
        engine.scheduler.add_requests(requests[-2:])
        engine.step()
    while engine.scheduler.get_num_unfinished_requests():
        engine.step()
    for request in requests[1::2]:
        token_ids = request.output_token_ids
        logprobs_TV = _compute_stock_logprobs(stock, request.prompt_token_ids, token_ids)
        if logprobs_TV.argmax(dim=1).tolist() != token_ids:
            raise AssertionError("served greedy tokens differ")
        served_T = torch.tensor([entry.logprobs[0] for entry in request.output_logprobs])
        _require_small("served log-probabilities", served_T - logprobs_TV.amax(dim=1))


def _require_small(name: str, errors: Tensor) -> None:
    if not (error := errors.abs().max().item()) <= TOLERANCE:
        raise AssertionError(f"{name} differ by {error:.1e}")


def check_architecture(model_type: str) -> tuple[str, str]:
    """Return the outcome, and its reason."""
    with TemporaryDirectory() as directory:
        try:
            model = save_tiny_architecture(Path(directory), model_type)
        except Exception as error:
            return "no tiny model", repr(error)
        try:
            backends = {compare_with_peft(model, scope) for scope in ("all", "response")}
        except UserError as error:
            return "refused", str(error).rpartition("exactly: ")[2].partition(". Use")[0]
        except Exception as error:
            return "failed", repr(error)
    return "+".join(sorted(backends)), ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    counts: Counter[str] = Counter()
    for model_type in parser.parse_args().model_types:
        outcome, reason = check_architecture(model_type)
        counts[outcome] += 1
        print(f"{model_type:28} {outcome:14} {' '.join(reason.split())[:330]}", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
