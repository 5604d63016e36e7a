"""Every private name of torch that autopar imports, so that a new torch release has one file to break."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._dynamo import maybe_mark_dynamic as mark_dynamic
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.source import ConstantSource
from torch._functorch import config as functorch_config
from torch._inductor import compile as compile_with_inductor
from torch._prims_common import suggest_memory_format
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
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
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
without_dispatch_modes = _disable_current_modes
no_torch_function: Any = torch._C._disabled_torch_function_impl
guards_are_suppressed = ShapeEnv._suppress_guards_tls
grouped_mm = torch._grouped_mm
is_profiling = torch._C._autograd._profiler_enabled
MODULE_ENTRY = torch.nn.Module._wrapped_call_impl.__code__
is_plain_backward = torch.autograd._is_checkpoint_valid
"""Whether the running backward adds to `.grad` of all that it reaches."""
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
    def floor_to_int(x: Any, dtype: torch.dtype) -> Any:
        return _apply(math.floor, x)

    @staticmethod
    def ceil_to_int(x: Any, dtype: torch.dtype) -> Any:
        return _apply(math.ceil, x)

    @staticmethod
    def round_decimal(a: Any, b: int) -> Any:
        return _apply(round, a, b)

    @staticmethod
    def int_truediv(a: Any, b: Any) -> Any:
        return a / b


def _apply(function: Callable[..., Any], value: Any, *more: int) -> Any:
    if isinstance(value, torch.fx.Proxy):
        return value.tracer.create_proxy("call_function", function, (value, *more), {})
    return function(value, *more)


def fake_mode(shape_env: ShapeEnv) -> FakeTensorMode:
    """Its tensors refuse `data_ptr()`. By default they give 0, and a trace would leave out the kernel that takes it."""
    with functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        return FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)


@contextmanager
def tracing(mode: FakeTensorMode, is_compiling: Any = True) -> Iterator[None]:
    """Run on fake tensors, with dropout and batch norm as functional ops and libraries on their traceable paths."""
    # oneDNN's LSTM keeps what its backward needs only while autograd records, and graphs run without autograd.
    onednn = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        with (
            _compiling(is_compiling),
            mode,
            enable_python_dispatcher(),
            torch.autograd.set_multithreading_enabled(False),
        ):
            yield
    finally:
        torch._C._set_mkldnn_enabled(onednn)


@contextmanager
def _compiling(answer: Any) -> Iterator[None]:
    """`torch.compiler.is_compiling()` returns this very object. Newer torch keeps its flag per thread."""
    compiler: Any = torch.compiler
    if hasattr(compiler, "_is_compiling_flag"):
        with patch.object(compiler, "_is_compiling_flag", answer):
            yield
        return
    is_set = compiler._IS_KEY_IN_TLS

    def flag(key: str) -> Any:
        return answer if key == compiler._IS_COMPILING and is_set(key) else is_set(key)

    with compiler._compile_session_context(), patch.object(compiler, "_IS_KEY_IN_TLS", flag):
        yield


@contextmanager
def without_cudnn() -> Iterator[None]:
    enabled = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(enabled)


@contextmanager
def outside_tracing() -> Iterator[None]:
    """Compute with real tensors in the middle of a trace."""
    with _disable_current_modes(), no_python_dispatcher(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


@contextmanager
def outside_recording(mode: FakeTensorMode) -> Iterator[None]:
    """Make fake tensors in the middle of a trace, which no other mode sees."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), mode:
        yield


def is_being_traced() -> bool:
    return type(torch.compiler.is_compiling()) is not bool


class AskingShapeEnv(ShapeEnv):
    """Where torch would refuse to decide what depends on data, `ask(expression, type)` may. None leaves it refused."""

    ask: Callable[[Any, type], Any] | None = None

    def evaluate_sym_node(self, sym_node: SymNode, *args: Any, **options: Any) -> Any:
        if self.ask and options.get("fallback_value") is None and not sym_node.has_hint():
            is_open = self._maybe_evaluate_static(sym_node.expr) is None
            if is_open and (answer := self.ask(sym_node.expr, sym_node.pytype)) is not None:
                return sympy.sympify(answer)
        return super().evaluate_sym_node(sym_node, *args, **options)


