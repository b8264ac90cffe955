"""TRL's trainers on the same workload, for one adapter, configured for speed."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import datasets
import peft
import torch
import transformers
from torch import Tensor, nn

from align.data.splits import load_splits
from align.models.device import count_compilations
from align.utils.distributed import DistributedContext
from align.utils.loading import resolve_dtype
from reward_models.interface import RewardInput
from reward_models.manager import RewardManager
from scripts.benchmark.steps import summarize_steps
from scripts.benchmark.worker import exclusive, get_active_seconds
from scripts.benchmark.workload import Workload

# TRL's default on an H100 is 128, which pads 330 + 32 tokens to 512. With 48 they are always 384:
# one shape, as cuDNN's attention and torch.compile need.
PAD_TO_MULTIPLE_OF = 48
PAGE_SIZE = 256


def get_synchronized_time() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class TimingCallback(transformers.TrainerCallback):
    """Times each group of trainer steps that share one batch of rollouts."""

    def __init__(self, group_size: int, warmup: int) -> None:
        self.group_size = group_size
        self.warmup = warmup
        self.steps: list[dict[str, Any]] = []
        self.generation_metrics: dict[str, float] = {}  # of the current batch of rollouts
        self.timed_section = ExitStack()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._start_group()

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step % self.group_size == 0:
            step = {
                "seconds": get_synchronized_time() - self.start,
                "compilations": count_compilations(),
                "end_time": get_active_seconds(),
            }
            self.steps.append(step | self.generation_metrics)
            print(f"rollout batch {len(self.steps) - 1}: {self.steps[-1]}", flush=True)
            self._start_group()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.timed_section.close()

    def _start_group(self) -> None:
        if len(self.steps) == self.warmup:
            self.timed_section.enter_context(exclusive())
        self.start = get_synchronized_time()


class TrainerInputs:
    """The inputs of both trainers. Their rewards use our batched scoring."""

    def __init__(self, workload: Workload, directory: Path) -> None:
        self.config = workload.make_config(directory)
        device = DistributedContext().device
        name = self.config.model.name
        lora = self.config.lora
        self.model_kwargs: dict[str, Any] = {
            "pretrained_model_name_or_path": name,
            "dtype": resolve_dtype(device),
        }
        self.model = transformers.AutoModelForCausalLM.from_pretrained(**self.model_kwargs)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        self.reward_manager = RewardManager(self.config.objectives, device)
        self.lora = peft.LoraConfig(
            r=lora.rank,
            lora_alpha=int(lora.alpha),
            target_modules="all-linear",
            task_type="CAUSAL_LM",
        )
        self.prompts = [
            self.tokenizer.apply_chat_template(
                [{"role": "user", "content": row["post"]}],
                tokenize=False,
                add_generation_prompt=True,
            )
            for row in load_splits(self.config.data).train
        ]
        self.arguments: dict[str, Any] = {
            "output_dir": str(directory / "peer"),
            "learning_rate": self.config.ppo.learning_rate,
            "use_cpu": device.type == "cpu",
            "bf16": False,  # the weights are bfloat16 on a GPU already, and autocast only adds work
            "gradient_checkpointing": False,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }

    def compute_rewards(self, prompts: list[str], completions: list[str], **_: Any) -> list[float]:
        reward_inputs = [
            RewardInput(p, p, c, [], {}) for p, c in zip(prompts, completions, strict=True)
        ]
        return self.reward_manager.compute_scores(reward_inputs).mean(axis=1).tolist()


def compile_uncached_passes(forward: Callable[..., Any]) -> Callable[..., Any]:
    """With a KV cache, a compiled layer would recompile for each layer index."""
    compiled = torch.compile(forward)

    def dispatch_forward(*args: Any, **kwargs: Any) -> Any:
        has_cache = any(isinstance(value, transformers.Cache) for value in kwargs.values())
        return (forward if has_cache else compiled)(*args, **kwargs)

    return dispatch_forward


def enable_compilation(trainer: Any) -> None:
    """Compile decoding as one CUDA graph, and the other passes layer by layer.

    TRL's `torch_compile` never compiles generation, and takes minutes on the whole model's
    training, old-policy and reference passes.
    """
    trainer.generation_config.disable_compile = False
    for layer in trainer.model.get_base_model().model.layers:
        layer.forward = compile_uncached_passes(layer.forward)


def make_continuous_batching_options(workload: Workload) -> dict[str, Any]:
    """Size the KV cache for one batch, not by the GPU's free memory. Download no kernels."""
    utils = transformers.utils
    pages_per_request = math.ceil((workload.longest + workload.answer_tokens) / PAGE_SIZE)
    return {
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {
            "page_size": PAGE_SIZE,
            # Its scheduler stops prefilling before the cache is full.
            "num_blocks": math.ceil(1.25 * workload.batch_size * pages_per_request),
            "max_batch_tokens": min(8192, workload.batch_size * workload.longest),
            "auto_switch_to_flash": utils.is_flash_attn_2_available()
            or utils.is_flash_attn_3_available(),
        },
        "generation_kwargs": {"eos_token_id": -1},  # it ignores min_new_tokens
    }


