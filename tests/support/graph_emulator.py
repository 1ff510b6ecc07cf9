"""CUDA graph semantics on a CPU: a replay repeats the captured ops on the captured tensors."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from caps_plugins.engine.training import graph_capture
from caps_plugins.engine.training.graph_step import GraphedStep


class EmulatedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.replay_count = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = function(*args, **(kwargs or {}))
        if not (function.is_view or torch.Tag.inplace_view in function.tags):
            self.calls.append((function, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        self.replay_count += 1
        for function, args, kwargs, captured in self.calls:
            results = tree_leaves(function(*args, **kwargs))
            for target, result in zip(tree_leaves(captured), results, strict=True):
                if isinstance(target, torch.Tensor) and target is not result:
                    target.data.copy_(result)


def install_graph_emulator(monkeypatch):
    """Make `GraphedStep` capture on the CPU, and return the list of the graphs that it creates."""
    graphs, stream = [], SimpleNamespace(wait_stream=lambda other: None)
    replacements = dict(
        CUDAGraph=lambda: graphs.append(EmulatedGraph()) or graphs[-1],
        graph=lambda graph, **_: graph,
        Stream=lambda: stream,
        current_stream=lambda: stream,
        stream=lambda _: nullcontext(),
        get_rng_state=torch.get_rng_state,
        set_rng_state=torch.set_rng_state,
        get_sync_debug_mode=lambda: 0,
        set_sync_debug_mode=lambda mode: None,
        max_memory_allocated=lambda: 0,
        mem_get_info=lambda: (1, 1),
    )
    emulated_torch = SimpleNamespace(**vars(torch))
    emulated_torch.cuda = SimpleNamespace(**replacements)
    emulated_torch.get_rng_state = lambda: torch.zeros(1)  # The CPU generator is the GPU's here.
    monkeypatch.setattr(graph_capture, "torch", emulated_torch)
    monkeypatch.setattr("caps_plugins.ops.targets.is_readable", lambda tensor: False)
    initialize = GraphedStep.__init__

    def initialize_as_on_cuda(step, *args):
        initialize(step, *args)
        step.can_capture = step.optim_wrapper.is_capturable = True

    monkeypatch.setattr(GraphedStep, "__init__", initialize_as_on_cuda)
    return graphs
