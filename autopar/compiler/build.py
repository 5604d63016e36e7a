"""What `compile` does: check everything on every rank, agree, and only then take over the model's tensors."""

import inspect
import itertools
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from autopar.capture.call import Call, describe_call, split_example
from autopar.capture.trace import describe_parameters, trace
from autopar.capture.traced import Trace
from autopar.compiler.agreement import Agreement
from autopar.compiler.engine import Engine
from autopar.compiler.stores import reserved_stores
from autopar.compiler.tensor_attributes import copy_from_first_rank, tensor_attributes
from autopar.compiler.traces import Entry, Traces, trace_first_piece
from autopar.cost_models.hardware import Cluster, has_preset, this_host
from autopar.errors import AutoparError, CaptureError, OutOfStepError, StrategyError
from autopar.ir.mesh import USER_AXES
from autopar.ir.program import Program
from autopar.loading.deferred import DeferredTensor, compute_all_but_parameters, has_no_memory, refuse_inside_deferred
from autopar.loading.export import serve_exports
from autopar.loading.materialise import Source
from autopar.loading.slots import slots_of
from autopar.passes.order import PASSES, until_settled
from autopar.passes.user_pass.definition import Pass, check_passes, describe_pass
from autopar.planner.budget import refusal
from autopar.planner.degrees import mesh_of, with_degrees
from autopar.planner.estimator import Estimator
from autopar.planner.resolution import Resolution
from autopar.planner.resolve import resolve
from autopar.planner.skeleton import skeleton
from autopar.planner.workload import GivenTrace, fp32_masters, trace_shortened
from autopar.runtime.comm.joining import META, announce, count_local_ranks, joined_world
from autopar.runtime.comm.world import World
from autopar.runtime.execute.session import Session
from autopar.runtime.heap import collector_paused
from autopar.runtime.offload.store import Store
from autopar.runtime.optimizer.hooks import is_compiled, watch_optimizers
from autopar.runtime.state.gradients import Gradients
from autopar.runtime.state.module_state_dict import watch_state_dicts
from autopar.runtime.state.weights import Weights
from autopar.strategy import (
    Strategy,
    as_strategy,
    check_overrides,
    compute_dtype,
    graph_needed_by,
    offload_tiers,
    timetable,
)

_SERIALS = itertools.count(1)


def build_engine(
    model: nn.Module,
    strategy: Any,
    weights: str | os.PathLike[str] | None,
    example_inputs: Any,
    cluster: Cluster | str | os.PathLike[str] | None,
    device: torch.device | str | int | None,
    mesh: DeviceMesh | None,
    dump_dir: str | os.PathLike[str] | None,
    passes: Sequence[Pass],
    timeout: float,
) -> Engine:
    refuse_inside_deferred()
    given = cache(lambda: as_strategy(strategy))
    world = joined_world(device, mesh, timeout, lambda: _home(model, given()))
    with world.all_or_none("compiling"):
        wanted = with_degrees(_on_mesh(given(), mesh), world.size)
        compute_all_but_parameters()
        _check_model(model)
        check_passes(passes, [each.name for each in PASSES])
        check_overrides(wanted, model)
        if dump_dir is not None and world.rank == 0:
            _make_folder(Path(dump_dir))
        attributes = tensor_attributes(model)
        described = _description(model, wanted, attributes) | {"weights": "not given" if weights is None else "given"}
        _require_same(described | {f"passes[{i}]": describe_pass(each) for i, each in enumerate(passes)}, world)
        hardware = _hardware(wanted, cluster, world)
        source = Source(model, weights, world)
        with source.buffers_in_place(), fp32_masters(model, wanted.precision is not None), torch.enable_grad():
            with collector_paused():
                traced, workload = _trace_example(model, example_inputs, wanted, world)
                agreement = Agreement(_decide(wanted, workload, hardware, world, passes), world)
                trainable = tuple(parameter.requires_grad for parameter in model.parameters())
                fitted = agreement.fit(lambda: traced.program, True, trainable, False) if traced else []
            agreement.resolution = replace(agreement.resolution, memo=None)
            placed = _placement(model, agreement.resolution, world)
            stores = reserved_stores(agreement.resolution, world, placed, [each.program for each in fitted])
            world.roll_call("about to take over the model")
        session = _take_over(model, attributes, placed, world, stores, source)
        engine = Engine(model, agreement, session, None if dump_dir is None else Path(dump_dir))
        if traced and fitted:
            engine.add(
                engine.traces.keep(traced, Entry((True, model.training), "compile has example inputs", calls=0)), fitted
            )
        return engine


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
    strategy: Strategy, workload: GivenTrace, hardware: Cluster, world: World, passes: Sequence[Pass]
) -> Resolution:
    """Rank 0 resolves the strategy for all, since example inputs may differ between ranks."""
    program, memo = workload.program, dict[Hashable, Any]()

    def decide() -> tuple[int, Resolution]:
        resolution = resolve(strategy, Estimator(workload, hardware, memo), passes)
        return next(_SERIALS), replace(resolution, user_passes=(), memo=None)

    world.salt, resolution = world.from_first("compiling", decide, not program.is_traced)
    if resolution.mesh != world.mesh:
        world.arrange(resolution.mesh)

    def own_programs(candidate: Resolution) -> list[Program]:
        turns = range(timetable(strategy).virtual_stages if program.is_traced else 1)
        return [
            candidate.run_passes(replace(program, virtual_stage=turn), world.peers("team")[0])[-1].program
            for turn in turns
        ]

    def lowest(search: Callable[[], int]) -> int:
        return -world.maximum("choosing what to offload", lambda: -search())

    return replace(replace(resolution, memo=memo).with_residency(own_programs, lowest), user_passes=passes)


