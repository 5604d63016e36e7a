"""Plan and cluster files, as autopar writes them and as people type them."""

import json
import re
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from torch import nn

import autopar
from autopar import AutoparError, Cluster, Strategy
from autopar.cost_models.hardware import Device, Link
from autopar.formats.cluster import cluster_fields, write_cluster
from autopar.planner.plan_file import strategy_fields, write_plan
from autopar.strategy import as_strategy, read_strategy

CLUSTER, PLAN = (Path(__file__).parents[1] / "files" / name for name in ("cluster_v1.toml", "plan_v1.json"))
STRATEGY = Strategy(
    dp=8,
    tp=2,
    zero=3,
    shard_size=4,
    partition="even",
    optimizer="adamw",
    bucket_mb=12.5,
    sequence_parallel=True,
    recompute="none",
    memory_budget="40GiB",
    precision="bf16",
    micro_batches=4,
    overrides={"model.Layers.*": {"zero": 2, "recompute": "full"}},
)
BASE = 'base = "h100"\n'


@pytest.fixture
def file(tmp_path):
    def write(content: str | bytes, name: str = "settings.toml") -> Path:
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def refusal(read, path) -> str:
    with pytest.raises(AutoparError) as caught:
        read(path)
    assert "\n" not in str(caught.value) and Path(path).name in str(caught.value)
    return str(caught.value)


def test_version_1_files_open():
    device = Device("lab gpu", 80 * 2**30, 2e12, 300e12, 19.5e12, 9.5e12, op_seconds=4e-6)
    expected = Cluster(device, 16, 4, Link(10 * 1e-6, 2e-6, 450e9), Link(0.05 * 1e-3, 6e-6, 50e9))
    assert Cluster.load(CLUSTER) == Cluster.load(str(CLUSTER)) == expected
    assert read_strategy(PLAN) == STRATEGY


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(("read", "path"), [(Cluster.load, CLUSTER), (read_strategy, PLAN)])
def test_windows_files_read_the_same(file, read, path, encoding):
    assert read(file(path.read_text().replace("\n", "\r\n").encode(encoding), path.name)) == read(path)


@pytest.mark.parametrize("name", ["cluster.toml", "cluster.json"])
def test_written_cluster_reads_back(tmp_path, name):
    write_cluster(tmp_path / name, Cluster.load("64xa100"))
    assert cluster_fields(Cluster.load(tmp_path / name)) == cluster_fields(Cluster.load("64xa100"))


@pytest.mark.parametrize("memory", ['"80GB"', "80 GiB # each", "'80 gib'", "85_899_345_920", "8.589934592E10"])
def test_base_keeps_what_the_file_does_not_set(file, memory):
    expected = replace(Cluster.load("64xh100"), devices_per_node=4)
    assert Cluster.load(file(f"BASE = H100\nDevices = '64'\ndevices-per-node = 4.0\nMemory = {memory}")) == expected


@pytest.mark.parametrize("rate", ["450 GB/s", "450GBps", "3600 Gb/s", "3.6 tbps", "3600 GBIT/S", "4.5e11"])
def test_data_sheet_bandwidth_is_discounted(file, rate):
    link = Cluster.load(file(f'{BASE}within_node.bandwidth = "{rate}"')).within_node
    assert link.bytes_per_second == pytest.approx(0.77 * 450e9)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BASE + "memroy = 1", "Did you mean 'memory'"),
        (BASE + "devices = 2\nDevices = 4", "twice"),
        (BASE + "devices = 2\ndevices = 4", "twice"),
        ('{"base": "h100", "base": "a100"}', "twice"),
        (BASE + "memory = '-80GB'", "such as '80 GiB'"),
        (BASE + "memory = 80", "such as '80 GiB'"),
        (BASE + "tflops = nan", "such as 989"),
        (BASE + "tflops = 9e14", "such as 989"),
        (BASE + "devices = true", "whole number"),
        (BASE + "devices = 2.5", "whole number"),
        (BASE + "within_node.latency = 15", "such as '15 us'"),
        (BASE + "within_node.bandwidth = '400 gb/s'", "'400 GB/s' for bytes or '400 Gbit/s' for bits"),
        (BASE + "within_node = 4", "a table"),
        ("version = 2\nracks = 4", "Upgrade autopar"),
        ("base = 'h100-80g'", "h100-80gb?"),
        ("devices = 16\nmemory = 80GB", "memory_bandwidth, tflops, within_node.bandwidth, between_nodes.bandwidth"),
        ("[devices", "line 1 is not valid TOML"),
        ("memory = 80GB\n\n[within_node\nlatency = 1 us", "line 3 is not valid TOML"),
        ('memory = 80GB\nname = "lab\ndevices = 2', "line 2 is not valid TOML"),
        ("memory = 80GB\ndevices = 2 tflops = 3", "line 2 is not valid TOML"),
        ("within_node.latency = 1 us\n[within_node]\nlatency = 2 us", "line 3 is not valid TOML: a key is given twice"),
        (BASE + "devices = 1_000_000", "from 1 to 262144"),
        ("base = '1000000xh100'", "1 to 262144 devices"),
        ((BASE + "name = 'Büro'").encode("cp1252"), "Save the file as UTF-8"),
        (b"PK\3\4\x14\0\0\0", "not text"),
        ("", "empty"),
        pytest.param("#" * 2**21, "larger than 1 MiB", id="huge"),
    ],
)
def test_bad_cluster_file_gets_one_line_with_the_way_out(file, content, message):
    assert message in refusal(Cluster.load, file(content))


