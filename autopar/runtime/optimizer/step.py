"""One optimizer step as several calls of `step`: per round of whole tensors, for what is resident, and per chunk."""

from collections.abc import Callable, Generator, Sequence
from functools import partial

import torch
from torch.optim import Optimizer

from autopar.errors import AutoparError
from autopar.runtime.offload.store import Store
from autopar.runtime.optimizer.paging import PagedTensor
from autopar.runtime.optimizer.probe import is_stock
from autopar.runtime.optimizer.rounds import Round
from autopar.runtime.optimizer.turns import Turns


class StepInTurns:
    """Its last turn is the call of `step` that the user made, so the result is that call's."""

    def __init__(
        self,
        optimizer: Optimizer,
        rounds: Sequence[Round],
        resident: Sequence[torch.Tensor],
        chunks: Sequence[tuple[Store, list[torch.Tensor]]],
    ) -> None:
        self._optimizer, self._rounds, self._resident, self._chunks = optimizer, rounds, resident, chunks
        self._turns = Turns(optimizer, not is_stock(optimizer))
        self._local_turns = self._each_local_turn()

    def _each_local_turn(self) -> Generator[bool, None, None]:
        """Pauses while a turn is set up, and says whether it is the last."""
        optimizer, chunks = self._optimizer, self._chunks

        def fetch(position: int) -> list[PagedTensor]:
            following = chunks[position : position + 1]
            return [PagedTensor(optimizer, piece, store) for store, pieces in following for piece in pieces]

        entered: list[PagedTensor] = []
        try:
            coming = fetch(0)
            if self._resident or not chunks:
                self._turns.begin(set(map(id, self._resident)))
                yield not chunks
            for position, (_, pieces) in enumerate(chunks):
                self._turns.begin(set(map(id, pieces)))
                while coming:
                    coming[-1].enter()
                    entered.append(coming.pop())
                coming = fetch(position + 1)
                yield position + 1 == len(chunks)
                _leave(entered)
        finally:
            _leave(entered)

    def run_all_but_last(self, step: Callable[[], None]) -> None:
        for each in self._rounds:
            try:
                each.enter()
                # An owner that fails must tell the ranks that wait for its weights.
                each.world.together("in an optimizer step", partial(self._update, each, step), axis="stage")
                each.leave()
            finally:
                each.abandon()
        while not next(self._local_turns):
            step()

    def _update(self, entered: Round, step: Callable[[], None]) -> None:
        if entered.shown:
            self._turns.begin(set(map(id, entered.shown)))
            step()
            entered.page_out_state()

    def finish(self) -> None:
        """End the turn in progress, and put the optimizer back as the user knows it."""
        self._turns.finish()
        self._local_turns.close()


def _leave(entered: list[PagedTensor]) -> None:
    """Every tensor gets its home back, even if there is no room for another one's state."""
    failure = None
    while entered:
        try:
            entered.pop().leave()
        except AutoparError as error:
            failure = error
    if failure:
        raise failure
