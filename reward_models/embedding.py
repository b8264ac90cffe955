"""`type: embedding`: the similarity of the completion's and the source's embeddings."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from transformers import AutoModel
lazy from sentence_transformers import SentenceTransformer
lazy from sentence_transformers.sentence_transformer.modules import Pooling

from align.errors import RewardError
from align.utils.loading import SDPA_BACKENDS
from align.utils.templates import SpecialTokenEscaper
from reward_models.interface import ModelReward, RewardInput
from reward_models.model_runner import (
    GPU_BATCH_TOKENS,
    RewardModelRunner,
    TokenBatches,
    get_max_positions,
    require_weights,
    resolve_max_tokens,
    wrap_load_errors,
)
from reward_models.specs import EmbeddingSpec

# E5's model cards require this prefix on both texts, but its checkpoints do not declare it.
E5_MODEL = re.compile(r"intfloat/(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?")
E5_PREFIX = "query: "
CPU_BATCH_SIZE = 16


def create_embedding_reward(
    spec: EmbeddingSpec, device: torch.device, dtype: torch.dtype
) -> ModelReward:
    return (PooledStateReward if spec.legacy_scoring else EmbeddingReward)(spec, device, dtype)


def _find_missing_keys(model: Any, revision: str | None) -> list[str]:
    """sentence-transformers does not return loading info, so match the checkpoint's keys again."""
    with suppress(OSError):  # the weights are in a subdirectory, as one of the declared modules
        _, loading_info = type(model).from_pretrained(
            model.name_or_path, config=model.config, revision=revision, output_loading_info=True
        )
        return sorted(loading_info["missing_keys"])
    return []


def _count_long_pairs(reward: ModelReward, lengths: list[int]) -> None:
    """`lengths` are the token counts of the completions, followed by those of the sources."""
    lengths_N = np.reshape(lengths, (2, -1)).max(axis=0)
    reward.record_inputs(len(lengths_N), int((lengths_N > reward.max_tokens).sum()))


