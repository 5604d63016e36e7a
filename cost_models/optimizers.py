"""What is known about an optimizer from its name."""

from dataclasses import dataclass

from autopar.ir.whole_owners import state_load


@dataclass(frozen=True)
class OptimizerCost:
    copies: int
    """State tensors of the parameter's size."""
    elementwise: bool = True
    """Whether it is one of torch's classes that see pieces of tensors. Any other gets them whole, on one owner each."""
    factored: bool = False
    """Whether a matrix has only row and column statistics."""
    temporaries: int = 3
    """Tensors of the parameter's size that exist while it is updated."""
    counters: int = 1
    """Float32 scalars per parameter."""
    rereads: float = 3.0
    """Without a fused kernel each op goes over the tensors again. Adam's then move about three times the bytes."""

    def state_numel(self, shape: tuple[int, ...]) -> int:
        return self.copies * state_load(shape, self.factored)


OPTIMIZERS = {
    "adadelta": OptimizerCost(2),
    "adafactor": OptimizerCost(1, elementwise=False, factored=True),
    "adagrad": OptimizerCost(1),
    "adam": OptimizerCost(2),
    "adamax": OptimizerCost(2),
    "adamw": OptimizerCost(2),
    "adamw-fused": OptimizerCost(2, temporaries=0, rereads=1),
    "asgd": OptimizerCost(1, counters=3),
    "lion": OptimizerCost(1, elementwise=False),
    "muon": OptimizerCost(1, elementwise=False),
    "nadam": OptimizerCost(2, counters=2),
    "radam": OptimizerCost(2),
    "rmsprop": OptimizerCost(1),
    "rprop": OptimizerCost(2),
    "sgd": OptimizerCost(0, temporaries=0, counters=0, rereads=1),
    "sgd-momentum": OptimizerCost(1, temporaries=0, counters=0, rereads=1.6),
}


def optimizer_cost(name: str | None) -> OptimizerCost:
    """An optimizer that was not named is priced as Adam: with room for its temporaries, but as quick as a fused one."""
    return OPTIMIZERS[name] if name else OptimizerCost(2, rereads=1)
