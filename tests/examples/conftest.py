import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
DEADLINE_SECONDS = 500


@pytest.fixture
def run_example() -> Callable[..., str]:
    """Run an example as a user would, under torchrun when `ranks` is over 1, and return what it printed."""

    def run(script: str, *arguments: object, ranks: int = 1) -> str:
        launcher = [*TORCHRUN, "--nproc-per-node", ranks] if ranks > 1 else []
        command = [str(word) for word in (sys.executable, *launcher, EXAMPLES / script, *arguments)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            try:
                stdout, stderr = process.communicate(timeout=DEADLINE_SECONDS)
            finally:
                process.terminate()  # unlike a kill, this lets torchrun stop its ranks
        assert process.returncode == 0, stdout + stderr
        return stdout

    return run
