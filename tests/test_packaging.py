"""The package works when it is installed, not only from the checkout."""

import os
import re
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

import autopar
from tests.test_docs import follow

ROOT = Path(__file__).parents[1]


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
    (tmp_path / "passes.py").write_text("raise ImportError('a user module must not shadow ours')")
    assert run(python, "-c", "import autopar; print(autopar.__file__)", cwd=tmp_path).startswith(str(tmp_path / "env"))
    (launcher := tmp_path / "env/bin/torchrun").write_text(
        f'#!/bin/sh\nexec "{python}" -m torch.distributed.run "$@"\n'
    )
    launcher.chmod(0o755)
    follow(ROOT / "README.md", tmp_path, python.parent, _environment() | {"CUDA_VISIBLE_DEVICES": ""})
    plan = ("plan", "t5-11b", "--cluster", "8xa100-80gb", "--seq-len", 512, "--global-batch", 8, "--json")
    assert '"step_seconds"' in run(tmp_path / "env/bin/autopar", *plan, cwd=tmp_path)


@pytest.mark.parametrize(
    ("name", "library"),
    [
        ("Trainer", "transformers"),
        ("adapt", "accelerate"),
        ("Accelerator", "accelerate"),
        ("LightningStrategy", "lightning"),
    ],
)
def test_a_missing_library_is_named_with_the_extra_that_installs_it(monkeypatch, name, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(autopar.AutoparError, match=f"needs {library}") as refusal:
        getattr(autopar.integrations, name)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert any(each.startswith(library) for each in extras[re.search(r"autopar\[(\w+)\]", str(refusal.value))[1]])


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {
        path.parent.relative_to(ROOT)
        for top in ("autopar", "passes", "cost_models")
        for path in (ROOT / top).rglob("*.py")
    }
    assert set(listed) == {".".join(dict.fromkeys(("autopar", *each.parts))) for each in folders}
