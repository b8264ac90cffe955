"""A frozen base model whose decoder layers are sharded over the processes with FSDP2.

Processes make different numbers of passes, but all must join each all-gather of a layer. So a
process announces every all-gather, and one that waits in any other collective operation sends its
shards until all are waiting. The code that runs the model does not know that it is sharded.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
lazy from torch.distributed.device_mesh import DeviceMesh
lazy from torch.distributed.fsdp import FSDPModule, fully_shard
lazy from torch.distributed.tensor import DTensor

from align.config.schema import Config
from align.errors import UserError
from align.models.loader import BaseModelBundle, load_base_model
from align.utils.distributed import DistributedContext
from align.utils.launcher import read_launch_option
from align.utils.loading import resolve_dtype
from align.utils.malloc import enable_malloc_mmap

logger = logging.getLogger(__name__)

IDLE = -1  # the announcement of a process that needs no layer
# The running layer, two all-gather buffers of FSDP, and one for another process's request.
GATHERED_LAYER_COUNT = 4


class ShardExchange:
    """Keeps the processes' all-gathers in one order, whichever layers each of them needs."""

    def __init__(self, distributed: DistributedContext) -> None:
        self.distributed = distributed
        # On the CPU, so that an announcement does not synchronize a GPU.
        with distributed.wrap_communication_errors():
            self.group = torch.distributed.new_group(backend="gloo", timeout=distributed.timeout)
        self.layer_shards: list[list[Tensor]] = []  # this process's, as bytes

    def serve_until_idle(self) -> None:
        """Join the other processes' all-gathers until none of them needs a layer."""
        while self.run_all_gathers(IDLE):
            pass

    def run_all_gathers(self, own_index: int, *own_buffers: Tensor) -> bool:
        """Announce a layer, and all-gather every announced one. Return whether there was any."""
        world_size = self.distributed.world_size
        announcements = torch.empty(world_size, dtype=torch.long)
        self._all_gather(announcements, torch.tensor([own_index]), self.group)
        indices = sorted(set(announcements.tolist()) - {IDLE})
        for index in indices:
            if index == own_index:
                self._all_gather(*own_buffers)
            else:
                shard = torch.cat(self.layer_shards[index])
                self._all_gather(shard.new_empty(world_size * len(shard)), shard)
        return bool(indices)

    def _all_gather(self, output: Tensor, shard: Tensor, group: Any = None) -> None:
        with self.distributed.wrap_communication_errors():
            torch.distributed.all_gather_single(output, shard, group=group)


class AnnouncedAllGather:
    """FSDP's `AllGather` interface, for one layer."""

    def __init__(self, exchange: ShardExchange, layer: nn.Module) -> None:
        self.exchange = exchange
        self.index = len(exchange.layer_shards)
        self.is_layout_verified = False
        # FSDP concatenates the padded shards, a module's children first, as `apply` visits them.
        parameters: list[Any] = []
        layer.apply(lambda module: parameters.extend(module.parameters(recurse=False)))
        shards = [p.to_local() for p in parameters if _is_sharded_parameter(p)]
        exchange.layer_shards.append(
            [
                shard.new_empty(0, dtype=torch.uint8).set_(shard.untyped_storage())
                for shard in shards
            ]
        )

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        output, shard = output_tensor.view(torch.uint8), input_tensor.view(torch.uint8)
        if not self.is_layout_verified:
            if not shard.equal(torch.cat(self.exchange.layer_shards[self.index])):
                raise UserError(
                    f"FSDP's all-gather buffer has an unknown layout in torch {torch.__version__}. "
                    "Install torch 2.16, or launch without --use_fsdp."
                )
            self.is_layout_verified = True
        self.exchange.run_all_gathers(self.index, output, shard)


