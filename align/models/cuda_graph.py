"""Replaying a function as a CUDA graph, which launches its thousands of small kernels at once."""

import gc
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

MAX_GRAPHS = 16  # each keeps a copy of its inputs


@cache
def _get_capture_stream(device_index: int) -> torch.cuda.Stream:
    """One for each GPU, because every stream keeps its own cuBLAS workspace and cached memory."""
    return torch.cuda.Stream(device_index)


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Collecting an unreachable graph during a capture would invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CUDAGraphCapturer:
    """Captures graphs that share one memory pool."""

    def __init__(self) -> None:
        self.stream = _get_capture_stream(torch.cuda.current_device())
        self.pool = torch.cuda.graph_pool_handle()

    def run_warmup(self, call: Callable[[], Any]) -> Any:
        """Run on the capture stream, so that compilation and set-up happen outside a graph."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            result = call()
        self.stream.synchronize()
        return result

    def capture_graph(self, call: Callable[[], Any]) -> Callable[[], Any]:
        """Return a function with the effect of `call`. Capturing does not run it."""
        graph = torch.cuda.CUDAGraph()
        with (
            _disable_garbage_collection(),
            torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"),
        ):
            result = call()

        def replay_graph() -> Any:
            graph.replay()
            return result

        return replay_graph


class CUDAGraphWrapper:
    """Captures `function` on the second call with the same shapes, and replays it from then on.

    It must not read tensor values on the host, and what it closes over must change only in place.
    A result is valid until the next call.
    """

    def __init__(self, function: Callable[..., Any], capturer: Any) -> None:
        self.function = function
        self.capturer = capturer
        self.warmed_up: set[Any] = set()
        self.graphs: OrderedDict[Any, tuple[list[Any], Callable[[], Any]]] = OrderedDict()

    def release_graphs(self) -> None:
        """Free the graphs' memory, and call `function` directly from now on."""
        self.graphs.clear()
        self.capturer = None

    def __call__(self, *arguments: Any) -> Any:
        if self.capturer is None:
            return self.function(*arguments)
        leaves, structure = tree_flatten(arguments)
        key = tuple(leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        if key not in self.graphs:
            # The warm-up gets copies too: compiled code distinguishes a view from a copy, and
            # would compile again during the capture.
            inputs = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            call = partial(self.function, *tree_unflatten(inputs, structure))
            if key not in self.warmed_up:
                self.warmed_up.add(key)
                return self.capturer.run_warmup(call)
            self.graphs[key] = inputs, self.capturer.capture_graph(call)
            if len(self.graphs) > MAX_GRAPHS:
                self.graphs.popitem(last=False)
        self.graphs.move_to_end(key)
        inputs, replay_graph = self.graphs[key]
        for target, leaf in zip(inputs, leaves, strict=True):
            if isinstance(leaf, Tensor):
                target.copy_(leaf)
        return replay_graph()
