"""What the ranks tell each other on the host to stay in step.

Every exchange takes log2(n) rounds, between ranks that are a power of two apart, so a rank needs few sockets.
"""

import hashlib
import pickle
import re
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from autopar import errors
from autopar.errors import AutoparError, OutOfStepError
from autopar.ir.mesh import Axis, Mesh
from autopar.runtime.comm import groups
from autopar.runtime.comm.stopwatch import Stopwatch

Result = TypeVar("Result")
_POST_TAG = 1
_LOST_PEER = re.compile(r"timed? ?out|closed|closure|reset by peer|broken pipe|refused|process exited", re.IGNORECASE)
"""How gloo, NCCL and the stores say that another rank is gone or late."""


class _Answer(NamedTuple):
    is_same: bool
    numbers: list[int]
    failure: AutoparError | None
    """That of the first rank that has failed, as the others raise it."""


class Hosts:
    """Ranks are numbered by their position in `members`. All ranks along an axis make the same calls.

    A method that takes `work` runs it, and raises on all those ranks if it fails on one.
    """

    def __init__(
        self, device: torch.device, timeout_seconds: float, members: Sequence[int] | None, purpose: Hashable
    ) -> None:
        self.device, self.timeout_seconds = device, timeout_seconds
        self.mesh = Mesh()
        self.salt = 0
        """Tells this model's roll calls from those of another compiled model."""
        self.members = list(members or range(dist.get_world_size())) if dist.is_initialized() else [0]
        self.rank = self.members.index(dist.get_rank()) if dist.is_initialized() else 0
        self.is_rehearsal = groups.is_fake()
        """Under torch's fake process group one process plays one rank. Each message is answered with its own."""
        self._is_alone = self._is_broken = False
        self._awaited: int | None = None
        self._open_blocks = 0
        self.stopwatch: Stopwatch | None = None
        """While the model is being profiled."""
        if self.size > 1:
            with self.guard("joining the other ranks"):
                self._host = groups.host_group(self.members, device, purpose, timeout_seconds)

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def leads(self) -> bool:
        """Whether this rank does what one rank does for all."""
        return self.rank == 0 or self.is_rehearsal

    def index(self, axis: Axis) -> int:
        return self.mesh.index(axis, self.rank)

    def place(self, axis: Axis) -> tuple[int, int]:
        return self.mesh.place(axis, self.rank)

    def peers(self, axis: Axis | None) -> Sequence[int]:
        return range(self.size) if axis is None else self.mesh.group(axis, self.rank)

    @contextmanager
    def guard(self, activity: str) -> Iterator[None]:
        """Explain a failed `torch.distributed` call. A fault of this rank's own device is left as it is."""
        self._awaited = None
        if stopwatch := self.stopwatch:
            stopwatch.begin("communication", activity)
        try:
            yield
        except (AutoparError, torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except RuntimeError as error:
            self._is_broken = True
            raise self._explained(error, activity) from error
        except KeyboardInterrupt:
            self._is_broken = True
            raise
        finally:
            if stopwatch:
                stopwatch.end()

    def computing(self, name: str) -> AbstractContextManager[None]:
        return self.stopwatch.timing("compute", name) if self.stopwatch else nullcontext()

    def _explained(self, error: RuntimeError, activity: str) -> AutoparError:
        cause = f"{type(error).__name__}: {' '.join(str(error).partition('Exception raised from')[0].split())}"
        if not _LOST_PEER.search(cause):
            return AutoparError(
                f"Rank {self.rank} was {activity}, and torch.distributed failed. Check this rank's device and "
                f"network; NCCL_DEBUG=WARN makes NCCL say more. {cause}"
            )
        peer = "another rank" if self._awaited is None else f"rank {self._awaited}, or a rank that it waits for,"
        return OutOfStepError(
            f"Rank {self.rank} was {activity}, but {peer} has exited or did not get there within "
            f"timeout={self.timeout_seconds:g} seconds. If one failed, its own error is the cause. Otherwise make "
            "every rank run the same steps: as many batches, and no gradient norm or sharded read on rank 0 alone. "
            f"{cause}"
        )

    def _move(self, outgoing: torch.Tensor, to: int | None, incoming: torch.Tensor, source: int | None) -> None:
        works: list[tuple[int, Any]] = []
        if source is not None:
            self._awaited = source
            works.append((source, dist.irecv(incoming, self.members[source], self._host)))
        if to is not None:
            self._awaited = to
            works.append((to, dist.isend(outgoing, self.members[to], self._host)))
        for peer, work in works:
            self._awaited = peer
            work.wait(timedelta(seconds=self.timeout_seconds))
        self._awaited = None

    def _swap_tensors(self, value: torch.Tensor, to: int | None, source: int | None) -> torch.Tensor:
        self._move(value, to, theirs := value.clone(), source)
        return theirs

    def _swap_bytes(self, data: bytes, to: int | None, source: int | None) -> bytes:
        """Send to `to` and receive from `source`, either of which may be None. Without a source, returns `data`."""
        mine = _as_tensor(data)
        length = self._swap_tensors(torch.tensor([len(mine)], device="cpu"), to, source)
        theirs = mine if source is None or self.is_rehearsal else mine.new_empty(int(length))
        self._move(mine, to, theirs, source)
        return data if theirs is mine else theirs.numpy().tobytes()

    def _swap_objects(self, value: Any, to: int, source: int) -> Any:
        return pickle.loads(self._swap_bytes(pickle.dumps(value), to, source))

    def _rounds(self, axis: Axis | None) -> Iterator[tuple[int, int, int]]:
        """The distances 1, 2, 4 and so on, each with the ranks that are so far ahead and behind in a ring."""
        peers = self.peers(axis)
        own = peers.index(self.rank)
        for power in range((len(peers) - 1).bit_length()):
            distance = 2**power
            yield distance, peers[(own + distance) % len(peers)], peers[own - distance]

    def _spread(self, value: Any, merge: Callable[[Any, Any], Any], axis: Axis | None, swap: Any) -> Any:
        """Merge a value over the ranks. A rank's value may arrive twice, so `merge` is idempotent."""
        for _, ahead, behind in self._rounds(axis):
            value = merge(value, swap(value, ahead, behind))
        return value

    def _collect(self, data: bytes | None, axis: Axis | None) -> list[Any]:
        """Every rank's pickled value. None takes no space."""
        peers = self.peers(axis)
        held = {} if data is None else {0: data}  # By how far behind this rank each one is.
        for distance, ahead, behind in self._rounds(axis):
            wanted = {offset: each for offset, each in held.items() if offset + distance < len(peers)}
            held |= {offset + distance: each for offset, each in self._swap_objects(wanted, ahead, behind).items()}
        values, own = [None] * len(peers), peers.index(self.rank)
        for offset, each in held.items():
            values[own - offset] = pickle.loads(each)
        return values

    def _share_bytes(self, data: bytes, source: int, axis: Axis | None) -> bytes:
        peers = self.peers(axis)
        place = (peers.index(self.rank) - peers.index(source)) % len(peers)
        for distance, ahead, behind in self._rounds(axis):
            if place < distance and place + distance < len(peers):
                self._swap_bytes(data, ahead, None)
            elif distance <= place < 2 * distance:
                data = self._swap_bytes(data, None, behind)
        return data

    def connect(self, axis: Axis | None, all_pairs: bool = False) -> None:
        """Open the connections along `axis`. Gloo blocks on a new one, and for longer than `timeout`."""
        peers, token = self.peers(axis), torch.zeros(1, device="cpu")
        own = peers.index(self.rank)
        with self.guard("connecting to the other ranks"):
            for distance in range(1, len(peers)) if all_pairs else (each[0] for each in self._rounds(axis)):
                self._swap_tensors(token, peers[(own + distance) % len(peers)], peers[own - distance])

    def post(self, value: Any, to: int) -> list[Any]:
        """Start sending an object to a rank that will `fetch` it."""
        data = _as_tensor(pickle.dumps(value))
        parts = (torch.tensor([len(data)], device="cpu"), data)
        return [dist.isend(each, self.members[to], self._host, _POST_TAG) for each in parts]

    def fetch(self, source: int) -> Any:
        self._awaited = source
        dist.recv(length := torch.tensor([0], device="cpu"), self.members[source], self._host, _POST_TAG)
        data = length.new_empty(int(length), dtype=torch.uint8)
        dist.recv(data, self.members[source], self._host, _POST_TAG)
        self._awaited = None
        return pickle.loads(data.numpy().tobytes())

    @contextmanager
    def without_other_stages(self) -> Iterator[None]:
        """Around the user's code on the last stage of a pipeline, while the others are busy."""
        self._is_alone = True
        try:
            yield
        finally:
            self._is_alone = False

    def _ask(
        self, activity: str, axis: Axis | None, subject: str, numbers: Sequence[int], failure: BaseException | None
    ) -> _Answer:
        """All roll calls have this one form, so a rank's failure is heard at whichever one the others come to."""
        if len(self.peers(axis)) == 1:
            return _Answer(True, list(numbers), None)
        if self._is_alone and axis in (None, "pp"):
            raise AutoparError(
                f"loss_fn is {activity}, but it runs on the last pipeline stage alone. Compute a term that reads "
                "parameters after train_step, on all ranks, and call its backward() there."
            )
        code = zlib.crc32(subject.encode())
        with self.guard(activity):
            mine = torch.tensor([code, -code, 0 if failure is None else self.size - self.rank, *numbers], device="cpu")
            highest, lowest, failed, *largest = self._spread(mine, torch.maximum, axis, self._swap_tensors).tolist()
            if not failed:
                return _Answer(highest == -lowest, largest, None)
            report = pickle.dumps(None if failure is None else _relayed(failure, self.rank, activity))
            return _Answer(
                highest == -lowest, largest, pickle.loads(self._share_bytes(report, self.size - failed, axis))
            )

    def roll_call(
        self,
        activity: str,
        axis: Axis | None = None,
        detail: Any = "",
        numbers: tuple[int, int, int] = (0, 0, 0),
        failure: Exception | None = None,
    ) -> list[int]:
        """Check that the ranks are about to do the same thing, and return the maximum of `numbers`.

        Without it, a rank that is a step ahead would pair its buckets with other ones of the same size. If one rank
        has a `failure`, all raise.
        """
        subject = f"{self.salt} {activity} {detail}"
        answer = self._ask(activity, axis, subject, numbers, failure)
        if failure is not None:
            raise failure
        if answer.failure:
            raise answer.failure
        if not answer.is_same:
            raise self._out_of_step(activity, axis, subject)
        return answer.numbers

    def _out_of_step(self, activity: str, axis: Axis | None, subject: str) -> OutOfStepError:
        with self.guard(activity):
            doing = self._collect(pickle.dumps((activity, zlib.crc32(subject.encode()))), axis)
        first = {each: rank for rank, each in reversed(list(zip(self.peers(axis), doing, strict=True)))}
        told = "; ".join(f"rank {rank} is {each[0]}" for each, rank in sorted(first.items(), key=lambda item: item[1]))
        if len({each[0] for each in first}) == 1:
            told += " (of another model, other tensors, or with other parameters frozen)"
        return OutOfStepError(
            f"The ranks are out of step: {told}. Every rank must make the same calls in the same order: as many "
            "batches, the same requires_grad, and no gradient norm or sharded read on rank 0 alone."
        )

    @contextmanager
    def all_or_none(self, activity: str) -> Iterator[None]:
        """Whatever one rank raises in this block, the others hear at their next roll call of all ranks, or at its end.

        So that they get to one, a roll call of all ranks must come right before anything else that waits for a peer.
        """
        self.roll_call(activity)
        self._open_blocks += 1
        try:
            yield
        except BaseException as error:
            with suppress(AutoparError):  # If the others cannot be told, this rank's own error is still the cause.
                self._end_block(activity, error)
            raise
        else:
            self._end_block(activity, None)
        finally:
            self._open_blocks -= 1

    def _end_block(self, activity: str, failure: BaseException | None) -> None:
        """A rank that has failed answers every roll call that the others make until they too are at the end."""
        subject, heard = f"the end of {activity}", None
        while not self._is_broken:
            answer = self._ask(activity, None, subject, (0, 0, 0), failure)
            heard = heard or answer.failure
            if answer.is_same:
                break
            if not answer.failure:
                failure = heard = self._out_of_step(activity, None, subject)
        if heard:
            raise heard

    def union(
        self, activity: str, members: frozenset[int], detail: Any = "", axis: Axis | None = "stage"
    ) -> frozenset[int]:
        """A roll call that also unites a set over the ranks. It costs nothing more where all have the same one."""
        if self.is_same(activity, repr(sorted(members)), detail, axis):
            return members
        with self.guard(activity):
            return self._spread(members, frozenset.union, axis, self._swap_objects)

    def is_same(self, activity: str, text: str, detail: Any = "", axis: Axis | None = None) -> bool:
        """Whether all ranks have this text. Only its digest travels."""
        code = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())
        highest, lowest, _ = self.roll_call(activity, axis, detail, (code, -code, 0))
        return highest == -lowest

    def checked(self, activity: str, work: Callable[[], Result], detail: Any = "", axis: Axis | None = None) -> Result:
        """This rank's result of `work`. No result travels."""
        try:
            result = work()
        except Exception as error:
            self.roll_call(activity, axis, detail, failure=error)
            raise
        self.roll_call(activity, axis, detail)
        return result

    def _pickled(self, activity: str, work: Callable[[], Any], detail: Any, axis: Axis | None) -> tuple[Any, bytes]:
        def run() -> tuple[Any, bytes]:
            result = work()
            return result, pickle.dumps(result if len(self.peers(axis)) > 1 else None)

        return self.checked(activity, run, detail, axis)

    def from_first(self, activity: str, work: Callable[[], Result], detail: Any = "") -> Result:
        """The result of `work`, which only rank 0 runs."""
        result, data = self._pickled(activity, work if self.leads else lambda: None, detail, None)
        with self.guard(activity):
            data = self._share_bytes(data, 0, None)
        return result if self.leads else pickle.loads(data)

    def share(self, activity: str, value: Result, source: int = 0, axis: Axis | None = None) -> Result:
        """The `value` of rank `source`."""
        has_it = self.rank == source or self.is_rehearsal
        _, data = self._pickled(activity, lambda: value if has_it else None, source, axis)
        with self.guard(activity):
            data = self._share_bytes(data, source, axis)
        return value if has_it else pickle.loads(data)

    def maximum(self, activity: str, work: Callable[[], Result], axis: Axis | None = None) -> Result:
        """The largest result of `work`."""
        result = self.checked(activity, work, axis=axis)
        with self.guard(activity):
            return self._spread(result, max, axis, self._swap_objects)

    def reduce(
        self, activity: str, work: Callable[[], Result], merge: Callable[[Result, Result], Result]
    ) -> Result | None:
        """On rank 0, the results of `work` merged in the order of the ranks. Elsewhere None.

        Results are merged on their way, so they cost no more than one where `merge` does not let them grow.
        """
        (result, data), failure = self._pickled(activity, work, "", None), None
        for distance, ahead, behind in self._rounds(None):
            with self.guard(activity):
                if self.rank & distance:
                    self._swap_bytes(data, behind, None)
                    break
                if self.rank + distance >= self.size:
                    continue
                theirs = self._swap_bytes(data, None, ahead)
            try:
                result = merge(result, pickle.loads(theirs))
                data = pickle.dumps(result)
            except Exception as error:
                failure = failure or error
        self.roll_call(activity, failure=failure)
        return result if self.leads else None

    def together(
        self, activity: str, work: Callable[[], Result], detail: Any = "", axis: Axis | None = None
    ) -> list[Result]:
        """Every rank's result of `work`, on every rank. That grows with the ranks, so prefer the methods above."""
        result, data = self._pickled(activity, work, detail, axis)
        peers = self.peers(axis)
        with self.guard(activity):
            results = self._collect(None if result is None else data, axis)
        results[peers.index(self.rank)] = result
        return results


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _relayed(failure: BaseException, rank: int, activity: str) -> AutoparError:
    """One of our own errors keeps its class, so that all ranks take the same `except` branch."""
    kind: Any = type(failure) if type(failure).__module__ == errors.__name__ else AutoparError
    return kind(f"Rank {rank} failed while {activity}. {type(failure).__name__}: {failure}")
