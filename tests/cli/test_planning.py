import json

import pytest
from typer.testing import CliRunner

from autopar.cli import app
from tests.report.test_pages import Page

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
        (["--tokens", "many"], {}, "as 300B"),
        (["--price", "-2"], {}, "positive amount"),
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


def test_a_run_gets_its_days_and_cost_and_the_page_shows_the_figures_of_the_table(run, tmp_path):
    flags = ("--global-batch", 4, "--zero", 1, "--recompute", "none", "--tokens", "1.5B", "--price", "$2.50")
    (plan,) = json.loads(run("estimate", *flags, "--json").stdout)["plans"]
    seconds = 1.5e9 / (4 * 64) * plan["step_seconds"]
    assert (plan["days"], plan["cost"]) == pytest.approx((seconds / 86400, 2 * 2.5 * seconds / 3600))
    assert plan["likely_seconds"][0] < plan["step_seconds"] < plan["likely_seconds"][1]
    assert plan["tokens_per_second_per_gpu"] == pytest.approx(plan["tokens_per_second"] / 2)
    lines = run("estimate", *flags, "--html", tmp_path / "report.html").stdout.splitlines()
    page, row = Page(tmp_path / "report.html").text, next(each for each in lines if each.startswith("1 "))
    assert f"{plan['mfu']:.1%}" in row and row.replace(" ", "") in page.replace(" ", "")
    assert [each[:4] for each in lines if each and each in page][-4:] == ["Step", "Peak", "Run:", "Cost"]


@pytest.mark.wide
def test_lora_trains_few_parameters_and_keeps_the_others_in_16_bits(run):
    full, adapted = (
        json.loads(run("estimate", "--zero", 0, "--recompute", "none", "--json", *flags).stdout)["plans"][0]
        for flags in ((), ("--lora", 2))
    )
    assert adapted["memory_bytes"]["optimizer"] < full["memory_bytes"]["optimizer"] / 5
    assert adapted["memory_bytes"]["weights"] < full["memory_bytes"]["weights"] / 2


def test_a_failure_inside_the_planner_gets_one_line(run, monkeypatch):
    monkeypatch.delenv("AUTOPAR_TRACEBACK", raising=False)
    monkeypatch.setattr("autopar.cli.planning.search", lambda *_: {}["no such\nkey"])
    result = run("plan", "--global-batch", 8)
    assert result.exit_code == 2 and "cannot be planned. KeyError" in result.stderr and result.stderr.count("\n") == 1
