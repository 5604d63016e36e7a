"""`autopar.compile`: check everything on every rank, agree, and only then take over the model's tensors."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from autopar.agreement import Agreement, Fitted
from autopar.batch_cut import trace_first_piece
from autopar.capture.call import Call, describe_call, split_example
from autopar.capture.python_state import PythonState
from autopar.capture.trace import Trace, describe_parameters
from autopar.cost_models.hardware import Cluster, has_preset, this_host
from autopar.cost_models.model_state import model_state
from autopar.engine import Engine, refuse_parameter_hooks
from autopar.errors import AutoparError, OutOfStepError, StrategyError
from autopar.ir.mesh import Axis
from autopar.ir.program import Program
from autopar.loading.deferred import DeferredTensor, compute_all_but_parameters, has_no_memory, refuse_inside_deferred
from autopar.loading.materialise import Source
from autopar.loading.slots import slots_of
from autopar.parallel_module import ParallelModule
from autopar.passes.order import PASSES, Outcome
from autopar.passes.user_pass.definition import Pass, check_passes, describe_pass
from autopar.planner.budget import refusal
from autopar.planner.degrees import mesh_of, with_degrees
from autopar.planner.resolve import Resolution, resolve
from autopar.planner.skeleton import skeleton
from autopar.planner.workload import fp32_masters
from autopar.residency import reserved_stores, wants_residency, with_finest_chunks, with_resident_chunks
from autopar.runtime.executable import Session
from autopar.runtime.gradients import Gradients
from autopar.runtime.joining import DEFAULT_TIMEOUT_SECONDS, META, announce, count_local_ranks, joined_world
from autopar.runtime.module_state_dict import watch_state_dicts
from autopar.runtime.offload_store import Store
from autopar.runtime.optimizer_hooks import is_compiled, watch_optimizers
from autopar.runtime.weights import Weights
from autopar.runtime.world import World
from autopar.strategy import Planned, Strategy, as_strategy, check_overrides, offload_tiers
from autopar.tensor_attributes import copy_from_first_rank, tensor_attributes
from autopar.traces import Traces

_SERIALS = itertools.count(1)
_AXES: tuple[Axis, ...] = ("pp", "dp", "tp")


def compile(
    model: nn.Module,
    strategy: Strategy | Planned | dict[str, Any] | str | os.PathLike[str] = "auto",
    *,
    weights: str | os.PathLike[str] | None = None,
    example_inputs: Any = None,
    cluster: Cluster | str | os.PathLike[str] | None = None,
    device: torch.device | str | int | None = None,
    mesh: DeviceMesh | None = None,
    dump_dir: str | os.PathLike[str] | None = None,
    passes: Sequence[Pass] = (),
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
) -> ParallelModule:
    """Compile `model` for training on all ranks. Every rank calls this, and makes its optimizer afterwards.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keywords; without it the trace waits for the first
    call. `cluster` is the hardware that decisions are priced on, by default this job's. `mesh` picks the ranks, by
    default all. `timeout` is how many seconds a rank waits for the others. If this refuses, the model is untouched.
    `passes` are your own graph transformations. `weights` is a hub name, or a folder or file of safetensors, to load
    shard by shard. A model built in `deferred()` gets its values from there, or else from its constructors.
    `device` is where to train: by default the mesh's, the process group's or the model's, as docs/launching.md says.
    """
    refuse_inside_deferred()
    given = cache(lambda: as_strategy(strategy))
    world = joined_world(device, mesh, timeout, lambda: _home(model, given()))
    with world.all_or_none("compiling"):
        wanted = with_degrees(_on_mesh(given(), mesh), world.size)
        compute_all_but_parameters()
        _check_model(model)
        check_passes(passes, PASSES)
        check_overrides(wanted, model)
        if dump_dir is not None and world.rank == 0:
            _make_folder(Path(dump_dir))
        attributes = tensor_attributes(model)
        described = _description(model, wanted, attributes) | {"weights": "not given" if weights is None else "given"}
        _require_same(described | {f"passes[{i}]": describe_pass(each) for i, each in enumerate(passes)}, world)
        hardware = _hardware(wanted, cluster, world)
        source = Source(model, weights, world)
        with source.buffers_in_place(), fp32_masters(model, wanted.precision is not None), torch.enable_grad():
            traced = _trace_example(model, example_inputs, wanted, world)
            resolution = _decide(model, wanted, traced, hardware, world, tuple(passes))
            agreement, fitted, placed = _fit(model, resolution, traced, world, tuple(passes))
            stores = reserved_stores(agreement, placed, [each.program for each in fitted])
            world.roll_call("about to take over the model")
        session = _take_over(model, attributes, placed, world, stores, source)
        engine = Engine(model, agreement, session, None if dump_dir is None else Path(dump_dir))
        if traced and fitted:
            engine.add(engine.traces.keep(traced), fitted)
        return ParallelModule(engine, mesh or _device_mesh(world))


def _home(model: Any, strategy: Strategy) -> torch.device:
    """The model's GPU. Meta stands for a model whose place says nothing about where it is meant to train."""
    parameters = model.parameters() if isinstance(model, nn.Module) else ()
    devices = [META if has_no_memory(each) else each.device for each in parameters]
    elsewhere = META if META in devices or offload_tiers(strategy) else torch.device("cpu")
    return next((each for each in devices if each.type == "cuda"), elsewhere)


