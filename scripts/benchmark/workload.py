"""The workload of every trainer: the same models, prompts, token counts and optimizer steps."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import transformers
from pydantic import BaseModel

from align.config.schema import Config
from align.utils.files import write_jsonl
from reward_models.specs import KNOWN_CLASSIFIERS
from scripts import random_models

TEMPLATE_TOKENS = 16  # approximately what the chat template adds to a source
LORA_RANK = 16
MODEL_NAMES = ("policy", "quality", "faithfulness")


class Workload(BaseModel, frozen=True, use_attribute_docstrings=True):
    """The defaults are one step of the SURF paper's experiment."""

    model: Literal[*random_models.POLICIES] = "qwen2.5-0.5b"  # type: ignore[valid-type]
    """The policy's shape. Weights are random."""
    rewards: Literal["models", "python"] = "models"
    """GPT-2 small and BART base, or two Python functions of negligible cost."""
    slots: int = 6
    """Adapters to train."""
    batch_size: int = 64
    """Each adapter's completions per step."""
    minibatch_size: int = 16
    """Completions per optimizer step."""
    num_generations: int = 1
    """Completions of each prompt. GRPO samples at least 2."""
    epochs: int = 4
    """Passes over a batch."""
    shortest: int = 130
    """Minimum prompt length in tokens. Lengths are uniformly distributed."""
    longest: int = 330
    """Maximum prompt length in tokens."""
    answer_tokens: int = 32
    """Tokens per completion."""
    shortest_answer: int = 0
    """If set, our completions' lengths are uniform from this to answer_tokens. TRL's stay equal."""
    stop: str = ""
    """A stop string. TRL's trainers do not support one."""
    warmup: int = 3
    """Untimed warm-up steps."""
    steps: int = 5
    """Timed steps."""
    seed: int = 0
    """The random seed of the prompts."""
    memory_gib: float = 0.0
    """A cap on GPU memory; 0 disables it."""
    quantization: Literal["nf4", "int8"] | None = None
    """Our model.quantization. TRL's base is never quantized."""
    fused_kernels: bool = False
    """Our runtime.fused_kernels."""

    @property
    def peer_group_size(self) -> int:
        return max(2, self.num_generations)

    @classmethod
    def make_parser(cls, description: str | None) -> argparse.ArgumentParser:
        formatter = argparse.ArgumentDefaultsHelpFormatter
        parser = argparse.ArgumentParser(description=description, formatter_class=formatter)
        for name, field in cls.model_fields.items():
            parser.add_argument(
                f"--{name.replace('_', '-')}", default=field.default, help=field.description
            )
        return parser

    def save_model(self, path: Path) -> None:
        """Write the model that `path.name` names, which is one of MODEL_NAMES."""
        is_tiny = self.model == "tiny"
        if path.name == "policy":
            random_models.save_policy(path, self.model, dtype="bfloat16")
        elif path.name == "quality":
            random_models.save_gpt2_reward(path, is_tiny, dtype="bfloat16")
        else:
            random_models.save_bart_reward(path, is_tiny, dtype="bfloat16")

    def write_inputs(self, directory: Path) -> None:
        for name in MODEL_NAMES if self.rewards == "models" else ["policy"]:
            self.save_model(directory / name)
        self.write_prompts(directory)

    def link_inputs(self, directory: Path, model_directory: Path) -> None:
        """Like `write_inputs`, with links to the models that `model_directory` already holds."""
        directory.mkdir()
        for name in MODEL_NAMES:
            (directory / name).symlink_to(model_directory / name)
        self.write_prompts(directory)

    def write_prompts(self, directory: Path) -> None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory / "policy")
        rng = np.random.default_rng(self.seed)
        token_ids = tokenizer.encode(" ".join(random_models.read_sample_sources()), verbose=False)
        # GRPO completes one prompt of each group, whose lengths are equal: each step then has
        # the same number of tokens for every trainer. Within a step they cover the range evenly.
        group_size = self.peer_group_size
        strata = np.tile(np.arange(self.batch_size // group_size), (self.warmup + self.steps, 1))
        quantiles = (rng.permuted(strata, axis=1) + rng.random(strata.shape)) / strata.shape[1]
        lengths = (
            (self.shortest + quantiles * (self.longest - self.shortest))
            .astype(int)
            .repeat(group_size)
        )
        starts = rng.integers(0, len(token_ids) - self.longest, len(lengths))
        sources = [
            tokenizer.decode(token_ids[i : i + n - TEMPLATE_TOKENS])
            for i, n in zip(starts, lengths, strict=True)
        ]
        write_jsonl(directory / "posts.jsonl", ({"post": source} for source in sources))
        write_jsonl(directory / "unused.jsonl", [{"post": "Nothing is held out."}])

    def make_config(self, directory: Path, scope: str = "all", route: str = "grid") -> Config:
        objectives: dict[str, Any] = {}
        for name, preset in zip(
            ("quality", "faithfulness"), KNOWN_CLASSIFIERS.values(), strict=True
        ):
            classifier_spec = {"type": "classifier", "model": str(directory / name), **preset}
            python_spec = {"type": "python", "function": f"{__name__}:score_{name}"}
            objectives[name] = classifier_spec if self.rewards == "models" else python_spec
        config_dict = {
            "output_dir": directory / "run",
            "model": {"name": str(directory / "policy"), "quantization": self.quantization},
            "data": {
                "train": str(directory / "posts.jsonl"),
                "source_column": "post",
                "template": "{post}",  # no instruction, which we would compute once for all prompts
                "eval": str(directory / "unused.jsonl"),
            },
            "objectives": objectives,
            "ppo": {
                **self.model_dump(include={"num_generations", "epochs"}),
                "batch_size": self.batch_size // self.num_generations,
                "minibatch_size": self.minibatch_size // self.num_generations,
                "advantage": "rloo" if self.num_generations > 1 else "gae",
                "max_new_tokens": self.answer_tokens,
                "stop": [self.stop] if self.stop else [],
            },
            "lora": {"rank": LORA_RANK, "scope": scope},
            "front": {"slots": max(2, self.slots), "route": route},
            "runtime": {"fused_kernels": self.fused_kernels},
        }
        return Config.model_validate(config_dict)


def write_model(workload: Workload, path: Path) -> Iterator[dict[str, Any]]:
    """`Workload.save_model` as a part of `scripts/check_gpu.py`."""
    workload.save_model(path)
    yield {}


def score_quality(completions: list[str], **_: Any) -> list[int]:
    return [text.count("e") for text in completions]


def score_faithfulness(completions: list[str], **_: Any) -> list[int]:
    return [-len(text) for text in completions]
