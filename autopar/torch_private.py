"""Every private name of torch that autopar imports, so that a new torch release has one file to break."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._dynamo import maybe_mark_dynamic as mark_dynamic
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.source import ConstantSource
from torch._inductor import compile as compile_with_inductor
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    in_kernel_invocation_manager,
    unset_fake_temporarily,
)
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv
from torch.nn.modules.transformer import _detect_is_causal_mask
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._sympy import reference
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.interp import sympy_interp

__all__ = [
    "DATA_DEPENDENT_ERRORS",
    "BackendCompilerFailed",
    "FakeTensor",
    "FakeTensorMode",
    "FloorDiv",
    "OpOverload",
    "PythonReferenceAnalysis",
    "ShapeEnv",
    "SymNode",
    "TorchDispatchMode",
    "compile_with_inductor",
    "mark_dynamic",
    "pytree",
    "sympy_interp",
    "unset_fake_temporarily",
]

OpOverload = torch._ops.OpOverload
DATA_DEPENDENT_ERRORS = (GuardOnDataDependentSymNode, DataDependentOutputException, DynamicOutputShapeException)
without_torch_function = torch._C.DisableTorchFunctionSubclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
guards_are_suppressed = ShapeEnv._suppress_guards_tls
is_profiling = torch._C._autograd._profiler_enabled
CAUSAL_MASK_CHECK = _detect_is_causal_mask.__code__


class PythonReferenceAnalysis(reference.PythonReferenceAnalysis):
    """Torch's own builds sympy objects, not Python numbers, for `int(size * 1.5)` and `size / 2`."""

    @staticmethod
    def trunc_to_int(x: Any, dtype: torch.dtype) -> Any:
        return _apply(math.trunc, x)

    @staticmethod
    def round_to_int(a: Any, dtype: torch.dtype) -> Any:
        return _apply(round, a)

    @staticmethod
    def int_truediv(a: Any, b: Any) -> Any:
        return a / b


def _apply(function: Callable[[Any], int], value: Any) -> Any:
    if isinstance(value, torch.fx.Proxy):
        return value.tracer.create_proxy("call_function", function, (value,), {})
    return function(value)


@contextmanager
def tracing(fake_mode: FakeTensorMode) -> Iterator[None]:
    """Run on fake tensors, with dropout and batch norm as functional ops and libraries on their traceable paths."""
    session = getattr(torch.compiler, "_compile_session_context", nullcontext)
    # oneDNN's LSTM keeps what its backward needs only while autograd records, and graphs run without autograd.
    onednn = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        with fake_mode, enable_python_dispatcher(), session(), torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        torch._C._set_mkldnn_enabled(onednn)


def new_size(shape_env: ShapeEnv, name: str, hint: int) -> torch.SymInt:
    source = ConstantSource(name)
    symbol = shape_env.create_symbol(hint, source, DimDynamic.DYNAMIC)
    size = shape_env.create_symintnode(symbol, hint=hint, source=source)
    assert isinstance(size, torch.SymInt)
    return size


def fake_like(
    mode: FakeTensorMode, shape: Any, stride: Any, offset: Any, dtype: torch.dtype, device: torch.device, base: Any
) -> FakeTensor:
    """A fake tensor that no op has to work out. With a `base`, it shares that one's storage."""
    assert mode.shape_env
    storage = None if base is None else base.untyped_storage()
    with in_kernel_invocation_manager(mode), no_python_dispatcher(), mode.shape_env.suppress_guards():
        if storage is None:
            meta = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        else:
            meta = torch.empty(0, dtype=dtype, device="meta").set_(storage, offset, shape, stride)
    return FakeTensor(mode, meta, device)


def raw_expression(node: SymNode) -> Any:
    """Before what the trace has learnt since, such as that two sizes are equal, is substituted."""
    return node._expr


def latest_autograd_node_number() -> int:
    return torch.autograd._get_sequence_nr() - 1


def running_autograd_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


class _Edge(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, leaf: torch.Tensor) -> torch.Tensor:
        return torch.empty(0, device="cpu")


def accumulator(leaf: torch.Tensor) -> Any:
    """The node that updates `leaf.grad`. Torch's `get_gradient_edge` takes a view, which would gather a sharded one."""
    with torch.enable_grad():
        output = _Edge.apply(leaf)  # Up to torch 2.11, the node lives only as long as this does.
    return output.grad_fn.next_functions[0][0]


def will_accumulate(leaf: torch.Tensor) -> bool | None:
    """Whether the running backward updates `leaf.grad`; None if `torch.autograd.grad` asked for that gradient."""
    try:
        return torch._C._will_engine_execute_node(accumulator(leaf))  # type: ignore[attr-defined]
    except RuntimeError:
        return None


def wrapper_tensor(cls: type, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a tensor subclass that has a shape and no storage."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def set_innermost_step_hooks(optimizer: torch.optim.Optimizer, before: Any, after: Any) -> None:
    """Have `before` run after all other pre-hooks of `step`, and `after` before all other post-hooks."""
    pre_hooks: Any = optimizer._optimizer_step_pre_hooks
    post_hooks: Any = optimizer._optimizer_step_post_hooks
    pre_hooks["autopar"], post_hooks["autopar"] = before, after
    pre_hooks.move_to_end("autopar")
    post_hooks.move_to_end("autopar", last=False)


def step_without_hooks(optimizer: torch.optim.Optimizer, frame: Any, args: Any, kwargs: Any) -> None:
    """Call the `step` whose pre-hooks `frame` is running. A parent class's `step` runs no hooks either."""
    hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = OrderedDict(), OrderedDict()
    try:
        frame.f_locals["func"](*args, **kwargs)
    finally:
        optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = hooks


def written_arguments(func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    names = (each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write)
    return pytree.tree_leaves([given[name] for name in names])


def edit_count(tensor: torch.Tensor | None) -> int:
    """Grows with each in-place op."""
    return 0 if tensor is None else tensor._version


def gradient_hooks(tensor: torch.Tensor) -> int:
    return len(tensor._backward_hooks or ()) + len(tensor._post_accumulate_grad_hooks or ())
