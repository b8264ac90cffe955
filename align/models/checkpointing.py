"""Activation checkpointing: a layer saves only its input, and the backward pass runs it again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.nn.attention import sdpa_kernel
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from align.utils.loading import SDPA_BACKENDS

BOUND_ATTRIBUTES = ("lora", "kv_cache")  # a pass sets them on modules, and clears them at its end


def checkpoint_layers(model: nn.Module) -> AbstractContextManager[None]:
    """Checkpoint the decoder layers within this context. The pass must not update a cache."""
    layers = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
    return _set_attributes(
        [(layer, "forward", partial(_run_checkpointed, layer, layer.forward)) for layer in layers]
    )


def _run_checkpointed(
    layer: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any
) -> Any:
    bindings = [
        (module, name, vars(module)[name])
        for module in layer.modules()
        for name in BOUND_ATTRIBUTES
        if name in vars(module)
    ]

    def run_layer(*arguments: Any) -> Any:
        with _set_attributes(bindings), sdpa_kernel(SDPA_BACKENDS):
            return forward(*arguments, **keywords)

    return checkpoint(run_layer, *arguments, use_reentrant=False, preserve_rng_state=False)


@contextmanager
def _set_attributes(bindings: Sequence[tuple[nn.Module, str, Any]]) -> Iterator[None]:
    originals = [{name: vars(m)[name]} if name in vars(m) else {} for m, name, _ in bindings]
    for module, name, value in bindings:
        vars(module)[name] = value
    try:
        yield
    finally:
        for (module, name, _), original in zip(bindings, originals, strict=True):
            del vars(module)[name]
            vars(module).update(original)
