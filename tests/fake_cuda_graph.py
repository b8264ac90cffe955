"""A fake `CUDAGraphCapturer` that runs on a CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
HOST_OPERATIONS = {aten._local_scalar_dense.default, aten.nonzero.default, aten.lift_fresh.default}


class FakeCUDAGraph(TorchDispatchMode):
    """Like a CUDA graph, it replays operations on the captured tensors without the surrounding
    Python code, and rejects operations that need the host."""

    replay_count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation not in HOST_OPERATIONS
        for argument, value in zip(operation._schema.arguments, args, strict=False):
            if argument.alias_info and argument.alias_info.is_write:
                self.snapshots += [(tensor, tensor.clone()) for tensor in tree_leaves(value)]
        result = operation(*args, **kwargs or {})
        self.operations.append((operation, (args, kwargs or {}), result))
        return result

    def run_warmup(self, function):
        return function()

    def capture_graph(self, function):
        self.operations = operations = []
        self.snapshots = snapshots = []
        with self:
            output = function()
        for tensor, snapshot in reversed(snapshots):  # a real capture executes nothing
            tensor.data.copy_(snapshot)

        @torch.no_grad()
        def replay():
            FakeCUDAGraph.replay_count += 1
            replayed = {}
            for operation, arguments, result in operations:
                args, kwargs = tree_map(
                    lambda x, replayed=replayed: replayed.get(id(x), x), arguments
                )
                results = zip(
                    tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True
                )
                replayed |= {id(old): new for old, new in results if isinstance(old, torch.Tensor)}
            return replayed.get(id(output))

        return replay
