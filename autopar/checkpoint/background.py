"""Saves that go on beside training, and whose errors always reach someone."""

import atexit
import logging
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from autopar.errors import CheckpointError

_UNSEEN: list["PendingSave"] = []
"""The saves whose outcome nobody has asked for."""


class PendingSave:
    """What `save(..., background=True)` returns. Its methods do not communicate, so one rank may call them alone."""

    def __init__(self, folder: Path, work: Callable[[], None]) -> None:
        self._folder, self._process = folder, os.getpid()
        self._failure: BaseException | None = None
        # Python joins a thread that is no daemon before it exits.
        self._thread = threading.Thread(target=self._run, args=(work,), name="autopar-save", daemon=False)
        self._thread.start()
        _UNSEEN.append(self)
        atexit.unregister(_fail_at_exit)
        atexit.register(_fail_at_exit)

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            self._failure = error
            logging.getLogger("autopar").error("The background save to %s failed. %s", self._folder, error)

    def done(self) -> bool:
        """Whether `wait` would return, or raise, at once."""
        return not self._thread.is_alive()

    def wait(self) -> None:
        """Return once the checkpoint is complete, or raise what stopped it."""
        self._thread.join()
        if self in _UNSEEN:
            _UNSEEN.remove(self)
        if self._failure:
            raise CheckpointError(f"The background save to {self._folder} failed. {self._failure}") from self._failure

    def result(self) -> Path:
        """Wait, and return the checkpoint's folder."""
        self.wait()
        return self._folder


def wait_for_saves() -> None:
    for pending in list(_UNSEEN):
        if pending._process == os.getpid():
            pending.wait()


def _fail_at_exit() -> None:
    try:
        wait_for_saves()
    except CheckpointError as error:
        # An exception in an exit handler leaves the status at 0, and a scheduler would take the job for a success.
        try:
            print(f"CheckpointError: {error}", file=sys.stderr, flush=True)
            logging.shutdown()
            sys.stdout.flush()
        finally:
            os._exit(1)
