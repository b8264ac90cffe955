"""How far PPO's ratio is from 1 before any update, in bfloat16, compared with PEFT's gap.

Sampling and the update compute a token's probability in differently shaped passes, so in half
precision they differ slightly. PEFT's cached and uncached passes show how much is unavoidable.
"""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from align.data.prompts import PromptEncoder
from align.data.splits import load_splits
from align.engine.generator import BatchGenerator
from align.lora.peft_files import save_adapter
from align.lora.weights import LoRAWeights, slice_adapters
from align.models.backends import create_policy
from align.models.device import DeviceConfig
from align.models.loader import load_base_model
from align.models.logprobs import compute_completion_logprobs, make_micro_batches
from align.utils.distributed import DistributedContext
from scripts.benchmark.workload import Workload


@torch.no_grad()
def measure_peft_gap(model: peft.PeftModel, prompt_T: NDArray, length: int) -> Tensor:
    ids_1T = torch.tensor(prompt_T, dtype=torch.long, device=model.device)[None]
    sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": length}
    output = model.generate(
        input_ids=ids_1T, **sampling, output_logits=True, return_dict_in_generate=True
    )
    completion_T1 = output.sequences[0, len(prompt_T) :, None]
    uncached_1TV = model(input_ids=output.sequences, logits_to_keep=len(completion_T1) + 1).logits
    cached, uncached = (
        logits_TV.float().log_softmax(dim=1).gather(1, completion_T1)
        for logits_TV in (torch.cat(output.logits), uncached_1TV[0, :-1])
    )
    return (cached - uncached).abs()


def measure_logprob_gaps(
    workload: Workload, directory: Path, scope: str, peft_prompt_count: int | None = None
) -> dict[str, float]:
    config = workload.make_config(directory, scope)
    device = DistributedContext().device
    dtype = torch.bfloat16
    base = load_base_model(config.model, dtype)
    prompt_encoder = PromptEncoder(base.tokenizer, config.data, workload.longest * 2)
    encoded = prompt_encoder.encode(load_splits(config.data).train[: workload.minibatch_size])
    device_config = replace(
        DeviceConfig.from_device(device, base.model, config, trains=True), static_shapes=True
    )
    policy = create_policy(
        base,
        device_config,
        prompt_encoder.find_invocation_tokens(encoded) if scope == "response" else [],
    )
    torch.manual_seed(workload.seed)

    def make_factor(*shape: int) -> Tensor:
        return (0.01 * torch.randn(workload.slots, *shape)).to(device, dtype).requires_grad_()

    rank = config.lora.rank
    prompts = [prompt.token_ids_T for prompt in encoded]
    adapters = {
        n: LoRAWeights(make_factor(rank, i), make_factor(o, rank))
        for n, (i, o) in policy.layer_sizes.items()
    }
    reference_kv_cache = policy.prefill({}, prompts)
    generator = BatchGenerator(policy, config.training_sampling_params)
    output = generator.generate(adapters, prompts, reference_kv_cache, np.arange(len(prompts)))
    completions = (output.tokens_SBT.cpu().numpy(), output.lengths_SB.cpu().numpy())
    gaps = []
    context = reference_kv_cache if policy.invocation else prompts
    for slots, rows, batch in make_micro_batches(policy, context, *completions):
        recomputed_SBT = compute_completion_logprobs(
            policy, slice_adapters(adapters, slots), batch, 1.0
        ).detach()
        mask_SBT = (
            torch.arange(recomputed_SBT.shape[2], device=device)
            < output.lengths_SB[slots, rows, None]
        )
        gaps.append((recomputed_SBT - output.logprobs_SBT[slots, rows])[mask_SBT].abs())

    save_adapter(
        directory / scope, slice_adapters(adapters, slice(1)), config, None, policy.invocation
    )
    base_model = transformers.AutoModelForCausalLM.from_pretrained(config.model.name, dtype=dtype)
    model = peft.PeftModel.from_pretrained(base_model, directory / scope).to(device)
    peft_gaps = [
        measure_peft_gap(model, ids, workload.answer_tokens) for ids in prompts[:peft_prompt_count]
    ]
    return {"ours": torch.cat(gaps).mean().item(), "peft": torch.cat(peft_gaps).mean().item()}


if __name__ == "__main__":
    workload = Workload.model_validate(
        vars(Workload.make_parser(__doc__).parse_args()) | {"rewards": "python"}
    )
    with tempfile.TemporaryDirectory() as scratch:
        workload.write_inputs(Path(scratch))
        gaps = {
            scope: measure_logprob_gaps(workload, Path(scratch), scope)
            for scope in ("all", "response")
        }
    print(json.dumps(gaps))