def _hardware(strategy: Strategy, cluster: Cluster | str | os.PathLike[str] | None, world: World) -> Cluster:
    """By default this job's, with the memory that is free on its fullest device once the communicators have theirs."""
    world.arrange(mesh_of(strategy))
    world.warm_up()
    world.local_ranks = local_ranks = count_local_ranks(world)
    found = this_host(world.device, world.size, local_ranks)
    is_estimated = cluster is None and world.device.type == "cuda" and not has_preset(world.device)
    announce(world, local_ranks, found.device.name, is_estimated)
    least_bytes = -world.maximum("reading its free memory", lambda: -found.device.memory_bytes)
    if cluster is not None:
        return Cluster.load(cluster)
    return replace(found, device=replace(found.device, memory_bytes=least_bytes))


def _decide(
    model: nn.Module, strategy: Strategy, traced: Trace | None, hardware: Cluster, world: World, passes: Sequence[Pass]
) -> Resolution:
    """Rank 0 resolves the strategy for all, since example inputs may differ between ranks."""

    def decide() -> tuple[int, Resolution]:
        program = traced.program if traced else skeleton(describe_parameters(model))
        return next(_SERIALS), resolve(strategy, program, hardware, passes)

    world.salt, resolution = world.from_first("compiling", decide, traced is None)
    if resolution.mesh != world.mesh:
        world.arrange(resolution.mesh)
    return resolution


def _fit(
    model: nn.Module, resolution: Resolution, traced: Trace | None, world: World, passes: Sequence[Pass]
) -> tuple[Agreement, list[Fitted], Program]:
    """Run the passes within the memory budget. Under offload that also settles which chunks stay on the device."""
    trainable = tuple(parameter.requires_grad for parameter in model.parameters())

    def fit(resolution: Resolution) -> tuple[Agreement, list[Fitted], Program]:
        with world.all_or_none("running the passes"):
            agreement = Agreement(resolution, world, passes)
            fitted = agreement.fit(lambda: traced.program, True, trainable, False) if traced else []
            return agreement, fitted, _placement(model, agreement)

    if not wants_residency(resolution):
        return fit(resolution)
    try:
        agreement, fitted, _ = fit(resolution)
    except StrategyError:
        agreement, fitted, _ = fit(with_finest_chunks(resolution))
    stages = [each.outcomes for each in fitted] or [_untraced(model, agreement)]
    return fit(with_resident_chunks(agreement, stages))


def _untraced(model: nn.Module, agreement: Agreement) -> list[Outcome]:
    resolution = agreement.resolution
    return resolution.run_passes(skeleton(describe_parameters(model)), agreement.world.rank, resolution.settled)


def _placement(model: nn.Module, agreement: Agreement) -> Program:
    """Where this rank's parameters go. Refuses if the model's state alone is over the budget on some rank."""
    resolution, world = agreement.resolution, agreement.world
    placed = _untraced(model, agreement)[-1].program
    costs = resolution.costs(placed)
    own_bytes = model_state(placed, costs.optimizer, world.index("shard")).total_bytes
    own_bytes += costs.paged_optimizer_bytes(placed)
    needed_bytes = world.maximum("checking its memory budget", lambda: own_bytes)
    if resolution.strategy.memory_budget is not None and needed_bytes > agreement.budget_bytes:
        raise refusal(resolution.strategy, placed, agreement.budget_bytes, needed_bytes)
    return placed


def _on_mesh(strategy: Strategy, mesh: DeviceMesh | None) -> Strategy:
    if mesh is None or (mesh.ndim == 1 and mesh.mesh_dim_names not in (("tp",), ("pp",))):
        return strategy
    given = mesh.mesh_dim_names or _AXES[-mesh.ndim :]
    names = [name if name in _AXES else "dp" for name in given]
    degrees: dict[str, Any] = {name: size for name, size in zip(names, mesh.shape, strict=True) if name != "dp"}
    if names != [name for name in _AXES if name in names] or any(
        getattr(strategy, name) not in (1, degrees.get(name)) for name in ("pp", "tp")
    ):
        raise StrategyError(
            f"The dimensions of {mesh} must be named 'pp', 'dp' and 'tp', in that order, and have the strategy's "
            "sizes. Leave out those that you do not use."
        )
    return replace(strategy, **degrees)