def time_grpo(workload: Workload, directory: Path, variant: str) -> list[dict[str, Any]]:
    """`variant` is grpo, grpo-compiled or grpo-continuous."""
    from trl import GRPOConfig, GRPOTrainer

    inputs = TrainerInputs(workload, directory)
    minibatch_count = workload.batch_size // workload.minibatch_size
    timer = TimingCallback(minibatch_count * workload.epochs, workload.warmup)

    class TimedTrainer(GRPOTrainer):
        def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
            start = get_synchronized_time()
            result = super()._generate_single_turn(*args, **kwargs)
            lengths = [len(completion_ids) for completion_ids in result[0]]
            timer.generation_metrics = {
                "generation_seconds": get_synchronized_time() - start,
                "answer_tokens": sum(lengths) / workload.batch_size,
            }
            if lengths != [workload.answer_tokens] * workload.batch_size:
                raise RuntimeError(f"Expected {workload.answer_tokens} tokens each, got {lengths}.")
            return result

    options: dict[str, Any] = {"generation_kwargs": {"min_new_tokens": workload.answer_tokens}}
    if torch.cuda.is_available() or variant == "grpo-compiled":
        options["pad_to_multiple_of"] = PAD_TO_MULTIPLE_OF
    if variant == "grpo-compiled":
        options["cache_implementation"] = "static"
    elif variant == "grpo-continuous":
        options |= make_continuous_batching_options(workload)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan each decoding step's new shape
    arguments = GRPOConfig(
        **inputs.arguments,
        **options,
        per_device_train_batch_size=workload.minibatch_size,
        steps_per_generation=minibatch_count,
        num_iterations=workload.epochs,
        num_generations=workload.peer_group_size,
        shuffle_dataset=False,
        beta=inputs.config.ppo.kl_coef,
        max_completion_length=workload.answer_tokens,
        max_steps=timer.group_size * (workload.warmup + workload.steps),
        logging_steps=timer.group_size,
    )
    trainer = TimedTrainer(
        model=inputs.model,
        reward_funcs=inputs.compute_rewards,
        args=arguments,
        train_dataset=datasets.Dataset.from_dict(
            {"prompt": inputs.prompts[:: workload.peer_group_size]}
        ),
        processing_class=inputs.tokenizer,
        peft_config=inputs.lora,
        callbacks=[timer],
    )
    if variant == "grpo-compiled":
        enable_compilation(trainer)
    trainer.train()
    return timer.steps


def check_grpo(
    workload: Workload, model_directory: Path, directory: Path, variant: str
) -> Iterator[dict[str, Any]]:
    """`time_grpo` as a part of `scripts/check_gpu.py`."""
    workload.link_inputs(directory, model_directory)
    yield summarize_steps(time_grpo(workload, directory, variant), workload, adapter_count=1)


class TextReward(nn.Module):
    """Our objectives, as the one model over the policy's token ids that PPOTrainer takes."""

    base_model_prefix = "backbone"

    def __init__(self, inputs: TrainerInputs, completion_length: int) -> None:
        super().__init__()
        self.inputs = inputs
        self.completion_length = completion_length
        self.score = nn.Identity()

    def backbone(self, input_ids: Tensor, **_: Any) -> SimpleNamespace:
        segments = input_ids.tensor_split([-self.completion_length], dim=1)
        texts = [
            self.inputs.tokenizer.batch_decode(ids, skip_special_tokens=True) for ids in segments
        ]
        rewards_B = torch.tensor(self.inputs.compute_rewards(*texts), device=input_ids.device)
        return SimpleNamespace(hidden_states=[rewards_B[:, None, None].expand(*input_ids.shape, 1)])


def time_ppo(workload: Workload, directory: Path) -> list[dict[str, Any]]:
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    inputs = TrainerInputs(workload, directory)
    timer = TimingCallback(1, workload.warmup)
    critic = transformers.AutoModelForSequenceClassification.from_pretrained(
        **inputs.model_kwargs, num_labels=1
    )
    critic.base_model.requires_grad_(False)  # a head alone is its fastest critic
    arguments = PPOConfig(
        **inputs.arguments,
        per_device_train_batch_size=workload.batch_size,
        local_rollout_forward_batch_size=workload.batch_size,
        num_mini_batches=workload.batch_size // workload.minibatch_size,
        gradient_accumulation_steps=1,
        num_ppo_epochs=workload.epochs,
        total_episodes=workload.batch_size * (workload.warmup + workload.steps),
        response_length=workload.answer_tokens,
        kl_coef=inputs.config.ppo.kl_coef,
        temperature=1.0,
        num_sample_generations=0,
    )
    PPOTrainer(
        args=arguments,
        processing_class=inputs.tokenizer,
        model=inputs.model,
        ref_model=None,
        reward_model=TextReward(inputs, workload.answer_tokens),
        value_model=critic,
        train_dataset=datasets.Dataset.from_dict(
            {"input_ids": inputs.tokenizer(inputs.prompts).input_ids}
        ),
        peft_config=inputs.lora,
        callbacks=[timer],
    ).train()
    return timer.steps
