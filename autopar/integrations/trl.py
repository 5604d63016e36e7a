"""TRL's fused head: its trainers call the model with `fused_lm_head=True`, and get per-token values for logits.

Its kernel loops over the tokens in Python and, on a GPU, is written in Triton, so no trace would serve two lengths.
That forward therefore runs as it is, with the backbone as a graph and the head's weights gathered.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from autopar.integrations.prepared import PreparedModule
from autopar.integrations.routes import Route
from autopar.loading.libraries import is_peft
from autopar.runtime.state.sharded_tensor import ShardedTensor
from autopar.strategy import compute_dtype
from autopar.torch_private import own_call, own_parameters


def wants_fused_head(kwargs: dict[str, Any]) -> bool:
    return kwargs.get("fused_lm_head") is True


def call_with_fused_head(prepared: PreparedModule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    model: Any = prepared._engine.model
    plain = model.get_base_model() if is_peft(model) else model
    name = next(name for name, module in model.named_modules() if module is plain.base_model)

    def backbone(*args: Any, **kwargs: Any) -> Any:
        output = prepared._call_part(name, *args, **kwargs)
        # Only now, since the head may share its weight with the embedding.
        stack.enter_context(_whole(plain.get_output_embeddings(), prepared.device))
        return output

    # At stage 3 a call of a module around the backbone would otherwise be an eager call of its own.
    around = [Route(module, None) for path, module in model.named_modules() if name.startswith(f"{path}.")]
    low = compute_dtype(prepared._job.strategy)
    with (
        prepared._routes.added([*around, Route(plain.base_model, backbone)]),
        torch.autocast(prepared.device.type, low) if low else nullcontext(),
        ExitStack() as stack,
    ):
        return own_call(model)(*args, **kwargs)


@contextmanager
def _whole(head: nn.Module, device: torch.device) -> Iterator[None]:
    """The kernel reads a weight once per tile, and ranks differ in their number of tiles."""
    slots = [(holder, *entry) for holder in map(own_parameters, head.modules()) for entry in holder.items()]
    try:
        for holder, name, parameter in slots:
            if parameter is not None:
                is_trained = parameter.requires_grad and torch.is_grad_enabled()
                is_constant = isinstance(parameter, ShardedTensor) and not is_trained
                holder[name] = (parameter.whole() if is_constant else parameter.view(parameter.shape)).to(device)
        yield
    finally:
        for holder, name, parameter in slots:
            holder[name] = parameter
