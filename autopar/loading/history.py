"""What has been written to each meta storage that stands for a real one."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from autopar.errors import AutoparError
from autopar.loading.recipe import Recipe, Step, View
from autopar.loading.twister import skip_draw
from autopar.torch_private import pytree, without_dispatch_modes

_SERIALS = itertools.count()
_OVERWRITING = {"normal_", "uniform_", "fill_", "zero_", "copy_", "random_", "bernoulli_"}
_BLANK = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_SHAPE_ONLY = {"zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "new_zeros", "new_ones", "new_full"}
_DRAWS = dict.fromkeys(("normal_", "randn", "randn_like"), "normal_")
_DRAWS |= dict.fromkeys(("uniform_", "rand", "rand_like"), "uniform_")
_WORTH_SKIPPING_ELEMENTS = 2**20
_WORTH_KEEPING_BYTES = 2**16


@dataclass(frozen=True, eq=False, slots=True)
class _Write:
    step: Step
    after: list["_Write | None"]
    """The writes whose results the step reads. None stands for memory that nothing has set."""
    serial: int = field(default_factory=_SERIALS.__next__)


@dataclass(eq=False)
class History:
    latest: _Write | None = None
    is_compiled: bool = False
    serial: int = field(default_factory=_SERIALS.__next__)


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    return torch.Tensor.untyped_storage(tensor)


def history_of(tensor: torch.Tensor) -> History:
    """It is kept on the storage, so views, `.data` and assignments to `.data` share it as they share memory."""
    attributes = vars(storage_of(tensor))
    if "history" not in attributes:
        attributes["history"] = History()
    return attributes["history"]


def view_of(tensor: torch.Tensor) -> View:
    layout = (tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.is_conj())
    return View(history_of(tensor).serial, storage_of(tensor).nbytes(), tensor.dtype, *layout)


def recipe_of(tensor: torch.Tensor) -> Recipe:
    return _recipe(history_of(tensor).latest, view_of(tensor))


def _recipe(latest: _Write | None, view: View) -> Recipe:
    found, pending = set(), [latest]
    while pending:
        if (write := pending.pop()) not in found:
            found.add(write)
            pending += write.after if write else ()
    writes = sorted(filter(None, found), key=lambda write: write.serial)
    return Recipe(tuple(write.step for write in writes), view, reads_blank=None in found)


def bytes_of(tensor: torch.Tensor) -> View:
    """The whole storage."""
    view = view_of(tensor)
    return replace(view, dtype=torch.uint8, shape=(view.storage_bytes,), stride=(1,), offset=0, is_conj=False)


def read(tensor: torch.Tensor) -> torch.Tensor:
    """The present value. A small one is kept, so that a loop which reads as it goes does not replay all its past."""
    history, recipe = history_of(tensor), recipe_of(tensor)
    value = recipe.value()
    if len(recipe.steps) > 1 and recipe.view.storage_bytes <= _WORTH_KEEPING_BYTES and not recipe.reads_blank:
        with without_dispatch_modes():
            content = bytes_of(tensor).of(value.untyped_storage()).clone()
        step = Step("aten.copy_.default", ((bytes_of(tensor), content), {}), (None,), torch.float32, None)
        history.latest = _Write(step, [])
    return value


def record(func: Any, arguments: Any, reals: dict[int, torch.Tensor], written: list[torch.Tensor], out: Any) -> None:
    """Note an op that has run on meta tensors. `reals` gives, by id, those among them that stand for constants."""
    name = func.overloadpacket.__name__
    given = [each for each in pytree.tree_leaves(arguments) if torch.is_tensor(each) and id(each) not in reals]
    known = {history_of(each) for each in given}
    made = [
        each if torch.is_tensor(each) and history_of(each) not in known else None for each in pytree.tree_leaves(out)
    ]
    changed = written + [each for each in made if each is not None]
    if name in _BLANK or not changed:
        return
    if any(history_of(each).is_compiled for each in written):
        raise AutoparError(
            "This tensor was taken from a deferred model before compile, and an edit of it would not reach the "
            "compiled one. Edit the compiled model's parameter."
        )
    replaces_all = name in _OVERWRITING and bool(written) and _fills_its_storage(written[0])
    reads = [] if name in _SHAPE_ONLY else given[1:] if replaces_all else given

    def as_data(argument: Any) -> Any:
        if isinstance(argument, torch.Tensor):
            return reals[id(argument)].detach().to("cpu", copy=True) if id(argument) in reals else view_of(argument)
        if isinstance(argument, torch.device):
            return torch.device("cpu")
        return None if isinstance(argument, torch.Generator) else argument

    generator = _generator(arguments) if torch.Tag.nondeterministic_seeded in func.tags else None
    step = Step(
        str(func),
        pytree.tree_map(as_data, arguments),
        tuple(None if each is None else view_of(each) for each in made),
        torch.get_default_dtype(),
        None if generator is None else generator.get_state().numpy().tobytes(),
        torch.is_grad_enabled(),
    )
    write = _Write(step, [history_of(each).latest for each in reads])
    if generator and not _skipped(generator, name, changed[0]):
        generator.set_state(_recipe(write, view_of(changed[0])).generator_state())
    for each in changed:
        history_of(each).latest = write


def _fills_its_storage(tensor: torch.Tensor) -> bool:
    order = sorted(range(tensor.ndim), key=lambda dim: -tensor.stride()[dim])
    return tensor.nbytes == storage_of(tensor).nbytes() and tensor.permute(order).is_contiguous()


def _generator(arguments: Any) -> torch.Generator:
    given = (each for each in pytree.tree_leaves(arguments) if isinstance(each, torch.Generator))
    generator = next(given, torch.default_generator)
    if generator.device.type != "cpu":
        raise AutoparError(f"deferred() computes on the CPU, not with a {generator.device} generator. Use a CPU one.")
    return generator


def _skipped(generator: torch.Generator, name: str, drawn: torch.Tensor) -> bool:
    numel = drawn.numel()
    if name not in _DRAWS or numel < _WORTH_SKIPPING_ELEMENTS or not drawn.is_contiguous():
        return False
    return skip_draw(generator, _DRAWS[name], drawn.dtype, numel)
