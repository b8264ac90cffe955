"""A frozen reward model with its own tokenizer, run in batches of similar length."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from transformers.activations import NewGELUActivation
from transformers.tokenization_utils_base import LARGE_INTEGER

from align.errors import RewardError
from align.utils.loading import SDPA_BACKENDS, load_tokenizer
from reward_models.specs import ModelSpec

Encoding = Mapping[str, Sequence[Sequence[int]]]

# A CPU is fastest on batches that fit its cache and contain little padding.
CPU_BATCH_TOKENS = 1024
GPU_BATCH_TOKENS = 32_768
PADDING_PROBE = "The rent rose in May."


class TokenBatches(NamedTuple):
    inputs: list[dict[str, Tensor]]
    output_index_N: Tensor  # each sequence's index in the concatenated outputs of the batches
    pad_token_id: int


def load_model(auto_class: Any, spec: ModelSpec, **overrides: Any) -> tuple[Any, list[str]]:
    """Return the model and the keys missing from its checkpoint, which are randomly initialized."""
    model, loading_info = auto_class.from_pretrained(
        spec.model,
        revision=spec.revision,
        trust_remote_code=spec.trust_remote_code,
        output_loading_info=True,
        **overrides,
    )
    return model, sorted(loading_info["missing_keys"])


@contextmanager
def wrap_load_errors(model_name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise RewardError(
                f"{model_name} contains custom Python code. Review it, then allow it to run with "
                "`trust_remote_code: true` in the objective, or --trust-remote-code in training."
            ) from error
        raise RewardError(f"cannot load {model_name}: {error}") from error


def require_weights(spec: ModelSpec, missing_keys: Sequence[str]) -> None:
    # An embedding reward never uses BERT's pooler, and many checkpoints omit it.
    if required_keys := [key for key in missing_keys if not key.startswith("pooler.")]:
        raise RewardError(
            f"{spec.model} has no weights for {', '.join(required_keys[:3])}, so its scores "
            "would be random. Set model to a checkpoint trained for this type of objective."
        )


def get_max_length(model: Any, tokenizer: Any) -> int:
    # Without either limit, as in T5, the usual training length applies.
    has_limit = tokenizer.model_max_length < LARGE_INTEGER
    max_positions = get_max_positions(model) or (tokenizer.model_max_length if has_limit else 512)
    return min(tokenizer.model_max_length, max_positions)


def get_max_positions(model: Any) -> int | None:
    # RoBERTa's position ids start at padding_idx + 1.
    padding_index = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
    max_positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not max_positions or max_positions < 0:
        return None
    return max_positions - (0 if padding_index is None else padding_index + 1)


def resolve_max_tokens(spec: ModelSpec, model: Any, default: int) -> int:
    max_tokens = spec.max_tokens or default
    if (max_positions := get_max_positions(model)) and max_tokens > max_positions:
        raise RewardError(
            f"max_tokens={max_tokens}, but {spec.model} accepts at most {max_positions} tokens. "
            "Lower max_tokens."
        )
    return max_tokens


class RewardModelRunner:
    def __init__(
        self,
        auto_class: Any,
        spec: ModelSpec,
        device: torch.device,
        dtype: torch.dtype,
        **overrides: Any,
    ) -> None:
        with wrap_load_errors(spec.model):
            model, missing_keys = load_model(auto_class, spec, dtype=dtype, **overrides)
            self.tokenizer = load_tokenizer(spec.model, spec.revision, spec.trust_remote_code)
        require_weights(spec, missing_keys)
        self.text_config = model.config.get_text_config()
        self.text_config.use_cache = False
        self.pad_token_id: int | None = getattr(self.text_config, "pad_token_id", None)
        max_length = get_max_length(model, self.tokenizer)
        if spec.legacy_scoring:
            if self.pad_token_id is None:
                self.pad_token_id = self.tokenizer.eos_token_id or 0
            if not hasattr(model.config, "max_position_embeddings"):
                max_length = min(max_length, 512)
        for name, module in list(model.named_modules()):
            if isinstance(module, NewGELUActivation):  # GPT-2's: the same function, in one kernel
                model.set_submodule(name, torch.nn.GELU("tanh"))
        self.model = model.to(device).eval()
        self.device = device
        self.max_tokens = resolve_max_tokens(spec, model, max_length)
        self.allows_padding = spec.legacy_scoring or self._is_padding_invariant()

    def _is_padding_invariant(self) -> bool:
        """Whether right padding leaves the logits unchanged. In XLNet or FNet it does not."""
        encoding = self.tokenizer(
            PADDING_PROBE, truncation=True, max_length=8, return_attention_mask=True
        )
        encoding = {key: [values] for key, values in encoding.items()}
        length = len(encoding["input_ids"][0])
        pad_token_id = self._choose_pad_token_id(encoding["input_ids"])
        inputs = [
            self._pad_batch(encoding, [0], padded_length, pad_token_id)
            for padded_length in (length, max(length, min(2 * length, self.max_tokens)))
        ]
        batches = TokenBatches(inputs, torch.arange(2), pad_token_id)
        exact_L, padded_L = self.run_batches(batches, lambda output, _: output.logits.float())
        tolerance = max(1e-4, 16 * torch.finfo(self.model.dtype).eps)
        return bool((exact_L - padded_L).abs().max() <= tolerance * max(1, exact_L.abs().max()))

    def _choose_pad_token_id(self, sequences: Sequence[Sequence[int]]) -> int:
        if self.pad_token_id is not None:
            return self.pad_token_id
        # A decoder's head reads the last token that is not padding, so no sequence may end in it.
        last_token_ids = {token_ids[-1] for token_ids in sequences if token_ids}
        return next(token_id for token_id in count() if token_id not in last_token_ids)

    def make_batches(self, encoding: Encoding) -> TokenBatches:
        """Deduplicate the tokenized sequences and batch them by length."""
        sequences = [tuple(token_ids) for token_ids in encoding["input_ids"]]
        input_indices = {sequence: index for index, sequence in enumerate(sequences)}
        unique_sequences = sorted(input_indices, key=len, reverse=True)
        token_budget = GPU_BATCH_TOKENS if self.device.type == "cuda" else CPU_BATCH_TOKENS
        pad_token_id = self._choose_pad_token_id(unique_sequences)
        inputs = []
        start = 0
        while start < len(unique_sequences):
            length = max(1, len(unique_sequences[start]))
            batch = unique_sequences[start : start + max(1, token_budget // length)]
            if not self.allows_padding:
                batch = [ids for ids in batch if len(ids) == len(batch[0])]
            indices = [input_indices[ids] for ids in batch]
            inputs.append(self._pad_batch(encoding, indices, length, pad_token_id))
            start += len(batch)
        output_indices = {sequence: index for index, sequence in enumerate(unique_sequences)}
        output_index_N = torch.tensor([output_indices[ids] for ids in sequences])
        return TokenBatches(inputs, output_index_N, pad_token_id)

    def decode_batches(self, batches: TokenBatches) -> list[str]:
        """Return the text of each sequence, in order, with its special tokens."""
        texts = [
            self.tokenizer.decode(token_ids_T[mask_T.bool()])
            for batch in batches.inputs
            for token_ids_T, mask_T in zip(batch["input_ids"], batch["attention_mask"], strict=True)
        ]
        return [texts[index] for index in batches.output_index_N]

    def _pad_batch(
        self, encoding: Encoding, input_indices: list[int], padded_length: int, pad_token_id: int
    ) -> dict[str, Tensor]:
        # Right padding: left padding would shift absolute positions, and so change the scores.
        inputs = {}
        for key, values in encoding.items():
            pad_value = pad_token_id if key == "input_ids" else 0
            padded_NT = np.full((len(input_indices), padded_length), pad_value)
            for row, input_index in enumerate(input_indices):
                padded_NT[row, : len(values[input_index])] = values[input_index]
            inputs[key] = torch.from_numpy(padded_NT)
        return inputs

    @torch.no_grad()
    def run_batches(
        self, batches: TokenBatches, extract_output: Callable[[Any, Tensor], Tensor]
    ) -> Tensor:
        """Return `extract_output(model_output, attention_mask)` of each sequence, in order."""
        self.text_config.pad_token_id = batches.pad_token_id
        outputs = []
        for batch in batches.inputs:
            inputs = {key: value.to(self.device, non_blocking=True) for key, value in batch.items()}
            with sdpa_kernel(SDPA_BACKENDS):
                outputs.append(extract_output(self.model(**inputs), inputs["attention_mask"]))
        return torch.cat(outputs)[batches.output_index_N.to(self.device, non_blocking=True)]
