"""Rows of a transformers cache of any kind: keys and values, convolution and recurrent states.

Sequences are padded on the left, so that all of them continue in the same column.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor


@dataclass
class StockCache:
    cache: Any
    lengths_N: NDArray  # without padding
    width: int

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Return one cache with the rows of all `parts`."""
        widest = max(parts, key=lambda part: part.width)
        if len(parts) == 1:
            return widest
        groups = zip(*(_iterate_tensors(part.cache) for part in (widest, *parts)), strict=True)
        merged = {
            id(target): torch.cat([_pad_left(source, target.shape) for source in sources])
            for target, *sources in groups
        }
        lengths_N = np.concatenate([part.lengths_N for part in parts])
        return cls(copy.deepcopy(widest.cache, merged), lengths_N, widest.width)

    def select_rows(self, rows: NDArray) -> Self:
        """Return a copy with these rows, which may repeat, less their common padding."""
        lengths_N = self.lengths_N[rows]
        width = max(1, int(lengths_N.max()))
        cache = self._map_tensors(
            lambda tensor: tensor[torch.as_tensor(rows, device=tensor.device)]
        )
        for layer in getattr(cache, "layers", ()) if width < self.width else ():
            if isinstance(getattr(layer, "keys", None), Tensor) and layer.keys.ndim > 1:
                layer.keys = layer.keys[..., -width:, :]
                layer.values = layer.values[..., -width:, :]
            if hasattr(layer, "cumulative_length"):
                layer.cumulative_length = width
            if hasattr(layer, "cumulative_length_linear"):
                layer.cumulative_length_linear.clamp_(max=width)
        return type(self)(cache, lengths_N, width)

    @property
    def has_keys(self) -> bool:
        layers = getattr(self.cache, "layers", ())
        return any(isinstance(getattr(layer, "keys", None), Tensor) for layer in layers)

    def make_attention_mask(self, new_length: int) -> NDArray:
        """Return `mask_NM` over the cached columns and `new_length` more."""
        return np.arange(self.width + new_length) >= self.width - self.lengths_N[:, None]

    def count_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in _iterate_tensors(self.cache))

    def protect_saved_states(self) -> AbstractContextManager[Any]:
        """Let a backward pass read the recurrent states that the forward pass overwrites."""
        storages = {tensor.untyped_storage().data_ptr() for tensor in _iterate_tensors(self.cache)}

        def save_tensor(tensor: Tensor) -> Tensor:
            is_state = tensor.untyped_storage().data_ptr() in storages
            return tensor.detach().clone() if is_state else tensor.detach()

        return torch.autograd.graph.saved_tensors_hooks(save_tensor, lambda tensor: tensor)

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> Any:
        return copy.deepcopy(self.cache, {id(t): function(t) for t in _iterate_tensors(self.cache)})


def _iterate_tensors(value: Any) -> Iterator[Tensor]:
    """Yield the states, whose first axis is the row. Counters have fewer axes."""
    if isinstance(value, Tensor):
        yield from [value] if value.ndim > 1 else []
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_tensors(item)
    elif isinstance(value, dict):
        yield from _iterate_tensors(list(value.values()))
    elif hasattr(value, "__dict__") and not callable(value):
        yield from _iterate_tensors(vars(value))


def _pad_left(states: Tensor, shape: Sequence[int]) -> Tensor:
    sizes = zip(reversed(shape[1:]), reversed(states.shape[1:]), strict=True)
    return F.pad(states, [padding for full, size in sizes for padding in (full - size, 0)])
