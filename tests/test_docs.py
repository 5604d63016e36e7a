"""The manual's links lead somewhere, and its code runs."""

import contextlib
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import autopar
from tests.integrations.jobs import as_under_torchrun, llama, samples

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
WALKS = [ROOT / "README.md", ROOT / "docs/guides/tutorial.md"]
"""Their blocks are files, edits and commands that follow one another."""
RANKS = {"pipeline.md": 4, "long-context.md": 4}
FOR_LARGE_CLUSTERS = ("experts.md", "planner.md", "cost-model.md")


def name_of(page):
    return page.name


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in titles}


def blocks(page):
    """The language and the text of each, but for those after a comment that says why they are not run."""
    found = re.findall(r"(<!-- Not run.*?-->\n+)?^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)
    return [(language, text) for skip, language, text in found if not skip]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_reference_lists_every_public_name_and_field():
    text = (ROOT / "docs/interface.md").read_text(encoding="utf-8")
    for name in (*autopar.__all__, *autopar.integrations.__all__, *vars(autopar.Strategy())):
        assert re.search(rf"`(integrations\.)?{name}[`.]", text), name


def edit(folder, diff):
    """Its first line names the file, and `@@` stands between its parts."""
    file = folder / diff.split()[1]
    for part in diff.split("@@\n"):
        old, new = ("".join(line[1:] for line in part.splitlines(True) if line[0] != sign) for sign in "+-")
        assert file.read_text().count(old) == 1, old
        file.write_text(file.read_text().replace(old, new))


def shell(command, folder, binaries, environment):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = {"PATH": f"{binaries}{os.pathsep}{os.environ['PATH']}", "PET_MASTER_PORT": str(port)}
    done = subprocess.run(
        command,
        shell=True,
        cwd=folder,
        env=environment | launch,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def follow(page, folder, binaries, environment):
    """Do what the page says. Each line of output that it shows must come, with the same losses; other numbers vary."""
    printed = ""
    for language, text in blocks(page):
        if language == "python":
            (folder / text.split()[1]).write_text(text)
        elif language == "diff":
            edit(folder, text)
        elif language == "sh":
            printed = shell(text, folder, binaries, environment)
        else:
            for line in filter(None, map(str.strip, text.splitlines())):
                words = (r"[\d.,]+".join(map(re.escape, re.split(r"\d[\d.,]*", word))) for word in line.split())
                pattern = r"\s+".join(words).replace(r"\.\.\.", ".*")
                assert re.search(pattern, printed), f"{line}\nis not in\n{printed}"
            shown, real = (dict(re.findall(r"step (\d+): loss ([\d.]+)", each)) for each in (text, printed))
            assert all(float(real[step]) == pytest.approx(float(loss), abs=0.0011) for step, loss in shown.items())


@pytest.mark.wide
@pytest.mark.timeout(900)
@pytest.mark.parametrize("page", WALKS, ids=name_of)
def test_following_the_page_gives_what_it_shows(page, tmp_path):
    # The checkout need not be installed. test_packaging.py runs the real commands.
    (binaries := tmp_path / "bin").mkdir()
    for name, module in {"python": "", "torchrun": "-m torch.distributed.run", "autopar": "-m autopar"}.items():
        (binaries / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {module} "$@"\n')
        (binaries / name).chmod(0o755)
    follow(page, tmp_path, binaries, os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""})


def given_names(code):
    """What a snippet takes for granted. `model` is compiled, unless the snippet does that."""
    import transformers

    from tests.integrations import test_lightning, test_subclasses

    rows = samples(16)[:5] * 4
    batch = transformers.default_data_collator(rows[:8] * 2)
    model = llama(torch.float32, layers=4, use_cache=False)
    model.generation_config.pad_token_id = 0
    if not dist.get_rank():
        model.save_pretrained("base")
        Path("ds_config.json").write_text('{"zero_optimization": {"stage": 2}}')
    dist.barrier()
    if not re.search(r"compile\(|\bstrategy=|verify\(", code):
        model = autopar.compile(model, {"zero": 3})
    loader = torch.utils.data.DataLoader(rows, 10, collate_fn=transformers.default_data_collator)
    quiet = {"use_cpu": True, "bf16": False, "max_steps": 2, "report_to": [], "disable_tqdm": True}
    return {
        **{"autopar": autopar, "torch": torch, "dist": dist, "os": os, "transformers": transformers},
        **{"F": torch.nn.functional, "DistributedSampler": torch.utils.data.DistributedSampler},
        **{"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "strategy": {"zero": 2}, "name": "base"},
        **{"batch": batch, "loader": loader, "dataset": rows, "prompts": batch["input_ids"], "passes": []},
        **{"step": 0, "rank": dist.get_rank(), "log": print, "args": transformers.TrainingArguments("out", **quiet)},
        **{"tokenizer": test_subclasses.tokenizer(), "texts": test_subclasses.texts(8, "text")},
        **{"module": test_lightning.Wrapping(), "rows": torch.utils.data.DataLoader(batch["input_ids"], 4)},
    }


def run_snippet(code, folder):
    with contextlib.chdir(folder), as_under_torchrun(), pytest.MonkeyPatch.context() as patch:
        # So that Lightning takes the ranks as launched, and TRL reports nothing to the hub.
        for name in ("GROUP_RANK", "TORCHELASTIC_RUN_ID", "CI"):
            patch.setenv(name, "0")
        exec(code, given_names(code))


def snippets():
    for page in (each for each in PAGES if each not in WALKS and each.name not in FOR_LARGE_CLUSTERS):
        for number, code in enumerate(text for language, text in blocks(page) if language == "python"):
            yield pytest.param(code, RANKS.get(page.name, 2), id=f"{page.name}-{number}")


@pytest.mark.wide
@pytest.mark.parametrize(("code", "world_size"), snippets())
def test_snippets_run(ranks, tmp_path, code, world_size):
    ranks.run(world_size, run_snippet, code, tmp_path)
