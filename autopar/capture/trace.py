"""Trace one call, forward and backward, into a program."""

import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from autopar.capture.attempt import Approach, Attempt
from autopar.capture.branches import Explored, Findings
from autopar.capture.call import Call
from autopar.capture.traced import Trace, Untraceable
from autopar.capture.user_code import is_model_code
from autopar.capture.value_guards import Choices
from autopar.errors import AutoparError
from autopar.ir.program import Parameter
from autopar.torch_private import (
    DATA_DEPENDENT_ERRORS,
    memory_format_of,
    without_dispatch_modes,
)


def describe_parameters(model: nn.Module) -> tuple[Parameter, ...]:
    modules = (each for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
    tables = {id(parameter) for each in modules for parameter in each.parameters(recurse=False)}
    return tuple(
        Parameter(name, tuple(p.shape), p.dtype, p.requires_grad, None, id(p) in tables, memory_format_of(p))
        for name, p in model.named_parameters()
    )


# A mode around the caller, such as torch's CUDA sanitizer or FLOP counter, is there to watch real tensors.
@without_dispatch_modes()
def trace(
    call: Call,
    device: torch.device,
    varying: Collection[tuple[int, int]] = (),
    autocast: torch.dtype | None = None,
    as_built: Sequence[Parameter] = (),
    choices: Choices | None = None,
) -> Trace:
    """Trace `call` without changing the model.

    `varying` lists more (tensor, dimension) pairs to make symbolic. `as_built` describes a compiled model's parameters
    as they were before. A micro-batch gives the `choices` of its whole batch.
    """
    if autocast:
        # Without the cache, a weight that is used twice has its gradients widened before they are added.
        with torch.autocast(device.type, autocast, cache_enabled=False):
            return trace(call, device, varying, None, as_built, choices)
    parameters = describe_parameters(call.model)
    if as_built:
        pairs = zip(as_built, parameters, strict=True)
        parameters = tuple(replace(built, trainable=now.trainable) for built, now in pairs)
    symbolic = frozenset({*varying, *_batch_and_sequence_dims(call)})
    return _search(partial(Attempt, parameters, call, device, choices), symbolic)


def _search(start: Callable[[Approach, Findings], Attempt], symbolic: frozenset[tuple[int, int]]) -> Trace:
    """Run the model until a trace comes of it. Each failure gives up something that makes a trace fast or general."""
    approach = Approach(symbolic)
    findings: Findings = {}
    while True:
        attempt = start(approach, findings)
        try:
            return attempt.run()
        except Explored:
            continue
        except Exception as error:
            is_refusal = isinstance(error, AutoparError)
            needs_sizes = (
                attempt.watcher.has_hidden_sizes if is_refusal else not isinstance(error, DATA_DEPENDENT_ERRORS)
            )
            if attempt.is_compiling.has_denied and not is_refusal:
                approach = replace(approach, reveals=False)
            elif attempt.branches.wanted_integer and not approach.fixes_integers and not is_refusal:
                approach = replace(approach, reveals=True, fixes_integers=True)
            elif approach.symbolic and needs_sizes:
                # Some ops and some Python code take plain sizes only. The price is a trace per shape.
                approach = replace(approach, reveals=True, symbolic=frozenset())
            else:
                refusal = Untraceable(str(error) if is_refusal else _explained(error))
                refusal.premises = attempt.premises()
                raise refusal from error
        finally:
            vars(attempt).clear()  # Its parts refer to each other, and would hold the batch until a collection.


def _batch_and_sequence_dims(call: Call) -> Iterator[tuple[int, int]]:
    """Ids and masks vary in every dimension; the last one of features, and all but the first of images, are fixed."""
    for index, tensor in enumerate(call.tensors):
        count = (2 if tensor.ndim == 3 else min(tensor.ndim, 1)) if tensor.is_floating_point() else tensor.ndim
        yield from ((index, dim) for dim in range(count))


def _explained(error: Exception) -> str:
    frames = [each for each in traceback.extract_tb(error.__traceback__) if is_model_code(each.filename)]
    where = f" at {frames[-1].filename}:{frames[-1].lineno} (`{frames[-1].line}`)" if frames else ""
    if isinstance(error, DATA_DEPENDENT_ERRORS):
        return f"The model's control flow depends on a tensor's value{where}, and a graph would freeze it."
    if "Cannot access data pointer" in str(error):
        return (
            f"The model takes a tensor's address{where}, as Triton and ctypes kernels do. A graph holds only the "
            "kernels that are registered with torch.library."
        )
    return f"The model could not be traced{where}: {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}."
