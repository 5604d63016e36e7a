"""The package works when it is installed, not only from the checkout."""

import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TRAINING = """
import sys, torch, autopar
assert autopar.__file__.startswith(sys.prefix), autopar.__file__
model = autopar.compile(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1)), {"zero": 3})
optimizer, x, losses = torch.optim.SGD(model.parameters(), 0.05), torch.ones(2, 4), []
for _ in range(5):
    losses.append((model(x) - 3).square().mean())
    losses[-1].backward()
    optimizer.step()
    optimizer.zero_grad()
assert losses[-1] < losses[0]
autopar.save("checkpoint", model, optimizer)
"""


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, env=_environment())
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def _environment():
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


@pytest.mark.wide
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_and_plans(source, tmp_path):
    run("git", "clone", "--quiet", ROOT, tmp_path / "clone", cwd=tmp_path)
    target = f"git+{(tmp_path / 'clone').as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", tmp_path / "clone", cwd=tmp_path)
        (target,) = tmp_path.glob("autopar-*.whl")
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps", target, cwd=tmp_path)
    # Borrowing the dependencies spares gigabytes of torch. Their .pth files, and so the checkout, stay out.
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    (tmp_path / "train.py").write_text(TRAINING)
    (tmp_path / "passes.py").write_text("raise ImportError('a user module must not shadow ours')")
    launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2)
    run(python, *launcher, "train.py", cwd=tmp_path)
    plan = ("plan", "t5-11b", "--cluster", "8xa100-80gb", "--seq-len", 512, "--global-batch", 8, "--json")
    assert '"step_seconds"' in run(tmp_path / "env/bin/autopar", *plan, cwd=tmp_path)


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {
        path.parent.relative_to(ROOT)
        for top in ("autopar", "passes", "cost_models")
        for path in (ROOT / top).rglob("*.py")
    }
    assert set(listed) == {".".join(dict.fromkeys(("autopar", *each.parts))) for each in folders}
