"""Play the ranks' scripts against each other as NCCL may run them: each call blocks until its peers have made it.

Gloo runs calls side by side and pairs them by size, so a job that passes on CPUs may still hang on GPUs.
"""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from autopar.verification.rank_script import Entry, GroupCall, Place, Transfer

_MOST_NAMED = 8


@dataclass(frozen=True)
class Conflict:
    """Two calls that meet and differ, or ranks that wait for each other."""

    rank: int
    place: Place
    description: str


def find_conflict(scripts: Mapping[int, Sequence[Entry]]) -> Conflict | None:
    """`scripts` has one for every rank."""
    return _Game(scripts).play()


class _Game:
    def __init__(self, scripts: Mapping[int, Sequence[Entry]]) -> None:
        self._scripts = {rank: deque(script) for rank, script in scripts.items()}
        self._waiting: dict[int, list[GroupCall | Transfer]] = {rank: [] for rank in scripts}
        self._posted: dict[tuple[int, int, int], deque[Transfer]] = defaultdict(deque)
        """By the rank that posted them, their sender and their receiver. NCCL pairs them in order."""
        self._ready = deque(scripts)

    def play(self) -> Conflict | None:
        while self._ready:
            rank = self._ready.popleft()
            while self._scripts[rank] and not self._waiting[rank]:
                entry = self._scripts[rank].popleft()
                conflict = self._join(rank, entry) if isinstance(entry, GroupCall) else self._post(rank, entry)
                if conflict:
                    return conflict
        stuck = {rank: calls[0] for rank, calls in self._waiting.items() if calls}
        if not stuck:
            return None
        waits = [f"rank {rank} waits in {call}" for rank, call in stuck.items()]
        first = next(iter(stuck))
        return Conflict(first, stuck[first].place, f"the ranks deadlock: {'; '.join(waits[:_MOST_NAMED])}")

    def _join(self, rank: int, call: GroupCall) -> Conflict | None:
        self._waiting[rank].append(call)
        calls = {member: next(iter(self._waiting[member]), None) for member in call.group}
        if not all(isinstance(each, GroupCall) and each.group == call.group for each in calls.values()):
            return None
        for member, theirs in calls.items():
            if theirs != call:
                return _mismatch(rank, call, member, self._waiting[member][0])
        for member in call.group:
            self._waiting[member].clear()
        self._ready.extend(call.group)
        return None

    def _post(self, rank: int, transfers: Sequence[Transfer]) -> Conflict | None:
        for transfer in transfers:
            ends = (transfer.sender, transfer.receiver)
            peer = transfer.receiver if rank == transfer.sender else transfer.sender
            if not self._posted[peer, *ends]:
                self._posted[rank, *ends].append(transfer)
                self._waiting[rank].append(transfer)
                continue
            if (theirs := self._posted[peer, *ends].popleft()) != transfer:
                return _mismatch(rank, transfer, peer, theirs)
            self._waiting[peer].remove(theirs)
            self._ready.append(peer)
        return None


def _mismatch(rank: int, own: GroupCall | Transfer, peer: int, theirs: GroupCall | Transfer) -> Conflict:
    texts = [str(own), str(theirs)]
    if texts[0] == texts[1]:
        texts = [f"{each} in {each.place.phase} at {each.place.source}" for each in (own, theirs)]
    return Conflict(rank, own.place, f"rank {rank} is in {texts[0]} where rank {peer} is in {texts[1]}")
