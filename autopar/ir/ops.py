"""The ops that a program has besides ATen's. They are abstract: the runtime lowers each when it emits a graph.

Each that talks to other ranks names its mesh axis in the keyword `axis`.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch import fx

from autopar.ir.facts import TensorType, as_counted, facts
from autopar.ir.mesh import Axis
from autopar.torch_private import declared_arguments

_ABSTRACT: set[Callable[..., Any]] = set()
EFFECTS: set[Callable[..., Any]] = set()
"""The abstract ops that run although nothing reads them."""
_VIEWS: set[Callable[..., Any]] = {operator.getitem, torch.ops.aten._unsafe_view.default}


def _op(name: str, doc: str, *traits: set[Callable[..., Any]]) -> Callable[..., Any]:
    def abstract(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{name} only runs in an emitted graph")

    abstract.__name__ = abstract.__qualname__ = name
    abstract.__doc__ = doc
    for members in (_ABSTRACT, *traits):
        members.add(abstract)
    return abstract


result = _op("result", "(value, index): hand a value to the caller.", EFFECTS)
split_result = _op(
    "split_result", "(part, shape, split, index): the same, gathered only if the caller reads it.", EFFECTS
)
lazy_result = _op(
    "lazy_result", "(left, right, bias, shape, dtype, index): the same for a product, made if read.", EFFECTS
)
write_back = _op("write_back", "(tensor, value): the model's in-place update of a buffer or an input.", EFFECTS)
input_gradient = _op(
    "input_gradient", "(value, tensor index): the gradient of a tensor that is not a parameter.", EFFECTS
)
gradient = _op("gradient", "(value, parameter): this rank's gradient, before it is given a bucket.", EFFECTS)
show_gradient = _op(
    "show_gradient", "(value, index): pass a result's whole gradient through the user's hooks.", EFFECTS
)

send = _op("send", "(value, name): hand a value to the next pipeline stage, or in backward to the one before.", EFFECTS)
receive = _op("receive", "(name): what the neighbouring stage has sent under that name.", EFFECTS)
sum_over_stages = _op(
    "sum_over_stages", "(parameter): add up the gradient of a weight that several stages hold.", EFFECTS
)

stored_weights = _op("stored_weights", "(bucket): what this rank stores of a weight bucket, flat.")
weight = _op("weight", "(flat, bucket, parameter): a parameter as a view of its gathered bucket.", _VIEWS)
keep_weights = _op("keep_weights", "(flat, bucket): make exchanged weights the parameters' values.", EFFECTS)
open_bucket = _op("open_bucket", "(bucket): a flat gradient buffer that holds what has accumulated so far.")
write_gradient = _op(
    "write_gradient", "(flat, value, parameter): add this rank's share of the mean to its slot.", EFFECTS
)
write_product = _op(
    "write_product",
    "(flat, left, right, flip, parameter): the same for `left @ right`, in place; grouped with `offsets`.",
    EFFECTS,
)
adopt_gradient = _op(
    "adopt_gradient", "(value, bucket, parameter): open a bucket of one gradient in its own storage.", EFFECTS
)
keep_gradients = _op("keep_gradients", "(share, bucket): make reduced gradients the parameters' `.grad`.", EFFECTS)
defer_gradients = _op("defer_gradients", "(flat, bucket): keep unreduced gradients for a later backward.", EFFECTS)

start_fetch = _op("start_fetch", "(chunk): start bringing an offloaded chunk's weights to the device, flat.")
start_fetch_input = _op("start_fetch_input", "(evicted, tier): the same for a saved block input.")
fetched = _op("fetched", "(start): the fetch's result.", _VIEWS)
chunk_weight = _op("chunk_weight", "(flat, start, stop, shape, parameter): a parameter as a view of its chunk.", _VIEWS)
evict = _op("evict", "(fetched, tier): give up a fetched tensor, which is unchanged.", EFFECTS)
evict_input = _op("evict_input", "(value, tier): move a block input to the store until backward.")
evict_gradients = _op("evict_gradients", "(share, bucket): `keep_gradients` into the store.", EFFECTS)
fetch_weights = _op("fetch_weights", "(bucket): an offloaded weight bucket on the device, to be exchanged.")
evict_weights = _op("evict_weights", "(flat, bucket): `keep_weights` into the store.", EFFECTS)

start_gather = _op("start_gather", "(stored, bucket): start sending a weight bucket from its owners to all.", EFFECTS)
start_reduce = _op("start_reduce", "(flat, bucket): start summing a gradient bucket onto its owners.", EFFECTS)
start_replica_sum = _op(
    "start_replica_sum", "(share, bucket): start summing owned gradients over the replicas.", EFFECTS
)
start_all_reduce = _op("start_all_reduce", "(terms): start completing a partial sum over the tensor-parallel ranks.")
start_all_gather = _op("start_all_gather", "(part, shape, split): start making a split tensor whole.")
start_reduce_scatter = _op(
    "start_reduce_scatter", "(terms, split): start completing this rank's part of a partial sum."
)
start_resplit = _op("start_resplit", "(part, shape, split, other): start splitting along another dimension instead.")
start_all_to_all = _op(
    "start_all_to_all", "(rows, counts, dim, length, is_return): start sending rows to their experts, or back.", EFFECTS
)
route = _op("route", "(offsets, module): from all ranks' offsets, how rows travel to the experts.", EFFECTS)
pause = _op("pause", "(): what follows in backward may run later.", EFFECTS)
wait = _op("wait", "(start): the collective's result. It is the start's argument unless the start has a value.")

BUCKET_STARTS = frozenset({start_gather, start_reduce, start_replica_sum})
"""These serve other data-parallel ranks too, so they run even if this rank's trace has no use for them."""
STARTS = BUCKET_STARTS | {start_all_reduce, start_all_gather, start_reduce_scatter, start_resplit, start_all_to_all}
RESULTS = (result, split_result, lazy_result)
WRITES = (gradient, write_gradient, write_product, adopt_gradient)
KEEPS = (keep_gradients, evict_gradients)
RESHAPES = frozenset({"view", "_unsafe_view", "reshape", "_reshape_alias", "squeeze", "unsqueeze"})
REARRANGEMENTS = RESHAPES | {"t", "transpose", "permute", "expand"}
"""The views that show every element of their operand."""
NLL_LOSSES = ("nll_loss_forward", "nll_loss2d_forward")
NLL_LOSS_BACKWARDS = ("nll_loss_backward", "nll_loss2d_backward")
_FILLS = {"empty", "empty_strided", "zeros", "ones", "full", "scalar_tensor", "rand", "randn", "randint"}
MEAN, SUM = 1, 2
"""The `reduction` argument of ATen's losses."""
_DATA_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
STRICT_VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
_ASSERTIONS = {torch.ops.aten._assert_async, torch.ops.aten._linalg_check_errors}