@pytest.mark.parametrize("read", [Cluster.load, as_strategy])
def test_missing_file_names_its_neighbour(file, read):
    assert "Did you mean 'settings.toml'" in refusal(read, str(file("").with_name("setings.toml")))


@pytest.mark.parametrize("strategy", [Strategy(), STRATEGY])
def test_written_plan_reads_back(tmp_path, strategy):
    write_plan(tmp_path / "plan.json", strategy, 1.5, 2**30, Cluster.load("16xh100"))
    content = json.loads((tmp_path / "plan.json").read_text())
    assert (content["version"], content["step_seconds"], content["peak_bytes"]) == (1, 1.5, 2**30)
    assert list(content["strategy"]) == list(strategy_fields(strategy)) == [each.name for each in fields(Strategy)]
    assert read_strategy(tmp_path / "plan.json") == strategy


def test_failed_write_keeps_the_old_plan(file, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    path = file("old")
    monkeypatch.setattr("os.fsync", disk_full)
    assert "No space left" in refusal(lambda path: write_plan(path, STRATEGY, 1, 1, "h100"), path)
    assert [each.read_text() for each in path.parent.iterdir()] == ["old"]


@pytest.mark.parametrize(
    "content",
    [
        '{"Strategy": {"Zero": "3", "memory_budget": "40 GiB", "sequence_parallel": "TRUE", "bucket_mb": "AUTO"}}',
        '// mine\n{"strategy": {"zero": 3.0, "memory_budget": 42949672960, /**/ "sequenceParallel": true,},}',
        "{'strategy': {'zero': 3, 'memory_budget': '40GiB', 'sequence_parallel': True, 'dp': None}}  # from Python",
        '{"strategy": {"zero": 3, "memory_budget": "40GiB", "sequence_parallel": TRUE}, "peak_bytes": null}',
        '{\r\u00a0"strategy": {"zero": 3, // all\r"memory_budget": "40GiB", "sequence_parallel": true}}',
        "```toml\n[strategy]\nzero = '\uff13'\nmemory_budget = '40GiB'\nsequence_parallel = 'yes'\n```\n",
        "[STRATEGY]\nzero = 3\nmemory-budget = 40gib\nsequence_parallel = TRUE",
    ],
)
def test_edited_plan_reads_the_same(file, content):
    assert read_strategy(file(content)) == Strategy(zero=3, memory_budget="40GiB", sequence_parallel=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"strategy": {"zreo": 1}}', "Did you mean 'zero'"),
        ('{"strategy": {"zero": 1, "ZERO": 2}}', "twice"),
        ('{"strategy": {"zero": 4}}', "from 0 to 3"),
        ('{"strategy": {"dp": 1e30}}', "whole number"),
        ('{"strategy": {"bucket_mb": NaN}}', "such as 25"),
        ('{"strategy": {"memory_budget": -5e8}}', "such as '40 GiB'"),
        ('{"strategy": {"recompute": "ful"}}', "Did you mean 'full'"),
        ('{"strategy": {"overrides": {"a": {"dp": 2}}}}', "unknown key 'dp'"),
        ('{"strategy": {}, "step_seconds": -1}', "0 or more"),
        ('{"version": 2, "strategy": {}}', "Upgrade autopar"),
        ("{}", "no strategy"),
    ],
)
def test_bad_plan_gets_one_line_with_the_way_out(file, content, message):
    assert message in refusal(read_strategy, file(content))