def _device_mesh(world: World) -> DeviceMesh | None:
    if not dist.is_initialized():
        return None
    axes = tuple(axis for axis in _AXES if world.mesh.size(axis) > 1)
    if len(axes) > 1:
        grid = torch.tensor(world.members).view([world.mesh.size(axis) for axis in axes])
        return DeviceMesh.from_group(list(map(world.group, axes)), world.device.type, grid, mesh_dim_names=axes)
    group = world.group(axes[0]) if axes else dist.group.WORLD
    return DeviceMesh.from_group(group, world.device.type, mesh_dim_names=axes or ("dp",))  # type: ignore[arg-type]


def _check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise AutoparError(f"compile takes an nn.Module, not a {type(model).__name__}.")
    if isinstance(model, ParallelModule) or any(map(is_compiled, model.parameters())):
        raise AutoparError(
            "This model, or one that shares its parameters, is already compiled. Compile it once, as a whole."
        )
    addresses: dict[object, str] = {}
    for name, parameter in model.named_parameters():
        if type(parameter.data) not in (torch.Tensor, DeferredTensor) or nn.parameter.is_lazy(parameter):
            raise AutoparError(
                f"{name} is a {type(parameter).__name__}. Compile a plain, initialised single-process model."
            )
        if parameter.device.type not in ("cpu", "cuda", "meta"):
            raise AutoparError(
                f"{name} is on the {parameter.device.type} device. Build the model on the CPU, a CUDA GPU or meta."
            )
        address = (
            (id(parameter.untyped_storage()), parameter.storage_offset()) if parameter.is_meta else parameter.data_ptr()
        )
        if parameter.numel() and (twin := addresses.setdefault(address, name)) != name:
            raise AutoparError(
                f"{name} and {twin} are two parameters over one storage. Tie them by assigning one to the other."
            )
    refuse_parameter_hooks(model)


def _description(model: nn.Module, strategy: Strategy, attributes: dict[str, torch.Tensor]) -> dict[str, str]:
    described = {f"the strategy's {each.name}": repr(getattr(strategy, each.name)) for each in fields(strategy)}
    for position, each in enumerate(describe_parameters(model)):
        described[f"parameter {each.name}"] = (
            f"{list(each.shape)} {each.dtype} requires_grad={each.trainable} (number {position})"
        )
    described |= {f"buffer {name}": f"{list(each.shape)} {each.dtype}" for name, each in model.named_buffers()}
    described |= {f"tensor {name}": f"{list(each.shape)} {each.dtype}" for name, each in attributes.items()}
    described |= {f"the device of {slot.name}": "meta" for slot in slots_of(model) if has_no_memory(slot.tensor)}
    return described | {f"module {name or '(the model)'}": type(each).__name__ for name, each in model.named_modules()}


def _require_same(described: dict[str, Any], world: World) -> None:
    activity = "checking its model and strategy"
    if world.is_same(activity, repr(sorted(described.items()))):
        return
    first = world.share(activity, described)

    def compare() -> None:
        for subject in first | described:
            if first.get(subject) != described.get(subject):
                raise OutOfStepError(
                    f"The ranks disagree about {subject}: {first.get(subject, 'absent')} on rank 0 but "
                    f"{described.get(subject, 'absent')} on rank {world.rank}. "
                    "Give every rank the same model, strategy and passes."
                )

    world.checked(activity, compare)


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise AutoparError(
            f"dump_dir={str(folder)!r} cannot be made ({error.strerror}). Give a writable folder."
        ) from error


def _trace_example(model: nn.Module, example_inputs: Any, strategy: Strategy, world: World) -> Trace | None:
    if example_inputs is None:
        if strategy.tp > 1:
            raise StrategyError(
                f"tp={strategy.tp} finds the weights' splits in the graph. Pass example_inputs to compile."
            )
        if strategy.pp > 1:
            raise StrategyError(f"pp={strategy.pp} cuts the graph into stages. Pass example_inputs to compile.")
        if strategy.partition == "use":
            raise StrategyError("partition='use' orders parameters by the graph. Pass example_inputs to compile.")
        return None

    def describe(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return describe_call(PythonState(model), list(model.parameters()), args, kwargs)

    traces = Traces(model, strategy, world)
    return trace_first_piece(split_example(example_inputs), strategy.micro_batches, describe, traces)


def _take_over(
    model: nn.Module,
    attributes: dict[str, torch.Tensor],
    placed: Program,
    world: World,
    stores: dict[str, Store],
    source: Source,
) -> Session:
    with torch.no_grad():
        for attribute in attributes.values():
            copy_from_first_rank(attribute, world)
    weights = Weights(model, describe_parameters(model), placed, world, stores, source.parts)
    with torch.no_grad():
        for buffer in model.buffers():
            buffer.data = buffer.to(world.device)
            world.broadcast(buffer)
    session = Session(Gradients(weights))
    watch_optimizers(session)
    watch_state_dicts(model)
    source.close()
    return session
