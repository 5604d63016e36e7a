"""`model.generate`: the model's own method, with its cache and its search, on weights that are not whole."""

import zlib
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from typing import Any

import torch

from autopar.capture.call import on_device
from autopar.capture.nesting import SCALARS
from autopar.compiler.engine import Engine
from autopar.errors import OutOfStepError
from autopar.ir.mesh import Axis
from autopar.runtime.comm.batch_check import checksums, require_same_batch
from autopar.runtime.comm.world import World
from autopar.runtime.eager.supply import Supply
from autopar.runtime.eager.weights import EagerWeights, served_parameters
from autopar.runtime.execute.draws import default_generators
from autopar.strategy import compute_dtype
from autopar.torch_private import pytree

_REPLICA: tuple[Axis, ...] = ("team", "pp")


def served(engine: Engine, generate: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(generate)
    def run(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = on_device((args, kwargs), engine.world.device)
        low = compute_dtype(engine.resolution.strategy)
        with torch.no_grad(), torch.autocast(engine.world.device.type, low) if low else nullcontext():
            if not served_parameters(engine.weights):
                return generate(*args, **kwargs)
            engine.session.refresh_working_copies()
            engine.weights.flush()
            assert engine.session.complete
            schedule = engine.session.complete.program.schedule
            assert schedule
            supply = Supply(engine.weights, schedule, schedule.forward, "in generate")
            try:
                shared = {name: each for name, each in kwargs.items() if name != "streamer"}
                _require_same(engine.world, (args, shared, getattr(engine.model, "generation_config", None)))
                _share_randomness(engine.world)
                with EagerWeights(supply, is_decoding=True).serving():
                    output = generate(*args, **kwargs)
            except OutOfStepError:
                raise
            except Exception:
                supply.close()
                raise
            supply.close()
            # A logits processor or a time limit may differ in ways that the arguments do not show.
            _require_same(engine.world, getattr(output, "sequences", output))
            return output

    return run


def _require_same(world: World, values: Any) -> None:
    """The ranks of a replica compute each token together."""
    for axis in (each for each in _REPLICA if world.mesh.size(each) > 1):
        leaves = pytree.tree_leaves(values)
        leaves += pytree.tree_leaves([each.to_dict() for each in leaves if hasattr(each, "to_dict")])
        sums = checksums([each for each in leaves if isinstance(each, torch.Tensor)])
        settings = [each for each in leaves if isinstance(each, SCALARS)]
        require_same_batch(world, axis, [], zlib.crc32(repr((settings, sums)).encode()))


def _share_randomness(world: World) -> None:
    for axis in (each for each in _REPLICA if world.mesh.size(each) > 1):
        for generator in default_generators(world.device):
            world.broadcast(state := generator.get_state(), axis)
            generator.set_state(state)