def test_compile_takes_a_plan_or_its_file(file):
    path = file('{"strategy": {"zero": 1, "recompute": "Full"}}', "plan.json")
    for plan in (path, str(path), SimpleNamespace(strategy=read_strategy(path))):
        strategy = autopar.compile(nn.Linear(2, 2), plan).strategy
        assert (strategy.zero, strategy.recompute) == (1, "full")


def test_unquoted_text_mixes_with_the_rest_of_toml(file):
    content = """
        strategy.offload = disk
        strategy.offload_dir = "/scratch/run #1"  # a comment
        [strategy.overrides]
            lm_head = {zero = 1, recompute = "full"}
        [strategy.overrides."model.Layers.*"]  # all blocks
          recompute = Selective  # it's cheap
    """
    overrides = {"lm_head": {"zero": 1, "recompute": "full"}, "model.Layers.*": {"recompute": "selective"}}
    assert read_strategy(file(content)) == Strategy(offload="disk", offload_dir="/scratch/run #1", overrides=overrides)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("folder", ["/tеabне/✅ Ã©", "a//b/*c*/,}", "true, None"])  # noqa: RUF001
def test_text_is_read_as_typed(file, folder, encoding):
    content = json.dumps({"strategy": {"offload": "disk", "offload_dir": folder}}, ensure_ascii=False)
    assert read_strategy(file(content.encode(encoding))).offload_dir == folder


@pytest.mark.parametrize(("comment", "encoding"), [("Größe", "cp1252"), ("集群", "gbk"), ("узел", "cp1251")])
def test_a_comment_may_be_in_any_encoding(file, comment, encoding):
    assert Cluster.load(file(f"# {comment}\n{BASE}".encode(encoding))) == Cluster.load("h100")


@pytest.mark.parametrize("spelling", ['"2"', "2.0", '"2.0"', "2e0", '" 2 "'])
@pytest.mark.parametrize("name", [each.name for each in fields(Strategy) if re.search("int|float", str(each.type))])
def test_every_numeric_field_takes_quotes_and_floats(file, name, spelling):
    spelling, value = (spelling.replace("2", "2048"), 2048) if name == "memory_budget" else (spelling, 2)
    path = file(f'{{"version": "1", "strategy": {{"schedule": "interleaved", "{name}": {spelling}}}}}')
    assert read_strategy(path) == Strategy(schedule="interleaved", **{name: value})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param('{"a": "' + '\\"' * 400_000, "closing quotation mark", id="unclosed JSON string"),
        pytest.param('a = "' + '\\"' * 400_000, "not valid TOML", id="unclosed TOML string"),
        pytest.param("{" + "/* " * 300_000, "not valid JSON", id="unclosed comments"),
        pytest.param('{"a": 1,' + " " * 10**6, "not valid JSON", id="cut short"),
        pytest.param('{"a":' * 200_000, "nested", id="deep objects"),
        pytest.param('{"strategy":' + "[" * 900 + "]" * 900 + "}", "nested", id="deep closed lists"),
        pytest.param("a = " + "[" * 10**6, "nested", id="deep TOML lists"),
        pytest.param("a." * 400_000 + "b = 1", "nested", id="deep TOML keys"),
        pytest.param('{"strategy": {"dp": "' + "1" * 10**6 + '\\nx\\nx"}}', "whole number", id="long number"),
        pytest.param('{"strategy": {"offload_dir": "C:\\apps"}}', "escape", id="Windows path"),
        pytest.param("{'strategy': {'zero': 1, 'zero': 2}}", "twice", id="Python dict"),
        pytest.param("{'strategy': {'zero': len('a')}}", "not valid JSON", id="Python code"),
    ],
)
def test_malformed_file_gets_one_short_line(file, content, message):
    said = refusal(read_strategy, file(content))
    assert message in said and len(said) < 500


@pytest.mark.wide
def test_training_without_a_file_needs_no_parser():
    script = """
import sys
sys.modules.update(rapidjson=None, tomli=None, iniconfig=None)
import autopar, torch
autopar.compile(torch.nn.Linear(2, 2), {"memory_budget": "1GiB"}, cluster="1xcpu")(torch.ones(2)).sum().backward()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
