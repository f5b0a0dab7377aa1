"""The kernels that Inductor makes of a function for an NVIDIA GPU, from its own scheduler.

The function is traced as `torch.compile` traces it. Its graph is then labelled as one on an H100,
lowered, and fused by the scheduler of the CUDA (Triton) backend. No code is generated, so neither a
GPU, Triton nor a C++ compiler is needed.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import prod
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.device_interface import CudaInterface
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx, config, ir, scheduler
from torch._inductor.debug import DebugContext
from torch._inductor.dependencies import MemoryDep, WeakDep
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensor
from torch.utils import _python_dispatch
from torch.utils._pytree import tree_map

from benchmarks.counting.launches import Launch, product
from launcher.compat.patching import replaced

BACKEND = "Inductor's scheduler for CUDA (Triton), with an H100's properties"
_GPU = torch.device("cuda", 0)
_H100 = SimpleNamespace(
    name="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    warp_size=32,
)
_known: dict[object, list[Launch]] = {}


class _Scheduled(BaseException):
    """Ends the compilation. The compiler would wrap an `Exception`."""


def launches(function: Callable[..., Any], arguments: tuple[Any, ...]) -> list[Launch]:
    """With a number of rows that may change, as `kernels.compiler` compiles it."""
    key = function, tuple(_layout(one) for one in arguments)
    if key not in _known:
        # torch 2.9 goes by this flag, and would skip the function for a mode that is disabled.
        flag = "_is_in_any_mode_without_ignore_compile_internals"
        with _python_dispatch._disable_current_modes(), replaced(_python_dispatch, flag, False):
            _known[key] = _compile(function, arguments)
    return _known[key]


def _layout(value: object) -> object:
    return (value.shape, value.stride(), value.dtype) if isinstance(value, Tensor) else value


def _compile(function: Any, arguments: tuple[Any, ...]) -> list[Launch]:
    detached = [one.detach() if isinstance(one, Tensor) else one for one in arguments]
    for one in detached:
        if isinstance(one, Tensor) and one.ndim > 1:
            torch._dynamo.maybe_mark_dynamic(one, 0)
    code = function.__code__.replace()  # The compiler limits the variants of each code object.
    own = FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}, compiled"
    backend = partial(compile_fx.compile_fx, inner_compile=partial(_schedule, name))
    try:
        with torch.no_grad(), config.patch(fx_graph_cache=False, compile_threads=1):
            torch.compile(own, backend=backend, fullgraph=True, dynamic=False)(*detached)
    except _Scheduled as done:
        found: list[Launch] = done.args[0]
        return found
    raise RuntimeError(f"torch.compile made no graph of {name}, so its kernels are not known")


def _schedule(name: str, graph: fx.GraphModule, inputs: list[Any], **_: Any) -> None:
    mode: Any = detect_fake_mode(inputs)
    with V.set_fake_mode(mode), V.set_debug_handler(DebugContext()):
        compile_fx.view_to_reshape(graph)
        compile_fx.fake_tensor_prop(graph, inputs)
        compile_fx._recursive_record_original_output_strides(graph)
        compile_fx._recursive_post_grad_passes(graph, is_inference=True)
        for node in graph.graph.nodes:
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), _on_gpu)
            if "val" in node.meta:
                node.meta["val"] = tree_map(_on_gpu, node.meta["val"])
        inputs = [_on_gpu(one) for one in inputs]
        with _an_h100():
            lowering = GraphLowering(graph, inputs, shape_env=mode.shape_env, is_inference=True)
            with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
                lowering.run(*inputs)
                lowering.init_wrapper_code()
                nodes = scheduler.Scheduler(lowering.operations).nodes
                raise _Scheduled([_launch(name, node) for node in nodes if _is_kernel(node)])


def _on_gpu(value: Any) -> Any:
    if isinstance(value, FakeTensor):
        value.fake_device = _GPU
    return _GPU if isinstance(value, torch.device) else value


@contextmanager
def _an_h100() -> Iterator[None]:
    properties = staticmethod(lambda device=None: _H100)
    with (
        replaced(scheduler, "has_triton", lambda: True),
        replaced(torch.cuda, "get_device_properties", properties),
        replaced(torch.cuda, "get_device_capability", lambda device=None: (9, 0)),
        replaced(CudaInterface, "get_device_properties", properties),
    ):
        yield


def _is_kernel(node: Any) -> bool:
    idle = isinstance(node, scheduler.NopKernelSchedulerNode)
    return not (idle or isinstance(node.node, ir.MultiOutput))


def _launch(name: str, node: Any) -> Launch:
    moved = _moved(node)
    if not (node.is_extern() and node.node.get_kernel_name().endswith("mm")):
        return Launch(name, "elementwise", moved)
    left, right = ([*map(_hint, one.get_size())] for one in node.node.inputs[-2:])
    return product(name, moved, *left[-2:], right[-1], prod(left[:-2]))


def _moved(node: Any) -> int:
    """What the kernel reads from memory, and what it writes that is needed outside it."""
    parts = node.get_nodes()
    made = {buffer.get_name(): buffer for part in parts for buffer in part.get_outputs()}
    inside = {part.get_name() for part in parts}
    needed = {
        name
        for name, buffer in made.items()
        if buffer.get_mutations() or any(user.get_name() not in inside for user in buffer.users)
    }
    reads = {one for part in parts for one in part.read_writes.reads if one.name not in made}
    writes = {one for part in parts for one in part.read_writes.writes if one.name in needed}
    return _bytes(reads) + _bytes(writes)


def _bytes(accesses: set[Any]) -> int:
    values: Counter[str] = Counter()
    for access in accesses:
        if not isinstance(access, WeakDep):
            whole = not isinstance(access, MemoryDep)
            values[access.name] += _hint(
                V.graph.get_numel(access.name) if whole else access.get_numel()
            )
    return sum(
        min(count, _hint(V.graph.get_numel(name))) * V.graph.get_dtype(name).itemsize
        for name, count in values.items()
    )


def _hint(size: Any) -> int:
    sizes = V.graph.sizevars
    return int((getattr(sizes, "optimization_hint", None) or sizes.size_hint)(size))