def new_size(shape_env: ShapeEnv, name: str, hint: int) -> torch.SymInt:
    source = ConstantSource(name)
    symbol = shape_env.create_symbol(hint, source, DimDynamic.DYNAMIC)
    size = shape_env.create_symintnode(symbol, hint=hint, source=source)
    assert isinstance(size, torch.SymInt)
    return size


def fake_maker(mode: FakeTensorMode, like: FakeTensor) -> Callable[[torch.Tensor | None], FakeTensor]:
    """Makes fakes with the sizes and strides that `like` has now, over a given tensor's storage or over a new one.

    Torch would work out each one's symbolic size and contiguity anew, which takes four times as long as a copy.
    """
    assert mode.shape_env
    nbytes, device = like.untyped_storage().nbytes(), like.fake_device
    with in_kernel_invocation_manager(mode), no_python_dispatcher(), mode.shape_env.suppress_guards():
        model = torch.empty(0, dtype=like.dtype, device="meta")
        model.set_(like.untyped_storage(), like.storage_offset(), like.shape, like.stride())

    def make(base: torch.Tensor | None) -> FakeTensor:
        with in_kernel_invocation_manager(mode), no_python_dispatcher():
            meta, source = model.data, torch.empty(nbytes, dtype=torch.uint8, device="meta") if base is None else base
            torch._functionalize_unsafe_set(meta, source)  # type: ignore[attr-defined]
        return FakeTensor(mode, meta, device)

    return make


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


def will_run(node: Any) -> bool | None:
    """Whether the running backward gets to an accumulator; None if `torch.autograd.grad` asked for its gradient."""
    try:
        return torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]
    except RuntimeError:
        return None


def will_accumulate(leaf: torch.Tensor) -> bool | None:
    return will_run(accumulator(leaf))


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def saving_hooks() -> tuple[Callable[[Any], Any], Callable[[Any], Any]] | None:
    """Those that `saved_tensors_hooks` has set."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)  # type: ignore[attr-defined]


def redirect_calls(module: torch.nn.Module, to: Callable[..., Any]) -> None:
    """As `Module.compile` does. Copies and pickles of the module go without."""
    if module._compiled_call_impl is None:
        module._compiled_call_impl = to


REDIRECTION = "_compiled_call_impl"
"""The attribute of a module that `redirect_calls` sets."""


def own_call(module: torch.nn.Module) -> Callable[..., Any]:
    """What calling the module does without `redirect_calls`."""
    return module._call_impl


def wrapper_tensor(cls: type, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a tensor subclass that has a shape and no storage."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def with_own_device(cls: type, meta: torch.Tensor, device: torch.device) -> Any:
    """An instance of a tensor subclass over a meta tensor's storage, which answers `prim.device` itself."""
    return torch.Tensor._make_subclass(cls, meta, False, dispatch_device=True, device_for_backend_keys=device)


def swap_contents(one: torch.Tensor, other: torch.Tensor) -> None:
    """Each Python object gets the other's tensor. Torch's `swap_tensors` refuses one that is weakly referenced."""
    torch._C._swap_tensor_impl(one, other)


def set_innermost_step_hooks(optimizer: torch.optim.Optimizer, before: Any, after: Any) -> None:
    """Have `before` run after all other pre-hooks of `step`, and `after` before all other post-hooks."""
    pre_hooks: Any = optimizer._optimizer_step_pre_hooks
    post_hooks: Any = optimizer._optimizer_step_post_hooks
    pre_hooks["autopar"], post_hooks["autopar"] = before, after
    pre_hooks.move_to_end("autopar")
    post_hooks.move_to_end("autopar", last=False)


