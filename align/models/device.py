"""What depends on the device: token budgets, kernels, compilation and CUDA graphs."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Self
from weakref import WeakSet

import numpy as np
import torch
import torch.fx.experimental._config
from numpy.typing import NDArray
from torch import Tensor

from align.config.schema import Config
from align.lora.fusion import MAX_FUSED_RANK
from align.models.cuda_graph import CUDAGraphCapturer, CUDAGraphWrapper
from align.models.memory import (
    CPU_BUDGETS,
    compute_cpu_budgets,
    compute_gpu_budgets,
    get_free_bytes,
)
from align.models.packing import round_up
from align.models.sharding import is_sharded

FUSED_MODEL_TYPES = ("llama", "qwen2", "qwen3")  # fusion replaces their modules by name


@dataclass(frozen=True)
class DeviceConfig:
    device: torch.device
    dtype: torch.dtype
    backward_tokens: int = CPU_BUDGETS.backward_tokens
    saved_tokens: int = CPU_BUDGETS.saved_tokens
    checkpointed_tokens: int = CPU_BUDGETS.checkpointed_tokens
    forward_tokens: int = CPU_BUDGETS.forward_tokens
    cache_bytes: int = CPU_BUDGETS.cache_bytes
    backend: str | None = None  # None takes the first that reproduces the model
    static_shapes: bool = False  # pad to few shapes, where launches cost more than padding does
    fused_kernels: bool = False  # FlashAttention, RMSNorm and, if compiled, q/k/v and sampling
    fused_mlp: bool = False  # the Triton SwiGLU kernel, in compiled layers
    compiler: str | None = None  # a backend of torch.compile
    graph_capturer: Callable[[], Any] | None = None  # see `CUDAGraphCapturer`
    graph_wrappers: WeakSet[CUDAGraphWrapper] = field(default_factory=WeakSet, compare=False)

    @classmethod
    def from_device(
        cls, device: torch.device, model: Any, config: Config, trains: bool = False
    ) -> Self:
        """Configure for a model that is not yet on `device`. Only training amortizes compiling."""
        runtime = config.runtime
        if is_sharded(model):
            runtime = runtime.model_copy(update={"compile": False, "cuda_graphs": False})
            config = config.model_copy(update={"runtime": runtime})
        is_gpu = device.type == "cuda"
        is_quantized = bool(config.model.quantization)
        compiles_by_default = is_gpu and trains and not is_quantized
        should_compile = compiles_by_default if runtime.compile is None else runtime.compile
        fused_kernels = (
            runtime.fused_kernels and is_gpu and _supports_flash_attention(device, model)
        )
        has_swiglu = fused_kernels and not is_quantized and model.config.hidden_act == "silu"
        fused_mlp = has_swiglu and should_compile and config.lora.rank <= MAX_FUSED_RANK
        free_bytes = get_free_bytes(device)
        if is_gpu:
            budgets = compute_gpu_budgets(free_bytes, model, config, trains, fused_mlp)
        else:
            budgets = compute_cpu_budgets(free_bytes, model, config)
        if tokens := runtime.micro_batch_tokens:
            budgets = budgets._replace(backward_tokens=tokens, checkpointed_tokens=tokens)
        if (is_checkpointed := runtime.activation_checkpointing) is not None:
            budgets = budgets._replace(saved_tokens=0 if is_checkpointed else sys.maxsize)
        return cls(
            device,
            model.dtype,
            *budgets,
            backend=runtime.backend,
            static_shapes=is_gpu,
            fused_kernels=fused_kernels,
            fused_mlp=fused_mlp,
            compiler="inductor" if should_compile else None,
            graph_capturer=CUDAGraphCapturer if is_gpu and config.uses_cuda_graphs else None,
        )

    def needs_checkpointing(self, token_count: int) -> bool:
        return torch.is_grad_enabled() and token_count > self.saved_tokens

    def get_backward_tokens(self, longest_sequence: int) -> int:
        is_checkpointed = self.needs_checkpointing(self.get_padded_length(longest_sequence))
        return self.checkpointed_tokens if is_checkpointed else self.backward_tokens

    def get_padded_length(self, length: int) -> int:
        """With `static_shapes`, round up to one of 8 lengths between consecutive powers of 2."""
        length = max(1, int(length))
        multiple = max(8, 2 ** length.bit_length() // 16) if self.static_shapes else 1
        return round_up(length, multiple)

    def to_device(self, array: NDArray) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        if self.device.type == "cuda":  # only a copy from pinned memory is asynchronous
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def get_reserved_gib(self) -> float | None:
        """Return the GPU memory that this process holds, or None on a CPU."""
        is_gpu = self.device.type == "cuda"
        return torch.cuda.memory_reserved(self.device) / 2**30 if is_gpu else None

    def activate_device(self) -> AbstractContextManager[Any]:
        """Streams and graphs belong to a thread's current GPU, not to their tensors' GPU."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def compile_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Compile with symbolic lengths, if `compiler` is set."""
        if not self.compiler:
            return function
        torch._dynamo.config.recompile_limit = max(32, torch._dynamo.config.recompile_limit)
        torch._dynamo.config.specialize_float = True  # a symbolic float doubles the tracing time
        # Two lengths that are equal in the first call must not share one symbol.
        torch.fx.experimental._config.use_duck_shape = False
        return torch.compile(function, backend=self.compiler, dynamic=True)

    def wrap_cuda_graph(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if not self.graph_capturer:
            return function
        with self.activate_device():
            wrapper = CUDAGraphWrapper(function, self.graph_capturer())
        self.graph_wrappers.add(wrapper)
        return wrapper

    def disable_cuda_graphs(self) -> Self:
        """Release every captured graph, and return a config that captures none."""
        for wrapper in self.graph_wrappers:
            wrapper.release_graphs()
        return replace(self, graph_capturer=None)


def count_compilations() -> int:
    """Return how many graphs `torch.compile` has traced in this process."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def _supports_flash_attention(device: torch.device, model: Any) -> bool:
    """Ask torch, which knows the GPU's and the build's limits on dtype and head width."""
    has_window = getattr(model.config, "sliding_window", None)
    if model.config.model_type not in FUSED_MODEL_TYPES or has_window:
        return False
    head_width = model.model.layers[0].self_attn.head_dim
    states = torch.empty(1, 1, 2, head_width, device=device, dtype=model.dtype, requires_grad=True)
    parameters = torch.backends.cuda.SDPAParams(states, states, states, None, 0.0, True, False)
    if torch.version.hip or head_width % 8:  # ROCm's log-sum-exp has another layout
        return False
    return torch.backends.cuda.can_use_flash_attention(parameters)
