"""Running a half-precision model in float32, with no float32 copy of all of its weights."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

# These read no values, so a copy of a weight would be wasted.
METADATA_FUNCTIONS = ("__get__", "__len__", "size", "dim", "numel", "is_contiguous")


class UpcastingMode(TorchFunctionMode):
    """Converts each function's bfloat16 arguments. New tensors are float32."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in METADATA_FUNCTIONS:
            return function(*args, **kwargs)
        if name.startswith("new_"):
            return _upcast_value(function(*args, **kwargs))
        args, kwargs = tree_map(_upcast_value, (args, kwargs))
        return function(*args, **kwargs)


def _upcast_value(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype == torch.bfloat16:
        return value.float()
    return torch.float32 if value is torch.bfloat16 else value


@contextmanager
def use_full_precision(upcasts: bool) -> Iterator[None]:
    """Turn TF32 off and, if `upcasts`, compute bfloat16 operations in float32."""
    matmul = torch.backends.cuda.matmul
    precision, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    is_cudnn_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        with UpcastingMode() if upcasts else nullcontext():
            yield
    finally:
        matmul.fp32_precision = precision
        torch.backends.cudnn.enabled = is_cudnn_enabled