def step_without_hooks(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """Call the class's own `step`, inside torch's wrapper. A parent class's `step` runs no hooks either."""
    hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = OrderedDict(), OrderedDict()
    try:
        type(optimizer).step.__wrapped__(*args, **kwargs)  # type: ignore[attr-defined]
    finally:
        optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = hooks


def append_call(graph: torch.fx.Graph, name: str, target: Any, args: Any, kwargs: Any) -> torch.fx.Node:
    """`graph.create_node` without its search of the arguments for torch's symbolic sizes, which is most of its time."""
    names, (stem, _, number) = graph._graph_namespace, name.rpartition("_")
    if number.isdigit() and name.isidentifier() and name not in names._used_names:
        names._used_names.add(name)  # A copy's name, which needs no parsing.
        names._base_count[stem] = int(number)
    else:
        name = names.create_name(name, None)
    node = torch.fx.Node(graph, name, "call_function", target, args, kwargs)
    names.associate_name_with_obj(name, node)
    graph._insert(node)
    graph._find_nodes_lookup_table.insert(node)
    graph._len += 1
    return node


@cache
def declared_arguments(op: Any) -> dict[str, tuple[int, Any]]:
    """By name, the position and the default of each argument in an op's schema."""
    return {each.name: (position, each.default_value) for position, each in enumerate(op._schema.arguments)}


def returns_something(op: Any) -> bool:
    return bool(op._schema.returns)


def base_of(view: torch.Tensor) -> torch.Tensor | None:
    return view._base


def own_modules(module: torch.nn.Module) -> dict[str, Any]:
    """The module's children, in the dict that it reads them from."""
    return module._modules


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def is_mutating(target: Any) -> bool:
    return isinstance(target, OpOverload) and target._schema.is_mutable


def argument_names(func: Any) -> list[str]:
    return list(declared_arguments(func))


def written_arguments(func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    if not is_mutating(func):
        return []
    given = dict(zip(argument_names(func), args, strict=False)) | kwargs
    names = (each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write)
    return [each for each in pytree.tree_leaves([given.get(name) for name in names]) if each is not None]


def default_store() -> Any:
    """The key-value store through which the job's ranks found each other."""
    return torch.distributed.distributed_c10d._get_default_store()


def memory_format_of(tensor: torch.Tensor) -> torch.memory_format:
    """Channels last, if the strides say so."""
    is_image = tensor.ndim in (4, 5) and tensor.layout is torch.strided
    return suggest_memory_format(tensor) if is_image else torch.contiguous_format


def edit_count(tensor: torch.Tensor | None) -> int:
    """Grows with each in-place op."""
    return 0 if tensor is None or tensor.is_inference() else tensor._version


def has_gradient_hooks(tensors: Iterable[torch.Tensor]) -> bool:
    with without_torch_function():
        return any(each._backward_hooks or each._post_accumulate_grad_hooks for each in tensors)


def gradient_hooks(tensor: torch.Tensor) -> int:
    return len(tensor._backward_hooks or ()) + len(tensor._post_accumulate_grad_hooks or ())


def post_accumulate_hooks(tensor: torch.Tensor) -> dict[int, Callable[[torch.Tensor], None]]:
    """In the dict that autograd reads them from."""
    return tensor._post_accumulate_grad_hooks or {}


def divert_hooks(tensor: torch.Tensor, instead: Callable[[Any], None]) -> dict[int, Callable[[Any], Any]]:
    """From now on `register_hook` only fills the dict that is returned, and autograd calls `instead`."""
    tensor.register_hook(instead)
    hooks = tensor._backward_hooks = OrderedDict()
    return hooks


def move_hooks(source: torch.Tensor, target: torch.Tensor) -> None:
    """The gradient hooks of one leaf become the other's, and their handles still remove them."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(source, name):
            setattr(target, name, hooks)


def allow_foreach(kind: type[torch.Tensor]) -> None:
    """Register a tensor subclass for the foreach ops of gradient clipping, as DTensor does."""
    torch.utils._foreach_utils._foreach_supported_types.append(kind)
