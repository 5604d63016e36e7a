"""Check a timetable on its own, without programs."""

from collections import deque

from autopar.errors import VerifierError
from autopar.ir.pipeline import Message, Task, Timetable


def verify_timetable(timetable: Timetable) -> None:
    """Play the ranks' scripts, with each batch of messages blocking until all of it has met its other end."""
    ranks = timetable.ranks
    scripts = [deque(timetable.script(rank)) for rank in range(ranks)]
    posted: list[set[Message]] = [set() for _ in scripts]
    done: set[Task] = set()
    arrived: set[Task] = set()
    pending = list(range(ranks))
    while pending:
        script, waiting = scripts[rank := pending.pop()], posted[rank]
        while script and not waiting:
            if isinstance(entry := script.popleft(), Task):
                is_source = entry.stage == (timetable.stages - 1 if entry.is_backward else 0)
                if not (is_source or entry in arrived) or (entry.is_backward and Task(*entry[:2], False) not in done):
                    raise VerifierError(f"Rank {rank} runs {entry} before its inputs are there.")
                done.add(entry)
                continue
            for message in entry:
                sender, receiver = message.sender.stage % ranks, message.receiver.stage % ranks
                if sender == rank and message.sender not in done:
                    raise VerifierError(f"Rank {rank} sends what {message.sender} makes before it has run.")
                if message in posted[peer := sender + receiver - rank]:
                    posted[peer].remove(message)
                    arrived.add(message.receiver)
                    pending.append(peer)
                else:
                    waiting.add(message)
    if stuck := [f"rank {rank} waits for {min(each)}" for rank, each in enumerate(posted) if each]:
        raise VerifierError(f"The pipeline deadlocks: {'; '.join(stuck[:4])}.")
    if len(done) != timetable.stages * timetable.micro_batches * (1 if timetable.kind == "forward" else 2):
        raise VerifierError("The pipeline's timetable leaves tasks out.")