class EmbeddingReward(ModelReward):
    """sentence-transformers applies the modules, prompt, length and similarity of a checkpoint."""

    def __init__(self, spec: EmbeddingSpec, device: torch.device, dtype: torch.dtype) -> None:
        # Otherwise a directory's name is looked up on the Hub, for a model card.
        is_local = Path(spec.model, "config.json").is_file() and not spec.trust_remote_code
        with wrap_load_errors(spec.model):
            self.model = SentenceTransformer(
                spec.model,
                device=str(device),
                revision=spec.revision,
                trust_remote_code=spec.trust_remote_code,
                local_files_only=is_local,
                model_kwargs={"dtype": dtype},
            )
            self.tokenizer = self.model.tokenizer
            # A static embedding model has no transformer, special tokens or length limit.
            transformer = self.model.transformers_model
            if transformer is not None:
                if len(self.tokenizer) <= len(self.tokenizer.added_tokens_decoder):
                    raise ValueError("it has no tokenizer. Save one in the model's directory.")
                require_weights(spec, _find_missing_keys(transformer, spec.revision))
        self.escape = None if transformer is None else SpecialTokenEscaper(self.tokenizer)
        self.batch_size = CPU_BATCH_SIZE
        if transformer is not None:
            self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
            # Left padding shifts absolute positions, so a score would depend on its batch.
            if not transformer.can_generate():
                self.tokenizer.padding_side = "right"
            declared_length = cast(int, self.model.max_seq_length)
            max_length = min(declared_length, get_max_positions(transformer) or declared_length)
            self.max_tokens = resolve_max_tokens(spec, transformer, max_length)
            self.model.max_seq_length = self.max_tokens
            if device.type == "cuda":
                self.batch_size = max(self.batch_size, GPU_BATCH_TOKENS // self.max_tokens)
        elif spec.max_tokens:
            raise RewardError(f"{spec.model} has no length limit. Unset max_tokens.")
        if spec.pooling:
            self._override_pooling(spec)
        declared_prefix = self.model.prompts.get(self.model.default_prompt_name or "") or ""
        default_prefix = E5_PREFIX if E5_MODEL.fullmatch(spec.model) else declared_prefix
        self.prefix = default_prefix if spec.prefix is None else spec.prefix

    def _override_pooling(self, spec: EmbeddingSpec) -> None:
        modules = [module for module in self.model.modules() if isinstance(module, Pooling)]
        if len(modules) != 1 or not isinstance(modules[0].pooling_mode, str):
            raise RewardError(f"{spec.model} has no single pooling mode to replace. Unset pooling.")
        modules[0].pooling_mode = spec.pooling

    def prepare_inputs(self, inputs: Sequence[RewardInput]) -> list[str]:
        """Return the completions, followed by the sources."""
        texts = [item.completion for item in inputs] + [item.source for item in inputs]
        if self.escape is None:
            return texts
        texts = list(map(self.escape, texts))
        unique_texts = list(set(texts))
        encoding = self.tokenizer([self.prefix + text for text in unique_texts], verbose=False)
        lengths = dict(zip(unique_texts, map(len, encoding["input_ids"]), strict=True))
        _count_long_pairs(self, [lengths[text] for text in texts])
        return [text if lengths[text] else " " for text in texts]  # a model needs one token

    def compute_scores(self, texts: list[str]) -> Tensor:
        indices = {text: index for index, text in enumerate(dict.fromkeys(texts))}
        with sdpa_kernel(SDPA_BACKENDS):
            unique_NW = self.model.encode(
                list(indices),
                prompt=self.prefix,
                batch_size=self.batch_size,
                convert_to_tensor=True,
                show_progress_bar=False,
            )
        completions_NW, sources_NW = unique_NW.float()[[indices[text] for text in texts]].chunk(2)
        return self.model.similarity_pairwise(completions_NW, sources_NW)

    def decode_inputs(self, reward_input: RewardInput) -> list[str]:
        texts = self.prepare_inputs([reward_input])
        if self.escape is None:
            return [self.prefix + text for text in texts]
        features = (self.model.preprocess([text], prompt=self.prefix) for text in texts)
        return [self.tokenizer.decode(feature["input_ids"][0]) for feature in features]


class PooledStateReward(ModelReward):
    """`legacy_scoring`: the cosine of pooled hidden states, without any declared module."""

    def __init__(self, spec: EmbeddingSpec, device: torch.device, dtype: torch.dtype) -> None:
        self.runner = RewardModelRunner(AutoModel, spec, device, dtype)
        self.max_tokens = self.runner.max_tokens
        self.escape = SpecialTokenEscaper(self.runner.tokenizer)
        self.spec = spec

    def prepare_inputs(self, inputs: Sequence[RewardInput]) -> TokenBatches:
        texts = [item.completion for item in inputs] + [item.source for item in inputs]
        texts = [(self.spec.prefix or "") + self.escape(text) for text in texts]
        tokenizer = self.runner.tokenizer
        _count_long_pairs(self, list(map(len, tokenizer(texts, verbose=False)["input_ids"])))
        return self.runner.make_batches(
            tokenizer(
                texts, truncation=True, max_length=self.max_tokens, return_attention_mask=True
            )
        )

    def _pool_states(self, output: Any, mask_NT: Tensor) -> Tensor:
        hidden_NTW = output.last_hidden_state.float()
        if self.spec.pooling == "cls":
            return hidden_NTW[:, 0]
        return (hidden_NTW * mask_NT[..., None]).sum(dim=1)  # a cosine ignores the mean's divisor

    def compute_scores(self, batches: TokenBatches) -> Tensor:
        completions_NW, sources_NW = self.runner.run_batches(batches, self._pool_states).chunk(2)
        return torch.cosine_similarity(completions_NW, sources_NW)

    def decode_inputs(self, reward_input: RewardInput) -> list[str]:
        return self.runner.decode_batches(self.prepare_inputs([reward_input]))
