"""The policy: a stock transformers model that runs a stack of adapters in one forward pass.

`Policy` is the interface of the two back ends, `packed` and `padded`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from align.data.chat import ChatRenderer
from align.errors import UserError
from align.lora.weights import Adapters, LoRAUpdate
from align.models.adapted import AdaptedModel
from align.models.checkpointing import checkpoint_layers
from align.models.device import DeviceConfig
from align.models.lm_head import select_logprobs
from align.models.loader import BaseModelBundle, get_context_length


@dataclass(frozen=True)
class PromptKVCache(ABC):
    """Prompts' cached states, up to the suffix from which the completion's pass continues."""

    cache: Any  # a row for each prompt or, if adapters were applied, for each prompt and slot
    lengths_B: NDArray
    suffix_ids_BL: NDArray

    @abstractmethod
    def select_prompts(self, prompts: slice | NDArray) -> Self:
        """Index a cache that has one row for each prompt."""

    @abstractmethod
    def count_token_bytes(self) -> int:
        """Return the cache's size for one token of one sequence."""


class ModelInput(NamedTuple):
    """The arguments of `Policy.compute_hidden_states`. Each slot's rows are consecutive."""

    tokens_NT: Tensor
    positions_NT: Tensor
    metadata: Any  # the back end's description of how the tokens attend
    cache: Sequence[Tensor] = ()


class DecodeShape(NamedTuple):
    slot_count: int
    group_size: int  # a slot's completions of one prompt, which are consecutive
    max_new_tokens: int


class Decoder(ABC):
    """The cache of one batch of completions. B is a slot's completion, and A an active one."""

    suffix_ids_BL: Tensor

    @abstractmethod
    def run_step(self, active_SA: Tensor, tokens_SAL: Tensor) -> Tensor:
        """Extend the sequences by `tokens_SAL`, and return their last `hidden_SAW`."""

    def resize_cache(self, is_active_SB: NDArray, token_count: int) -> None:  # noqa: B027
        """Attend to no more than the active sequences' prefixes and `token_count` tokens each."""

    def load_batch(self, other: Self) -> bool:
        """Copy `other` into the tensors that a CUDA graph reads. Return whether it fits."""
        return False

    def own_inputs(self) -> None:  # noqa: B027
        """Copy the caller's tensors, which `load_batch` would overwrite."""


class Policy(ABC):
    backend_name: str
    recomputes_prompts = False  # a checkpointed pass runs each completion with its whole prompt

    def __init__(
        self,
        base: BaseModelBundle,
        model: AdaptedModel,
        device_config: DeviceConfig,
        invocation: Sequence[int],
        renderer: ChatRenderer | None,
    ) -> None:
        """Adapters act from the `invocation` tokens on or, with none, on the whole prompt."""
        self.tokenizer = base.tokenizer
        self.model = model
        self.device_config = device_config
        self.renderer = renderer
        self.invocation = list(invocation)
        self.suffix_length = max(1, len(invocation))  # the prompt tokens that are not prefilled
        self.config = base.model.config.get_text_config()
        self.context_length = get_context_length(self.config)
        self.head = model.head
        self.head_VW = model.head.weight_VW
        self.layer_sizes = {
            name: (m.in_features, m.out_features) for name, m in model.linears.items()
        }
        sources = base.model.generation_config, self.config, base.tokenizer
        eos_ids = [getattr(source, "eos_token_id", None) for source in sources]
        eos_ids.append(renderer.end_of_turn_id if renderer else None)
        self.eos_ids = sorted({int(i) for ids in eos_ids if ids is not None for i in np.ravel(ids)})
        self.select_logprobs = select_logprobs

    @abstractmethod
    def compute_hidden_states(
        self, adapters: Mapping[str, LoRAUpdate], model_input: ModelInput
    ) -> Tensor:
        """Return the LM head's input, `hidden_NTW`."""

    @abstractmethod
    def prefill(self, adapters: Adapters, prompts: Sequence[NDArray]) -> PromptKVCache:
        """Cache each prompt up to its suffix: the invocation, or else its last token."""

    @abstractmethod
    def split_batch(
        self, lengths_SB: NDArray, has_prefix: bool, budget: int
    ) -> Iterator[tuple[slice, slice]]:
        """Yield the slots and the prompts of passes of at most `budget` tokens."""

    @abstractmethod
    def prepare_input(
        self,
        tokens_SBL: NDArray,
        lengths_SB: NDArray,
        prefix: Any,
        group_prefix_lengths: NDArray | None = None,
    ) -> tuple[ModelInput, NDArray]:
        """Return a pass over the tokens, behind `prefix` if it is a `PromptKVCache`.

        The second result, `index_SBL`, is each token's index in the flattened hidden states.
        Each entry of `group_prefix_lengths` counts the leading tokens that one group of consecutive
        sequences has in common, and whose states are not read.
        """

    @abstractmethod
    def count_cache_tokens(self, prompt_length: int, shape: DecodeShape) -> int:
        """Return the cached tokens that the completions of one prompt need."""

    @abstractmethod
    def start_decoding(
        self, adapters: Adapters, prompts: Sequence[NDArray], reference: Any, shape: DecodeShape
    ) -> Decoder:
        """`reference` is the prompts' `PromptKVCache` without adapters."""

    def can_share_prompts(self) -> bool:
        """Return whether a group's gradient can flow through one pass over its prompt."""
        return True

    def limit_saved_activations(self, token_count: int) -> AbstractContextManager[None]:
        """Return the context for a pass over `token_count` tokens."""
        if self.device_config.needs_checkpointing(token_count):
            return checkpoint_layers(self.model.model)
        return nullcontext()

    def split_prompts(self, prompts: Sequence[NDArray]) -> tuple[list[NDArray], NDArray]:
        """Return the prompts' prefixes, and `suffix_ids_BL`."""
        prefixes = [prompt[: -self.suffix_length] for prompt in prompts]
        return prefixes, np.stack([prompt[-self.suffix_length :] for prompt in prompts])

    def require_invocation(self, prompt_T: NDArray) -> None:
        if self.invocation and prompt_T[-len(self.invocation) :].tolist() != self.invocation:
            raise UserError(
                "with lora.scope=response, a prompt must end in the tokens of "
                f"{self.tokenizer.decode(self.invocation)!r}, as the run's template does."
            )
