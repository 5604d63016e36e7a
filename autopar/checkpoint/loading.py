"""Load: rehearse the whole of it, with the checksums divided among the ranks, and only then change anything."""

import copy
import warnings
from functools import partial
from typing import Any

import torch

from autopar.checkpoint import arguments, manifest, sources
from autopar.checkpoint.background import wait_for_saves
from autopar.checkpoint.catalogue import Catalogue
from autopar.checkpoint.optimizer_state import OptimizerLoad
from autopar.checkpoint.randomness import derived_seed, streams
from autopar.checkpoint.rank_values import Heritage, fingerprint
from autopar.checkpoint.saving import tensor_key
from autopar.checkpoint.transfer import Reads
from autopar.checkpoint.values import decode, dtype_name, encode
from autopar.errors import CheckpointError
from autopar.runtime.state.sharded_tensor import Shard, ShardedTensor

_ACTIVITY = "in autopar.load"
_SAME_MODEL = "Build the model as it was built for that checkpoint."


def load_checkpoint(path: Any, model: Any, optimizer: Any, extra: Any) -> dict[str, Any]:
    load = _Load(model)
    world = load.world
    world.checked(_ACTIVITY, wait_for_saves)
    if not world.is_same(_ACTIVITY, world.checked(_ACTIVITY, lambda: load.rehearse(path, optimizer, extra))):
        raise CheckpointError(f"The ranks see different checkpoints; this one sees {path}. Load the same one on all.")
    try:
        world.checked(_ACTIVITY, load.restore_objects)
    except Exception:
        load.take_back_objects()
        raise
    world.checked(_ACTIVITY, load.restore)
    load.exchange_weights()
    return load.values