def is_abstract(node: fx.Node) -> bool:
    return node.target in _ABSTRACT


def axis_of(node: fx.Node) -> Axis:
    return node.kwargs["axis"]  # type: ignore[return-value]


def is_reshape(node: fx.Node) -> bool:
    return name_of(node) in RESHAPES


def is_fill(node: fx.Node) -> bool:
    """Whether it reads no tensor's values, and treats all positions alike."""
    return name_of(node).removeprefix("new_").removesuffix("_like") in _FILLS


def is_random(node: fx.Node) -> bool:
    """Whether the node draws from a generator."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    return argument(node, "dropout_p", 1.0) != 0 and argument(node, "train", True) is not False


def has_effect(node: fx.Node) -> bool:
    """Whether the node must run although nothing reads it."""
    if node.target is wait:
        return has_effect(operand(node))
    if node.target in EFFECTS or getattr(node.target, "overloadpacket", None) in _ASSERTIONS:
        return True
    # An unused draw still advances the generator as it would in eager, but its repetition in backward does not.
    return (is_random(node) and facts(node).phase == "forward") or bool(defined_sizes(node))


def defined_sizes(node: fx.Node) -> list[tuple[sympy.Symbol, tuple[int, ...]]]:
    """The data-dependent symbols that running the node reveals, each with its place: output (if several), dimension."""
    if node.target is torch.ops.aten.slice.Tensor and any(map(depends_on_data, node.args)):
        # A bound such as `lengths.max().item()` may be negative or past the end, so the length is a size of its own.
        length = facts(node).value.shape[dim := literal(node, 1)]
        return [(length, (dim,))] if depends_on_data(length) and length.is_Symbol and length not in node.args else []
    return revealed_sizes(facts(node).value) if reveals_sizes(node.target) else []


def reveals_sizes(target: Any) -> bool:
    return target is route or not _DATA_DEPENDENT.isdisjoint(getattr(target, "tags", ()))


def revealed_sizes(result: Any) -> list[tuple[sympy.Symbol, tuple[int, ...]]]:
    def walk(value: Any, path: tuple[int, ...]) -> Iterator[tuple[sympy.Symbol, tuple[int, ...]]]:
        if isinstance(value, tuple | TensorType):
            for index, each in enumerate(value if isinstance(value, tuple) else value.shape):
                yield from walk(each, (*path, index))
        elif isinstance(value, sympy.Basic):
            yield from ((each, path) for each in as_counted(value).free_symbols if depends_on_data(each))

    return list(walk(result, ()))


def depends_on_data(size: Any) -> bool:
    return isinstance(size, sympy.Basic) and any(each.name.startswith(("u", "zuf")) for each in size.free_symbols)


def for_any_strides(target: Any) -> Any:
    """Real kernels may give other strides than fake ones, and in a functional graph a copy is as good as a view."""
    return torch.ops.aten.reshape.default if target in STRICT_VIEWS else target


def is_view(node: fx.Node) -> bool:
    """Whether the node's value lives in the storage of its first argument."""
    return node.target in _VIEWS or getattr(node.target, "is_view", False)


