import json

import pytest
from typer.testing import CliRunner

from autopar.cli import app

FACTORY = """
import torch
from tests.planner.test_plan import Deep

def build():
    return Deep(depth=4), torch.zeros(1, 64, dtype=torch.long)
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "model.py").write_text(FACTORY)

    def invoke(command, *flags, model=f"{tmp_path}/model.py:build", cluster="2xa100"):
        return CliRunner().invoke(app, [command, model, "--cluster", cluster, *map(str, flags)])

    return invoke


def test_plan_prints_json_and_writes_a_plan_that_estimate_prices_alike(run, tmp_path):
    result = run("plan", "--global-batch", 4, "--tp", 1, "--json", "-o", tmp_path / "plan.json")
    best = json.loads(result.stdout)["plans"][0]
    again = run("estimate", "--global-batch", 4, "--plan", tmp_path / "plan.json", "--json")
    assert json.loads(again.stdout)["plans"] == [best]
    assert best["strategy"]["precision"] == "bf16" and best["step_seconds"] > 0 < best["peak_bytes"]


def test_plan_says_why_alternatives_lose_and_writes_a_page(run, tmp_path):
    result = run("plan", "--global-batch", 2, "--tp", 1, "--html", tmp_path / "report.html")
    assert result.exit_code == 0 and "tokens/s" in result.stdout and "slower; it" in result.stdout
    assert "<svg" in (tmp_path / "report.html").read_text()


@pytest.mark.wide
def test_plan_names_what_would_fit_when_nothing_does(run, tmp_path):
    flags = ("--global-batch", 64, "--tp", 1, "--micro-batches", 1, "--recompute", "none", "--memory-budget", "3MB")
    result = run("plan", *flags, "-o", tmp_path / "plan.json")
    assert result.exit_code == 1 and "Nothing fits" in result.stdout and "instead of 1" in result.stdout
    assert not (tmp_path / "plan.json").exists()


def test_estimate_prints_formulas(run):
    result = run("estimate", "--zero", 2, "--recompute", "none", "--formulas")
    assert "batch*seq" in result.stdout and "longest sequence that fits" in result.stdout


def test_dump_writes_any_rank_of_any_cluster(run, tmp_path):
    result = run("dump", "--zero", 3, "--recompute", "none", "--rank", 63, "-o", tmp_path / "out", cluster="64xh100")
    (listing,) = (tmp_path / "out").glob("*bucket_communication.txt")
    assert result.exit_code == 0 and listing.read_text().startswith("rank 63 of 64")


@pytest.mark.parametrize(
    ("flags", "options", "message"),
    [
        ([], {"cluster": "8xa1000"}, "Did you mean"),
        (["--recompute", "ful"], {}, "Did you mean 'full'"),
        (["--memory-budget", "-5GB"], {}, "not a size"),
        (["--memory-budget", "900GB"], {}, "smaller --memory-budget"),
        (["--overrides", "{"], {}, "not JSON"),
        ([], {"model": "missing.json"}, "no file"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(run, flags, options, message):
    result = run("plan", "--global-batch", 8, *flags, **options)
    assert result.exit_code == 2 and message in result.stderr and len(result.stderr.splitlines()) == 1


@pytest.mark.wide
@pytest.mark.parametrize(
    ("model", "cluster"), [("llama-70b", "1024xa100-80gb"), ("T5-11B", "8xa100"), ("gpt3-175b", "512xh100")]
)
def test_presets_have_a_plan_that_fits(run, model, cluster):
    result = run("plan", "--global-batch", 1024, "--seq-len", 512, "--json", model=model, cluster=cluster)
    assert json.loads(result.stdout)["plans"][0]["fits"]


def test_seq_len_resizes_the_inputs_of_a_factory(run):
    assert "2 sequences of 128 tokens" in run("estimate", "--zero", 0, "--recompute", "none", "--seq-len", 128).stdout


@pytest.mark.wide
def test_a_model_with_few_positions_needs_no_seq_len(run, tmp_path):
    config = {"model_type": "gpt2", "n_layer": 1, "n_embd": 16, "n_head": 2, "n_positions": 32}
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = run("estimate", "--zero", 0, "--recompute", "none", "--formulas", model=str(tmp_path))
    assert "sequences of 32 tokens" in result.stdout and "positions for 32" in result.stdout


@pytest.mark.wide
def test_commands_handle_a_pipeline(run, tmp_path):
    flags = ("--pp", 2, "--schedule", "interleaved", "--micro-batches", 4, "--recompute", "none")
    result = run("estimate", *flags, "--formulas", "--html", tmp_path / "report.html", "-o", tmp_path / "plan.json")
    assert result.exit_code == 0 and " 2x2 " in result.stdout and "of bubble" in (tmp_path / "report.html").read_text()
    result = run("dump", "--plan", tmp_path / "plan.json", "--rank", 1, "-o", tmp_path / "out")
    assert result.exit_code == 0 and list((tmp_path / "out").glob("*pipeline_split.txt"))
