"""CUDA graphs for a CPU: a replay repeats the recorded operations on the recorded memory, and runs no Python.

So it shows what a real replay would get wrong: a hook that no longer fires, a value baked in, a tensor
overwritten while in use. It knows nothing of streams, memory pools or what CUDA refuses to record.
"""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Tape(TorchDispatchMode):
    operations = None

    def __torch_dispatch__(self, function, _types, arguments=(), options=None):
        return self.call(function, *arguments, **options or {})

    def call(self, function, *arguments, **options):
        operations, self.operations = self.operations, None
        result = function(*arguments, **options)
        if operations is not None:
            assert function is not torch.ops.aten._local_scalar_dense.default, "the host waits for a value"
            operations.append((function, *tree_map_only(torch.Tensor, address, (arguments, options, result))))
        self.operations = operations
        return result


def address(tensor):
    """The same memory, without autograd's counters."""
    blank = torch.empty(0, dtype=tensor.dtype)
    return blank.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


TAPE = Tape()
COLLECTIVES = ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor")


class Graph:
    replays = 0

    def capture_begin(self, *_pool, **_options):
        assert TAPE.operations is None
        TAPE.operations = self.operations = []

    def capture_end(self):
        TAPE.operations = None

    @torch.no_grad()
    def replay(self):
        Graph.replays += 1
        for function, arguments, options, recorded in self.operations:
            result = function(*arguments, **options)
            for old, new in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                if isinstance(new, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextmanager
def fake_graphs():
    """Does nothing where there are real ones."""
    from normstack.training import graphs

    with ExitStack() as patches:
        if not torch.cuda.is_available():
            patches.enter_context(mock.patch.object(graphs, "can_record", return_value=True))
            idle = dict.fromkeys(("Stream", "synchronize", "empty_cache", "graph_pool_handle"), mock.DEFAULT)
            patches.enter_context(
                mock.patch.multiple(torch.cuda, CUDAGraph=Graph, stream=lambda _: TAPE, **idle)
            )
            for name in COLLECTIVES:  # whole, since gloo does part of its work while the host waits
                recorded = partial(TAPE.call, getattr(torch.distributed, name))
                patches.enter_context(mock.patch.object(torch.distributed, name, recorded))
        yield