def is_alias(node: fx.Node) -> bool:
    """A view, but not the unpacking of an op's several outputs."""
    return is_view(node) and (node.target is not operator.getitem or is_view(operand(node)))


def is_plain_sum(node: fx.Node) -> bool:
    """An addition that scales, broadcasts and casts none of its tensors."""
    same_type = all(facts(each).value == facts(node).value for each in node.all_input_nodes)
    return node.target is torch.ops.aten.add.Tensor and not node.kwargs and same_type


def operand(node: fx.Node, position: int = 0) -> fx.Node:
    """An argument that is known to be a node."""
    value = node.args[position]
    assert isinstance(value, fx.Node)
    return value


def literal(node: fx.Node, position: int = -1) -> Any:
    """An argument that is known not to be a node: by default the last, which names a bucket or an index."""
    return node.args[position]


def view_base(node: fx.Node) -> fx.Node:
    while is_view(node):
        node = operand(node)
    return node


def part_of_chunk(node: fx.Node) -> range | None:
    """The elements of a fetched chunk that a view lies in. None for a whole chunk, and for any other tensor."""
    while is_view(node):
        source = operand(node)
        if source.target is fetched and operand(source).target is start_fetch:
            bounds = node.args[1:3] if node.target is chunk_weight else node.args[2:4]
            return range(*bounds)  # type: ignore[arg-type]
        node = source
    return None


def storage_of(node: fx.Node) -> fx.Node:
    """Like `view_base`, but one of an op's several results is a tensor of its own."""
    while is_alias(node):
        node = operand(node)
    return node


def argument(node: fx.Node, name: str, absent: Any = None) -> Any:
    """An ATen node's argument by its name in the schema, or `absent` if the op has none of that name."""
    if (declared := declared_arguments(node.target).get(name)) is None:
        return absent
    position, default = declared
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def name_of(node: fx.Node) -> str:
    """The op without its namespace and overload: `mm`, `start_reduce`."""
    return "placeholder" if node.op == "placeholder" else node.target.__name__.partition(".")[0]  # type: ignore[union-attr]
