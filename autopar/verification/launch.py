"""Call a function on fresh local CPU ranks, with no demands on the calling script and nothing left behind."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from autopar.errors import AutoparError
from autopar.verification.pickling import save_call

Result = TypeVar("Result")
_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "TORCHELASTIC_")
_LOG_LINES = 10


def run_on_ranks(
    function: Callable[..., Result], arguments: tuple[Any, ...], world_size: int, deadline_seconds: float
) -> Result:
    """Rank 0's result. Each rank of a gloo group on loopback gets its own copy of the arguments, on the CPU."""
    with tempfile.TemporaryDirectory(prefix="autopar-verify-") as name:
        folder = Path(name)
        save_call((function, arguments), folder / "call")
        command = [sys.executable, "-P", "-m", "autopar.verification.ranks", name, world_size, deadline_seconds]
        with (folder / "log").open("wb") as log:
            host = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=_environment(),
                start_new_session=True,
            )
        try:
            host.wait(deadline_seconds)
        except subprocess.TimeoutExpired:
            raise AutoparError(
                f"The ranks did not finish within {deadline_seconds:g} seconds. Verify fewer layers or a smaller batch."
            ) from None
        finally:
            if host.returncode is None:
                os.killpg(host.pid, signal.SIGKILL)
                host.wait()
        if host.returncode == 0:
            return pickle.loads((folder / "result").read_bytes())
        if (folder / "error").exists():
            raise pickle.loads((folder / "error").read_bytes())
        tail = "\n".join((folder / "log").read_text(errors="replace").splitlines()[-_LOG_LINES:])
        raise AutoparError(f"A rank died, perhaps for lack of memory. Verify fewer layers or fewer ranks.\n{tail}")


def _environment() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHER_VARIABLES)}
    return inherited | {
        "PYTHONPATH": os.pathsep.join(os.path.abspath(each) for each in sys.path),
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        # The ranks are forked, which a pool of threads would not survive.
        "OMP_NUM_THREADS": "1",
    }
