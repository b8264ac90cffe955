"""Estimate the GPU memory and the time of the SURF paper's step, at several model sizes."""

from pathlib import Path

import torch
import transformers

from align.training.memory_estimate import MemorySettings, ModelSizes, estimate_memory
from scripts.benchmark.flops import count_flops
from scripts.benchmark.workload import Workload
from scripts.random_models import POLICIES

SHAPES = ("smollm2-135m", "qwen2.5-0.5b", "llama-1b", "qwen3-8b")
REWARD_WEIGHTS = 124_000_000 + 140_000_000  # GPT-2 small and BART base
REWARD_LINEAR_WEIGHTS = (12 * 12 + 12 * 6 + 16 * 6) * 768**2
ASSUMED_FLOPS_PER_SECOND = 200e12  # a quarter of an H100's bfloat16 matrix throughput
VARIANTS: dict[str, dict] = {
    "bfloat16": {},
    "int8": {"quantization": "int8"},
    "nf4": {"quantization": "nf4"},
    "Sharded over 8": {"process_count": 8, "is_sharded": True},
}


def main() -> None:
    workload = Workload(rewards="python")
    config = workload.make_config(Path())
    settings = MemorySettings.from_config(config, True, torch.bfloat16, workload.longest)
    header = "Shape", *VARIANTS, "Seconds, `all`", "Seconds, `response`"
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    prompt_length = (workload.shortest + workload.longest) / 2
    for shape in SHAPES:
        family, dimensions = POLICIES[shape]
        with torch.device("meta"):
            architecture = transformers.AutoConfig.for_model(family, **dimensions)
            model = transformers.AutoModelForCausalLM.from_config(architecture)
        sizes = ModelSizes.from_model(model, REWARD_WEIGHTS)
        estimates = (estimate_memory(sizes, settings._replace(**v)) for v in VARIANTS.values())
        values = [sum(estimate.values()) / 2**30 for estimate in estimates]
        for scope in ("all", "response"):
            flops = count_flops(workload, dimensions, REWARD_LINEAR_WEIGHTS, scope, prompt_length)
            values.append(flops / ASSUMED_FLOPS_PER_SECOND)
        print(f"| {shape} | {' | '.join(f'{value:.1f}' for value in values)} |")


if __name__ == "__main__":
    main()
