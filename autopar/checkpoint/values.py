"""Python values as JSON, with tensors named and stored apart. Decoding builds only the types that are listed here."""

import base64
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from autopar.errors import CheckpointError

DTYPES = {str(each).removeprefix("torch."): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "Size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_ATOMS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "complex": complex,
    "bytes": base64.b64decode,
    "path": Path,
    "device": torch.device,
    "dtype": DTYPES.__getitem__,
    "range": lambda bounds: range(*bounds),
    "numpy_scalar": lambda pair: np.frombuffer(base64.b64decode(pair[1]), pair[0])[0],
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def encode(value: Any, key: str, tensors: dict[str, torch.Tensor]) -> Any:
    """The JSON form of `value`. Its tensors are added to `tensors`, under names that start with `key`."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if isinstance(value, torch.Tensor):
        if value.layout is not torch.strided or value.is_meta or value.is_quantized or value.is_nested:
            raise CheckpointError(f"{key} is a sparse, nested, quantized or meta tensor. Save a dense one.")
        while key in tensors:
            key += "'"
        tensors[key] = value
        return {"tensor": key}
    if kind in _MAPPINGS.values():
        pairs = [[encode(name, key, tensors), encode(each, f"{key}/{name}", tensors)] for name, each in value.items()]
        return {kind.__name__: pairs}
    if kind in (list, deque, *_COLLECTIONS.values()):
        ordered = sorted(value, key=repr) if kind in (set, frozenset) else value
        items = [encode(each, f"{key}/{position}", tensors) for position, each in enumerate(ordered)]
        return items if kind is list else {kind.__name__: [items, value.maxlen] if kind is deque else items}
    if kind is np.ndarray and value.dtype.kind in "biufcSU":
        data = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        return {"numpy": [value.dtype.str, list(value.shape), encode(data, key, tensors)]}
    return _encode_atom(value, key)


def _encode_atom(value: Any, key: str) -> Any:
    if isinstance(value, np.generic) and value.dtype.kind in "biufc":
        return {"numpy_scalar": [value.dtype.str, base64.b64encode(value.tobytes()).decode()]}
    if type(value) is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, torch.dtype):
        return {"dtype": dtype_name(value)}
    if isinstance(value, range):
        return {"range": [value.start, value.stop, value.step]}
    for tag, kind in (("complex", complex), ("path", Path), ("device", torch.device)):
        if isinstance(value, kind):
            return {tag: str(value)}
    raise CheckpointError(
        f"{key} is a {type(value).__name__}, which cannot be loaded without running code. Convert it to numbers, "
        "strings, lists, dicts, tensors or arrays, or pass an object with state_dict and load_state_dict directly "
        "in extra."
    )


def decode(tree: Any, tensor: Callable[[str], torch.Tensor]) -> Any:
    """The value for a JSON form. What `tensor` returns for a name may be filled afterwards."""
    if isinstance(tree, list):
        return [decode(each, tensor) for each in tree]
    if not isinstance(tree, dict):
        return tree
    ((tag, body),) = tree.items()
    if tag == "tensor":
        return tensor(body)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(decode(body, tensor)))
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](decode(body, tensor))
    if tag == "deque":
        return deque(*decode(body, tensor))
    if tag == "numpy":
        dtype, shape, data = decode(body, tensor)
        return np.ndarray(shape, _plain_dtype(dtype), data.numpy())
    return _ATOMS[tag](body)


def _plain_dtype(name: str) -> Any:
    if (dtype := np.dtype(name)).hasobject:
        raise ValueError("an array of objects")
    return dtype