class _Load:
    def __init__(self, model: Any) -> None:
        self._model, self._weights = model, arguments.weights_of(model, "load")
        self.world = self._weights.world
        self._replaced: list[tuple[Any, Any]] = []

    def rehearse(self, path: Any, optimizer: Any, extra: Any) -> str:
        """Check everything and read the small values. Returns what identifies the checkpoint."""
        folder, extra = arguments.folder_of(path), arguments.extra_of(extra)
        optimizers = arguments.optimizers_of(optimizer, self._weights)
        self._objects = {name: each for name, each in extra.items() if sources.is_stateful(each)}
        self._earlier = {name: sources.state_of(each) for name, each in self._objects.items()}
        buffers = sources.buffers(self._model)
        self._where, self._reads = f"The checkpoint {folder}", Reads(Catalogue(folder, self.world))
        saved = self._saved = self._reads.reader.manifest
        with manifest.interpreting(folder):
            self._heritage = Heritage(self._reads.reader, self.world)
            self._check_names(buffers, extra)
            self._request_weights(is_rehearsal=True)
            self._buffers = {name: self._value("buffers", name, each) for name, each in buffers.items()}
            self._states = {name: self._value("objects", name, each) for name, each in self._earlier.items()}
            self.values = {name: self._value("values", name, extra.get(name)) for name in saved["values"]}
            self._random = {
                name: decode(self._heritage.own("random", name), self._reads.whole) for name in saved["random"]
            }
            if optimizers and len(optimizers) != len(saved["optimizers"]):
                raise CheckpointError(
                    f"{self._where} has {len(saved['optimizers'])} optimizers, not {len(optimizers)}. Pass those that "
                    "were saved, in the same order, or none to load only the weights."
                )
            self._optimizers = [
                OptimizerLoad(each, self._weights, entry, self._reads)
                for each, entry in zip(optimizers, saved["optimizers"], strict=False)
            ]
        if optimizers and self.world.rank == 0 and (left := sorted(saved["objects"].keys() - extra.keys())):
            warnings.warn(
                f"{self._where} also has the state of {left}. Pass them in extra to restore it.", stacklevel=5
            )
        self._reads.run()
        self._reads.check_share(("model/", "optimizer-") if optimizers else ("model/",))
        return saved["sha256"]

    def _check_names(self, buffers: dict[str, Any], extra: dict[str, Any]) -> None:
        saved, indices = self._saved, sources.parameter_indices(self._model, self._weights)
        for section, names in (("parameters", indices), ("buffers", buffers)):
            if differs := arguments.difference(saved[section], names):
                raise CheckpointError(f"{self._where} {differs} among the model's {section}. {_SAME_MODEL}")
        for name, index in indices.items():
            first = self._weights.described[index].name
            if saved["parameters"][name] != saved["parameters"][first]:
                raise CheckpointError(f"{self._where} has {name} and {first} apart, not tied. {_SAME_MODEL}")
        for name, each in buffers.items():
            if isinstance(each, torch.Tensor) and name.rpartition(".")[2] != "_extra_state":
                self._check_type(name, self._heritage.own_or_first("buffers", name)["tensor"], each)
        for name in extra:
            section, kind = ("objects", "stateful object") if name in self._objects else ("values", "plain value")
            if name not in saved[section]:
                raise CheckpointError(
                    f"{self._where} has no {kind} {name!r}; it has {arguments.listed(sorted(saved[section]))}. "
                    "Leave it out of extra."
                )

    def _check_type(self, name: str, key: str, present: torch.Tensor, other: torch.dtype | None = None) -> None:
        shape, dtype = self._reads.reader.describe(key)
        if shape != present.shape or dtype not in (present.dtype, other):
            raise CheckpointError(
                f"{self._where} has {name} as {dtype_name(dtype)} {list(shape)}, but here it is "
                f"{dtype_name(present.dtype)} {list(present.shape)}. {_SAME_MODEL}"
                + " A 16-bit model has float32 weights under precision=: use that too, or model.float()."
                * (shape == present.shape and torch.float32 in (dtype, present.dtype))
            )

    def _exchanged(self) -> frozenset[int]:
        """The parameters that every rank stores and one owns. Their owners read them, and send them to the others."""
        segments = (each for each in self._weights.partition.segments if each.zero and not each.shards_masters)
        return frozenset(index for each in segments for index in each.bucket.parameters)

    def _request_weights(self, is_rehearsal: bool) -> None:
        weights, exchanged = self._weights, self._exchanged()
        for index, parameter in enumerate(weights.parameters):
            name = weights.described[index].name
            key = self._saved["parameters"][name]
            # Under precision a frozen 16-bit matrix has no master, although the one that was saved may have had.
            is_narrow = self._model._engine.resolution.strategy.precision and parameter.dtype.itemsize == 2
            self._check_type(name, key, parameter, torch.float32 if is_narrow else None)
            local = weights.owned(index) if index in exchanged else weights.local(index)
            target = torch.empty(local.shape, dtype=local.dtype, device="meta") if is_rehearsal else local
            self._reads.into(key, target, weights.ownership[index])

    def exchange_weights(self) -> None:
        if exchanged := self._exchanged():
            self._model._engine.session.complete.exchange_weights(exchanged)
            self._weights.flush()

    def _value(self, section: str, name: str, present: Any) -> Any:
        """Where `present` has a sharded tensor, the saved one is loaded sharded alike."""
        likes: dict[str, torch.Tensor] = {}
        if present is not None:
            encode(present, tensor_key(section, name), likes)
        return decode(self._heritage.own_or_first(section, name), partial(self._tensor, likes))

    def _tensor(self, likes: dict[str, torch.Tensor], key: str) -> torch.Tensor:
        if not isinstance(like := likes.get(key), ShardedTensor):
            return self._reads.whole(key)
        self._check_type(key, key, like)
        placement = like.shard.placement
        return ShardedTensor(Shard(self._reads.into(key, torch.empty_like(like.shard.local), placement), placement))

    def restore_objects(self) -> None:
        """Before the weights, since only an object's own `load_state_dict` knows whether a state fits it."""
        for name, each in self._objects.items():
            if (
                self.world.rank == 0
                and self._heritage.differs("objects", name)
                and not self._heritage.has_same_replicas
            ):
                warnings.warn(
                    f"extra[{name!r}] differed between the {self._saved['layout']['dp']} data-parallel ranks that "
                    f"saved it. Now there are {self.world.mesh.size('dp')}, and all get rank 0's state.",
                    stacklevel=5,
                )
            self._replaced.append((each, copy.deepcopy(self._earlier[name])))
            try:
                sources.set_state(each, self._states[name])
            except Exception as error:
                raise CheckpointError(
                    f"{self._where} has a state that extra[{name!r}] refuses ({type(error).__name__}: {error}). "
                    "Make that object as it was made then, or leave it out of extra."
                ) from error

    def take_back_objects(self) -> None:
        for each, state in reversed(self._replaced):
            try:
                sources.set_state(each, state)
            except Exception as error:
                warnings.warn(f"A {type(each).__name__} refused its own earlier state: {error!r}", stacklevel=4)

    def restore(self) -> None:
        self._replaced.clear()
        if self._buffers:
            self._model.load_state_dict(self._buffers, strict=False)
        self._weights.flush()
        self._request_weights(is_rehearsal=False)
        self._reads.run()
        self._weights.touch(range(len(self._weights.parameters)))
        for each in self._optimizers:
            each.restore()
        for name, stream in streams(self.world.device).items():
            if name not in self._random:
                continue  # It was saved on another kind of device.
            if self._heritage.is_new and self._heritage.differs("random", name):
                stream.seed(derived_seed(fingerprint(self._random[name], name), self._heritage.replica))
            else:
                stream.set(self._random[name])