class ShardedRoot(nn.Module):
    """FSDP's root module. It takes no tensors, as on a GPU a root copies its inputs' containers."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, run_model: Callable[[], Any]) -> Any:
        return run_model()


def load_training_base(config: Config, distributed: DistributedContext) -> BaseModelBundle:
    """Load the base model on the host or, if it is to be sharded, its shard on the device."""
    dtype = resolve_dtype(distributed.device, config.runtime.dtype)
    if not distributed.is_sharded:
        return load_base_model(config.model, dtype)
    _validate_settings(config, dtype)
    enable_malloc_mmap()  # freed layers would fragment the heap, up to the size of the whole model
    exchange = ShardExchange(distributed)
    distributed.before_collective = exchange.serve_until_idle
    # Weights that are converted or merged are not memory-mapped. A machine's processes load one
    # at a time, so that its memory holds at most one such copy.
    own_local_rank = distributed.state.local_process_index
    for local_rank in sorted(set(distributed.all_gather_objects([own_local_rank]))):
        if local_rank == own_local_rank:
            base = load_base_model(config.model, dtype)
            _shard_model(base.model, exchange)
        distributed.barrier()
    local_bytes, total_bytes = count_local_bytes(base.model), _count_total_bytes(base.model)
    logger.info(
        f"Sharded the base model: this process holds {local_bytes / 2**20:,.1f} of "
        f"{total_bytes / 2**20:,.1f} MiB ({local_bytes / total_bytes:.0%})"
    )
    return base


def is_sharded(model: nn.Module) -> bool:
    return "sharded_root" in vars(model)


def count_local_bytes(model: nn.Module) -> int:
    """Return the size of the weights that this process holds now."""
    parameters: list[Any] = list(model.parameters())
    return sum((p.to_local() if _is_sharded_parameter(p) else p).nbytes for p in parameters)


def count_gathered_bytes(model: nn.Module) -> int:
    """Return the memory that a pass needs for unsharded layers."""
    layers = (module for module in model.modules() if isinstance(module, FSDPModule))
    return GATHERED_LAYER_COUNT * max(map(_count_total_bytes, layers))


def _count_total_bytes(module: nn.Module) -> int:
    return sum(parameter.numel() * parameter.itemsize for parameter in module.parameters())


def _is_sharded_parameter(parameter: Tensor) -> bool:
    return isinstance(parameter, DTensor)


def _validate_settings(config: Config, dtype: torch.dtype) -> None:
    if config.model.quantization:
        raise UserError(
            f"model.quantization={config.model.quantization} is not implemented for a sharded base "
            "model. Remove it, or launch with --multi_gpu in place of --use_fsdp."
        )
    for name in ("compile", "cuda_graphs", "fused_kernels"):
        if getattr(config.runtime, name):
            raise UserError(
                f"runtime.{name}=true is not implemented for a sharded base model. Set it to "
                "false, or launch without --use_fsdp."
            )
    precision = read_launch_option("accelerate_mixed_precision") or "no"
    if precision != "no" and (precision, dtype) != ("bf16", torch.bfloat16):
        raise UserError(
            f"accelerate's mixed_precision={precision} has no effect: the base model runs in "
            f"{dtype}. Launch with --mixed_precision no, and set runtime.dtype."
        )


def _shard_model(model: Any, exchange: ShardExchange) -> None:
    """Move the model to the device, one layer at a time, and keep this process's shard of each.

    The embeddings and the LM head are replicated. Each decoding step reads the whole head, so
    sharding it would add traffic and not lower the peak memory.
    """
    device = exchange.distributed.device
    use_counts = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    layers = _find_layers(model)
    # FSDP cannot shard a weight that two layers share.
    sharded = {
        parameter
        for layer in layers
        for parameter in layer.parameters()
        if parameter.ndim > 1 and use_counts[parameter] == 1 and parameter.is_contiguous()
    }
    layers = [layer for layer in layers if not sharded.isdisjoint(layer.parameters())]
    _validate_layers(model, layers)
    replicated = use_counts.keys() - sharded
    del use_counts, sharded  # so that each layer's weights are freed once it is sharded
    for tensor in (*replicated, *model.buffers()):
        tensor.data = tensor.to(device, copy=True)  # a view would keep the whole file mapped
    mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, device.type)  # type: ignore[arg-type]
    shard_module: Any = partial(fully_shard, mesh=mesh, ignored_params=replicated)
    for layer in layers:
        shard_module(layer).set_custom_all_gather(AnnouncedAllGather(exchange, layer))
        _disable_function_modes_in_hooks(layer)
    root = shard_module(ShardedRoot(layers))
    _disable_function_modes_in_hooks(root)
    forward = model.forward

    @wraps(forward)
    def run_forward(*arguments: Any, **keywords: Any) -> Any:
        try:
            return root(partial(forward, *arguments, **keywords))
        except Exception:  # as when the start-up check rejects a back end, and tries the next
            with torch._C.DisableTorchFunction():
                root.reset_iter_state()
            raise

    vars(model).update(forward=run_forward, sharded_root=root)  # not as a submodule


def _find_layers(model: Any) -> list[nn.Module]:
    """Return the outermost modules in a ModuleList that transformers marks as layers."""
    class_names = model._no_split_modules or ()

    def iterate_layers(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            is_marked = type(child).__name__ in class_names
            is_marked |= isinstance(child, GradientCheckpointingLayer)
            if is_marked and isinstance(parent, nn.ModuleList):
                yield child
            else:
                yield from iterate_layers(child)

    return list(iterate_layers(model))


def _validate_layers(model: Any, layers: Sequence[nn.Module]) -> None:
    if not layers:
        raise UserError(
            f"model.name={model.name_or_path} has no decoder layers that can be sharded. Launch "
            "without --use_fsdp."
        )
    class_names = {type(layer).__name__ for layer in layers}
    requested = read_launch_option("fsdp_transformer_cls_to_wrap")
    if requested and {name.strip() for name in requested.split(",")} != class_names:
        raise UserError(
            f"accelerate's fsdp_transformer_layer_cls_to_wrap={requested} differs from the layers "
            f"that are sharded, {','.join(sorted(class_names))}. Remove it."
        )


def _disable_function_modes_in_hooks(module: nn.Module) -> None:
    """The start-up check's `UpcastingMode` would otherwise convert FSDP's own buffers."""

    def run_hook(hook: Callable[..., Any], *arguments: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return hook(*arguments)

    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        hooks.update({key: partial(run_hook, hook) for key, hook in hooks.items()})