def _placement(model: nn.Module, resolution: Resolution, world: World) -> Program:
    """Where this rank's parameters go. Refuses if the model's state alone is over the budget on some rank."""
    placing = replace(resolution, order=until_settled(resolution.order, "model"))
    placed = placing.run_passes(skeleton(describe_parameters(model)), world.rank)[-1].program
    costs = resolution.costs(placed)
    own_bytes = costs.state(placed).total_bytes + costs.paged_optimizer_bytes(placed)
    needed_bytes = world.maximum("checking its memory budget", lambda: own_bytes)
    if resolution.strategy.memory_budget is not None and needed_bytes > resolution.budget_bytes:
        raise refusal(resolution.strategy, placed, resolution.budget_bytes, needed_bytes)
    return placed


def _on_mesh(strategy: Strategy, mesh: DeviceMesh | None) -> Strategy:
    if mesh is None or (mesh.ndim == 1 and mesh.mesh_dim_names not in (("tp",), ("cp",), ("pp",))):
        return strategy
    given = mesh.mesh_dim_names or ("pp", "dp", "tp")[-mesh.ndim :]
    names = [name if name in USER_AXES else "dp" for name in given]
    degrees: dict[str, Any] = {name: size for name, size in zip(names, mesh.shape, strict=True) if name != "dp"}
    if (
        names != [name for name in USER_AXES if name in names]
        or any(getattr(strategy, name) not in (1, degrees.get(name)) for name in ("pp", "tp"))
        or strategy.cp not in (1, degrees.get("cp", strategy.cp))
    ):
        raise StrategyError(
            f"The dimensions of {mesh} must be named 'pp', 'dp', 'cp' and 'tp', in that order, and have the strategy's "
            "sizes. Leave out those that you do not use."
        )
    return replace(strategy, **degrees)


def _check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise AutoparError(f"compile takes an nn.Module, not a {type(model).__name__}.")
    if hasattr(model, "_engine") or any(map(is_compiled, model.parameters())):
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


def _trace_example(
    model: nn.Module, example_inputs: Any, strategy: Strategy, world: World
) -> tuple[Trace | None, GivenTrace]:
    if example_inputs is None or strategy.capture == "eager":
        if strategy.tp > 1:
            raise StrategyError(
                f"tp={strategy.tp} finds the weights' splits in the graph. Pass example_inputs to compile."
            )
        for name in (each for each in ("cp", "ep") if getattr(strategy, each) > 1):
            what = "the sequence" if name == "cp" else "the experts"
            raise StrategyError(
                f"{name}={getattr(strategy, name)} finds {what} in the graph. Pass example_inputs to compile."
            )
        if strategy.pp > 1:
            raise StrategyError(f"pp={strategy.pp} cuts the graph into stages. Pass example_inputs to compile.")
        if strategy.partition == "use":
            raise StrategyError("partition='use' orders parameters by the graph. Pass example_inputs to compile.")
        return None, GivenTrace(skeleton(describe_parameters(model)))

    def describe(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return describe_call(model, args, kwargs)

    def shorter() -> tuple[Trace, Call]:
        call = describe(*arguments)
        return trace(call, world.device, autocast=compute_dtype(strategy)), call

    given = split_example(example_inputs)
    try:
        traced, arguments = trace_first_piece(given, strategy.micro_batches, describe, Traces(strategy, world))
    except CaptureError:
        if graph_needed_by(strategy) or not _accepts(model, *given):
            raise
        return None, GivenTrace(skeleton(describe_parameters(model)))
    return traced, GivenTrace(traced.program, cache(lambda: trace_shortened(model, shorter)))


def _accepts(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:
        pass  # A TorchScript method has no signature.
    return True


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
    serve_exports(model, world)
    source.close()
    return session
