"""Have emitted code call the commonest ops through torch's own functions, which take half the host time of `aten`'s."""

import re

_FUNCTIONS = {
    **dict.fromkeys(("add", "sub", "mul", "div"), ("Tensor", "Scalar")),
    **dict.fromkeys(("mm", "bmm", "addmm", "cat", "clone", "neg", "rsqrt", "tanh"), ("default",)),
    **dict.fromkeys(("reshape", "t", "permute", "unsqueeze"), ("default",)),
    "transpose": ("int",),
    "pow": ("Tensor_Scalar",),
    "mean": ("dim",),
    "sum": ("dim_IntList",),
}
"""Each with the overloads whose arguments it takes as they are."""
_CALL = re.compile(r"^(\w+ = )torch\.ops\.aten\.(\w+)\.(\w+)\(")


def with_bindings(lines: list[str]) -> list[str]:
    def direct(call: re.Match[str]) -> str:
        assignment, name, overload = call.groups()
        return f"{assignment}torch.{name}(" if overload in _FUNCTIONS.get(name, ()) else call[0]

    return [_CALL.sub(direct, line) for line in lines]
